"""From the same weights, the Python example's first losses are those of plain PyTorch."""

import pytest
import torch
from torch import nn

import finegrad
from benchmarks.workloads.lateral_planes import GridCut
from examples.fashion_mnist import DATA, CutPlanes, make_net, read_batches, train


class AllPlanesAtOnce(nn.Module):
    def forward(self, x):
        return GridCut.apply(x.detach()) + (x - x.detach())


def test_a_planes_gradient_is_the_slope_of_its_function():
    """Cells far apart cast the same votes after a small move, whose size is on the grid."""
    generator = torch.Generator().manual_seed(0)
    field = (4.0 * torch.randperm(16, generator=generator) - 30).view(1, 1, 4, 4).requires_grad_()
    move = torch.randint(-4, 5, field.shape, generator=generator) / 16
    out = CutPlanes()(field)
    (gradient,) = torch.autograd.grad(out, field, move)
    assert torch.allclose(gradient, CutPlanes()(field + move) - out, atol=1e-3)


def test_the_first_losses_are_pytorchs():
    batches = read_batches(DATA / "train")[:5]
    nets = []
    for decorate in (finegrad.jit, lambda _: AllPlanesAtOnce()):
        torch.manual_seed(0)
        nets.append(make_net(decorate))
    got, expected = (list(train(net, batches)) for net in nets)
    assert got == pytest.approx(expected, rel=1e-3)
    assert [finegrad.explain(nets[0][i]).mode for i in (1, 3)] == ["replay", "replay"]
