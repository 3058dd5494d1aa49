"""Two dense layers computed from split columns, collected in a list and concatenated."""

import dataclasses

import torch

from . import column_layers
from .workload import Workload


def build(scale: int = 1) -> Workload:
    def layer(x, weight):
        return torch.cat([torch.matmul(x, column) for column in torch.split(weight, 1, dim=1)])

    def loops(x, w1, w2):
        return layer(layer(x, w1)[: len(x)], w2)

    def vectorised(x, w1, w2):
        return (x @ w1)[: len(x)] @ w2

    return dataclasses.replace(column_layers.build(scale), loops=loops, vectorised=vectorised)
