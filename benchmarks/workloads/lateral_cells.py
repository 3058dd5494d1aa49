"""The grid cut written cell by cell, with scalar comparisons and an early stop."""

import torch

from .workload import Workload

STEPS, PULL, TOLERANCE = 8, 0.25, 0.3


def neighbours(y, x, height, width):
    around = [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]
    return [(j, i) for j, i in around if 0 <= j < height and 0 <= i < width]


def blend(v, target, t):
    """A step of 1/2 or 1/4 on a fixed grid, so that no rounding decides a comparison."""
    rate = 0.5 if t % 2 else 0.25
    return torch.round(((1 - rate) * v + rate * target) * 4096) / 4096


class GridCut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, field):
        height, width = field.shape
        v = field
        for t in range(STEPS):
            target = field.clone()
            for y in range(height):
                for x in range(width):
                    around = neighbours(y, x, height, width)
                    target[y, x] -= PULL * sum(1 if v[y, x] > v[n] else -1 for n in around)
            previous, v = v, blend(v, target, t)
            if (v - previous).abs().max() < TOLERANCE:
                if t > 0:
                    break
        ctx.save_for_backward(v)
        return v

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad * torch.sigmoid(v)


class BatchedGridCut(GridCut):
    @staticmethod
    def forward(ctx, field):
        v = field
        running = torch.ones(*field.shape[:2], 1, 1, dtype=torch.bool)
        for t in range(STEPS):
            votes = torch.zeros_like(v)
            for dim in (2, 3):
                n = v.size(dim) - 1
                low, high = v.narrow(dim, 0, n), v.narrow(dim, 1, n)
                votes.narrow(dim, 0, n).add_(2.0 * (low > high) - 1)
                votes.narrow(dim, 1, n).add_(2.0 * (high > low) - 1)
            previous, v = v, torch.where(running, blend(v, field - PULL * votes, t), v)
            if t > 0:
                running = running & ((v - previous).abs().amax((2, 3), keepdim=True) >= TOLERANCE)
        ctx.save_for_backward(v)
        return v


def build(scale: int = 1) -> Workload:
    shape = (2 * scale, 32, 12, 12)

    def loops(x):
        batch, channels = x.shape[:2]
        planes = [GridCut.apply(x[b, c]) for b in range(batch) for c in range(channels)]
        return torch.stack(planes).reshape(x.shape)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        return ((torch.randn(shape, generator=g) * 4096).round().div(4096).requires_grad_(),)

    return Workload(loops, inputs, vectorised=BatchedGridCut.apply)
