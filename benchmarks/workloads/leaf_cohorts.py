"""A daily crop model with if/else thresholds, whose leaves grow in cohorts and die of old age."""

from collections import deque

import torch

from .workload import Workload

BASE_TEMPERATURE, LIFESPAN = 8.1, 150.3


def season(temperature, sunshine, rain, traits):
    shading, efficiency, thirst, capacity, leaf_share = traits
    leaves = deque([(torch.tensor(0.0), torch.tensor(0.3))])  # (heat sum at birth, area)
    heat, water, grain = torch.tensor(0.0), 0.5 * capacity, torch.tensor(0.0)
    for day in range(len(temperature)):
        water = water + rain[day]
        if water > capacity:
            water = capacity
        if temperature[day] < BASE_TEMPERATURE:
            continue
        heat = heat + (temperature[day] - 8)
        while len(leaves) > 1 and heat - leaves[0][0] > LIFESPAN:
            leaves.popleft()
        cover = 1 - torch.exp(-shading * sum(area for _, area in leaves))
        demand = thirst * cover * sunshine[day]
        drawn = min(demand, 0.2 * water)
        water = water - drawn
        growth = max(efficiency * drawn - 0.02, 0.0)
        leaves.append((heat, 0.01 + leaf_share * growth))
        grain = grain + (1 - leaf_share) * growth
    return grain


def build(scale: int = 1) -> Workload:
    fields, days = 5 * scale, 140

    def loops(temperature, sunshine, rain, traits):
        harvest = torch.zeros(fields)
        for f in range(fields):
            harvest[f] = season(temperature[f], sunshine[f], rain[f], traits)
        return harvest

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        temperature = torch.randint(10, 56, (fields, days), generator=g) / 2  # heat sums are exact
        sunshine = 0.3 + torch.rand(fields, days, generator=g)
        rain = (4 * torch.randn(fields, days, generator=g)).clamp(min=0)
        traits = torch.tensor([0.6, 0.2, 2.5, 20.0, 0.6]) * (1 + torch.rand(5, generator=g) / 10)
        return temperature, sunshine, rain, traits.requires_grad_()

    return Workload(loops, inputs)
