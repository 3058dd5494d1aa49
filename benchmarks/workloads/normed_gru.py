"""A hand-written gated recurrent cell with layer normalisation, run over padded sequences."""

import torch
import torch.nn.functional as F
from torch import nn

from .workload import Workload

FEATURES, WIDTH = 12, 32


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.outer = nn.Linear(FEATURES, 3 * WIDTH)
        self.inner = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) * 0.08)
        self.norm = nn.LayerNorm(2 * WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, h):
        new, old = self.outer(x), h.matmul(self.inner)
        gates = self.norm(new[:, WIDTH:] + old[:, WIDTH:])
        keep, consult = torch.split(torch.sigmoid(gates), WIDTH, dim=1)
        draft = new[:, :WIDTH] + consult * old[:, :WIDTH]
        draft = (draft - draft.mean(1, keepdim=True)) / (draft.std(1, keepdim=True) + 1e-5)
        return keep * h + (1 - keep) * torch.tanh(self.gain.expand_as(draft) * draft)


def build(scale: int = 1) -> Workload:
    batch, steps = 8, 250 * scale
    torch.manual_seed(0)
    cell = Cell()

    def loops(sequences, lengths):
        h = torch.zeros(sequences.size(1), WIDTH, device=sequences.device)
        outputs = []
        for t in range(sequences.size(0)):
            alive = (t < lengths).float().unsqueeze(1)
            h = alive * cell(sequences[t], h) + (1 - alive) * h
            outputs.append(F.dropout(h, 0.1, training=False).unsqueeze(0))
        return torch.cat(outputs, 0)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        sequences = torch.randn(steps, batch, FEATURES, generator=g)
        return sequences.requires_grad_(), torch.randint(steps // 2, steps, (batch,), generator=g)

    return Workload(loops, inputs, list(cell.parameters()))
