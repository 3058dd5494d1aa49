"""An unstructured network: each neuron reads a few arbitrary earlier ones."""

import random

import torch

from .workload import Workload

INPUTS, NEURONS, OUTPUTS, FAN_IN = 16, 500, 8, 8


def wiring(scale):
    """The neurons that each neuron reads."""
    rng = random.Random(0)
    return {i: rng.sample(range(i), FAN_IN) for i in range(INPUTS, INPUTS + NEURONS * scale)}


def build(scale: int = 1) -> Workload:
    n_in, n_out, batch, fan_in = INPUTS, OUTPUTS, 32, FAN_IN
    sources = wiring(scale)
    n = n_in + len(sources)
    first_edge = {i: (i - n_in) * fan_in for i in sources}

    def loops(x, weight, bias):
        units = list(x.t())
        for i, reads in sources.items():
            total = bias[i]
            for k, j in enumerate(reads):
                total = total + units[j] * weight[first_edge[i] + k]
            units.append(total if i >= n - n_out else torch.tanh(total))
        return torch.stack(units[-n_out:], dim=1)

    depth = dict.fromkeys(range(n_in), 0)
    for i, reads in sources.items():
        depth[i] = 1 + max(depth[j] for j in reads)
    levels = []
    for d in range(1, max(depth.values()) + 1):
        rows = torch.tensor([i for i in sources if depth[i] == d])
        reads = torch.tensor([sources[i] for i in rows.tolist()])
        levels.append((rows, reads, (rows >= n - n_out)[:, None]))

    def vectorised(x, weight, bias):
        units = torch.cat([x.t(), x.new_zeros(n - n_in, len(x))])
        weight = weight.view(-1, fan_in, 1)
        for rows, reads, linear in levels:
            total = (units[reads] * weight[rows - n_in]).sum(1) + bias[rows, None]
            units[rows] = torch.where(linear, total, total.tanh())
        return units[-n_out:].t()

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        weight = torch.randn((n - n_in) * fan_in, generator=g) / fan_in**0.5
        bias = torch.randn(n, generator=g) / 10
        x = torch.randn(batch, n_in, generator=g)
        return x.requires_grad_(), weight.requires_grad_(), bias.requires_grad_()

    return Workload(loops, inputs, vectorised=vectorised)
