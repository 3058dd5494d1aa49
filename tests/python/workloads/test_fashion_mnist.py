"""From the same weights, the Python example's first losses are those of plain PyTorch."""

import pytest
import torch
from torch import nn

import finegrad
from benchmarks.workloads.lateral_planes import GridCut
from examples.fashion_mnist import DATA, make_net, read_batches, train


class AllPlanesAtOnce(nn.Module):
    def forward(self, x):
        return GridCut.apply(x)


def test_the_first_losses_are_pytorchs():
    batches = read_batches(DATA / "train")[:5]
    nets = []
    for decorate in (finegrad.jit, lambda _: AllPlanesAtOnce()):
        torch.manual_seed(0)
        nets.append(make_net(decorate))
    got, expected = (list(train(net, batches)) for net in nets)
    assert got == pytest.approx(expected, rel=1e-3)
    assert [finegrad.explain(nets[0][i]).mode for i in (1, 3)] == ["replay", "replay"]
