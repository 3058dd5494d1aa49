"""A network's residual in a screened Poisson equation, differentiated twice at each point."""

import math

import torch
from torch import nn

from .workload import Workload

DIMENSIONS = 3


def build(scale: int = 1) -> Workload:
    count = 120 * scale
    torch.manual_seed(0)
    field = nn.Sequential(
        nn.Linear(DIMENSIONS, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )

    def loops(points):
        residuals = []
        for point in points:
            x = point.clone().detach().requires_grad_(True)
            u = field(x)[0]
            slope = torch.autograd.grad(u, x, create_graph=True)[0]
            curvature = 0
            for d in range(DIMENSIONS):
                curvature += torch.autograd.grad(slope[d], x, create_graph=True)[0][d]
            residuals.append((curvature - u + torch.sin(math.pi * point).prod()).pow(2))
        return torch.stack(residuals)

    def vectorised(points):
        x = points.clone().requires_grad_(True)
        u = field(x)[:, 0]
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        curvature = sum(
            torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0][:, d]
            for d in range(DIMENSIONS)
        )
        return (curvature - u + torch.sin(math.pi * points).prod(1)).pow(2)

    def inputs(seed):
        return (torch.rand(count, DIMENSIONS, generator=torch.Generator().manual_seed(seed)),)

    return Workload(loops, inputs, list(field.parameters()), vectorised)
