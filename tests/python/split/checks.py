"""Compares split passes with PyTorch's autograd."""

import torch
from torch import nn
from torch.testing import assert_close

import finegrad
from finegrad._jit.decorator import Jitted


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.ReLU(), nn.Linear(7, 3))


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def planned(function):
    """Passes that replay even a call of few ops."""
    passes = finegrad.split(function)
    passes._jitted = Jitted(function, replay=None, check=False)
    return passes


def in_halves(passes, saved, *seeds):
    return passes.backward_input(saved, *seeds), passes.backward_weight(saved)


def at_once(passes, saved, *seeds):
    return passes.backward(saved, *seeds)


def expected_of(function, weights, args, seed=None):
    """The result, a seed for it, and the gradients by argument and by name."""
    out = function(*args)
    seed = torch.randn_like(out) if seed is None else seed
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    found = iter(torch.autograd.grad(out, [*inputs, *weights.values()], seed, allow_unused=True))
    of_inputs = tuple(next(found) if any(x is y for y in inputs) else None for x in args)
    of_weights = {name: g for name, g in zip(weights, found) if g is not None}
    return out.detach(), seed, (of_inputs, of_weights)


def check(passes, function, weights, args, backward, **tolerances):
    expected_out, seed, expected = expected_of(function, weights, args)
    out, saved = passes.forward(*args)
    assert not out.requires_grad
    assert_close(out, expected_out, **tolerances)
    assert_close(backward(passes, saved, seed), expected, **tolerances)
    assert saved.tensors == []
    assert all(weight.grad is None for weight in weights.values())
