"""Two dense layers computed one output unit at a time, each stored with an indexed write."""

import torch

from .workload import Workload


def build(scale: int = 1) -> Workload:
    width, units = 1000, 1000 * scale

    def layer(x, weight):
        n = weight.size(1)
        out = torch.zeros(n)
        for i in range(n):
            out[n - 1 - i] = torch.matmul(x, weight[:, i])
        return out

    def loops(x, w1, w2):
        return layer(layer(x, w1)[:width], w2)

    def vectorised(x, w1, w2):
        return ((x @ w1).flip(0)[:width] @ w2).flip(0)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        weights = [torch.randn(width, units, generator=g) / width**0.5 for _ in range(2)]
        return torch.randn(width, generator=g), *(w.requires_grad_() for w in weights)

    return Workload(loops, inputs, vectorised=vectorised)
