"""A few large ops and no loop, where finegrad has nothing to gain and must lose nothing."""

import torch
from torch import nn

from .workload import Workload

WIDTH = 1024


def build(scale: int = 1) -> Workload:
    torch.manual_seed(0)
    # tanh has no kink, so no rounding decides which gradients pass.
    hidden = [layer for _ in range(2 * scale - 1) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(WIDTH, WIDTH))

    def loops(x):
        return net(x)

    def inputs(seed):
        x = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed))
        return (x.requires_grad_(),)

    return Workload(loops, inputs, list(net.parameters()))
