"""Products over rows, and reads of nothing from a tensor that was stored piece by piece."""

import torch

ORDER = 1


def inputs(draw):
    x = draw.reals((20, 3, 40), torch.float64, grad=True)
    return [x]


def program(x):
    out = torch.zeros((20, 40), dtype=torch.float64)
    for i in range(20):
        out[i] = x[i].cos().prod(0) + out[i, :0] @ x[i, :0]
    return [out]
