"""Soft dynamic time warping between pairs of series, filling the cost table cell by cell."""

import torch
import torch.nn.functional as F

from .workload import Workload

SOFTNESS, INF = 1.0, float("inf")


def build(scale: int = 1) -> Workload:
    pairs, rows, columns, channels = 2 * scale, 26, 22, 3

    def loops(forecast, truth):
        distances = torch.zeros(len(forecast))
        for p in range(len(forecast)):
            table = torch.full((rows + 1, columns + 1), INF)
            table[0, 0] = 0
            for i in range(1, rows + 1):
                for j in range(1, columns + 1):
                    gap = torch.sum((forecast[p, i - 1] - truth[p, j - 1]) ** 2)
                    before = torch.stack([table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]])
                    table[i, j] = gap - SOFTNESS * torch.logsumexp(-before / SOFTNESS, dim=0)
            distances[p] = table[-1, -1]
        return distances

    def vectorised(forecast, truth):
        gaps = (forecast[:, :, None] - truth[:, None]).square().sum(-1).flip(2)
        # Anti-diagonals of the table, each indexed by row.
        last = torch.full((len(gaps), rows + 1), INF)
        older = F.pad(last[:, 1:], (1, 0))
        for d in range(2, rows + columns + 1):
            low, high = max(1, d - columns), min(rows, d - 1)
            above, level = slice(low - 1, high), slice(low, high + 1)
            before = torch.stack([last[:, above], last[:, level], older[:, above]])
            cells = gaps.diagonal(columns + 1 - d, 1, 2)
            cells = cells - SOFTNESS * torch.logsumexp(-before / SOFTNESS, dim=0)
            older, last = last, F.pad(cells, (low, rows - high), value=INF)
        return last[:, -1]

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        forecast = torch.randn(pairs, rows, channels, generator=g) * 0.5
        truth = torch.randn(pairs, columns, channels, generator=g) * 0.5
        return forecast.requires_grad_(), truth

    return Workload(loops, inputs, vectorised=vectorised)
