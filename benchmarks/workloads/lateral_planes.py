"""A custom Function, applied to each feature plane, that runs Frank-Wolfe steps on a grid cut."""

import torch

from .workload import Workload

STEPS, PULL = 20, 0.25


def neighbour_votes(w):
    """For each cell, the neighbours below it in value minus those above it."""
    edge_rows = torch.cat([w[..., :1, :], w, w[..., -1:, :]], dim=-2)
    edge_columns = torch.cat([w[..., :1], w, w[..., -1:]], dim=-1)
    return (
        torch.sign(w - edge_rows[..., :-2, :])
        + torch.sign(w - edge_rows[..., 2:, :])
        + torch.sign(w - edge_columns[..., :-2])
        + torch.sign(w - edge_columns[..., 2:])
    )


class GridCut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, field):
        # Steps of 1/2 and 1/4 keep dyadic inputs exact, so that no rounding decides a vote.
        v = field
        for t in range(STEPS):
            rate = 0.5 if t % 2 else 0.25
            target = field - PULL * neighbour_votes(v)
            v = torch.round(((1 - rate) * v + rate * target) * 4096) / 4096
        ctx.save_for_backward(v)
        return v

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad * torch.sigmoid(v)


def build(scale: int = 1) -> Workload:
    shape = (20 * scale, 32, 12, 12)

    def loops(x):
        out = torch.empty_like(x)
        for b in range(x.shape[0]):
            for c in range(x.shape[1]):
                out[b, c] = GridCut.apply(x[b, c])
        return out

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        return ((torch.randn(shape, generator=g) * 4096).round().div(4096).requires_grad_(),)

    return Workload(loops, inputs, vectorised=GridCut.apply)
