"""Inside split passes, a DagNet gives its input's gradient first and its weights' later."""

import pytest
import torch
from torch import nn

import finegrad
from finegrad import DagNet

from .networks import batch, by_edges, random_net


def expected_of(result, x, module, seed):
    names = [name for name, p in module.named_parameters() if p.requires_grad]
    leaves = [module.get_parameter(name) for name in names]
    grad_x = torch.autograd.grad(result, x, seed, retain_graph=True) if x.requires_grad else (None,)
    return grad_x, dict(zip(names, torch.autograd.grad(result, leaves, seed)))


class Repeated(nn.Module):
    """Enough small ops to be planned, with a network that is used several times."""

    def __init__(self, net):
        super().__init__()
        self.net, self.gain = net, nn.Parameter(torch.tensor(0.9, dtype=torch.float64))

    def forward(self, x, run=None):
        for _ in range(3):
            x = torch.cat([(run or self.net)(x), x[:, :1]], 1)
            for _ in range(30):
                x = torch.sin(x) * self.gain + x / 2
        return x


@pytest.mark.parametrize("size", [1, 5, 33])
@pytest.mark.parametrize("frozen", [None, "x", "weight", "bias"])
def test_the_halves_in_any_order(size, frozen):
    net = random_net(mixed=True)
    if frozen in ("weight", "bias"):
        net.get_parameter(frozen).requires_grad_(False)
    passes, pending = finegrad.split(net), []
    for seed in range(5):
        x = batch(size, seed=seed).requires_grad_(frozen != "x")
        out, saved = passes.forward(x)
        grad_out, result = torch.randn_like(out), by_edges(net, x)
        grad_x, grads = expected_of(result, x, net, grad_out)
        torch.testing.assert_close(out, result)
        torch.testing.assert_close(passes.backward_input(saved, grad_out), grad_x)
        pending.append((saved, grads))
    for saved, grads in reversed(pending):
        torch.testing.assert_close(passes.backward_weight(saved), grads)


def test_the_second_half_reads_only_the_values_and_gradients_of_the_units():
    net = random_net()
    passes = finegrad.split(net)
    out, saved = passes.forward(batch(32))
    passes.backward_input(saved, torch.ones_like(out))
    assert saved.nbytes == 2 * net.n_units * 32 * 8
    assert "DagNet_backward" in str(passes).partition("\nbackward_weight(")[2]


@pytest.mark.parametrize("at_once", [False, True])
def test_a_planned_model_before_and_after_an_edit(at_once):
    model = Repeated(DagNet(4, 3, [(0, 4), (1, 5), (4, 6), (5, 7)], dtype=torch.float64))
    passes = finegrad.split(model)
    for step in range(12):
        if step == 6:
            model.net.remove_edges([(0, 4)])
            model.net.add_edges([(3, 4)], 0.7)
        x = batch(5, seed=step)
        out, saved = passes.forward(x)
        seed = torch.randn_like(out)
        if at_once:
            found = passes.backward(saved, seed)
        else:
            found = passes.backward_input(saved, seed), passes.backward_weight(saved)
        result = model(x, lambda x: by_edges(model.net, x))
        torch.testing.assert_close(found, expected_of(result, x, model, seed))


def test_an_edit_between_the_passes_is_an_error():
    net = random_net()
    passes = finegrad.split(net)
    out, saved = passes.forward(batch(5))
    net.add_units()
    with pytest.raises(RuntimeError, match="changed"):
        passes.backward(saved, torch.ones_like(out))
