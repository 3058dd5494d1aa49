"""Each weight has the name by which the module or the function finds it."""

import functools
import types

import torch
from torch import nn

import finegrad

from .checks import leaf, mlp

GLOBAL = nn.Linear(5, 5, bias=False)


def gradients_of(passes, *args, **kwargs):
    out, saved = passes.forward(*args, **kwargs)
    return passes.backward(saved, torch.ones_like(out))[1]


def test_a_functions_weights_are_named_after_its_variables():
    scale, layers, settings = leaf(5), [leaf(5), {"b": leaf(5)}], types.SimpleNamespace(w=leaf(5))

    def function(x, shift=leaf(5)):
        return GLOBAL(x) * scale + layers[0] + layers[1]["b"] + settings.w + shift

    names = gradients_of(finegrad.split(function), leaf(5)).keys()
    assert names == {"GLOBAL.weight", "scale", "layers.0", "layers.1.b", "settings.w", "shift"}


def test_methods_partial_functions_and_modules_passed_in():
    module, x = mlp(), leaf(5)
    names = dict(module.named_parameters()).keys()
    assert gradients_of(finegrad.split(module.forward), x).keys() == names

    def apply(x, net):
        return net(x)

    prefixed = {f"net.{name}" for name in names}
    assert gradients_of(finegrad.split(functools.partial(apply, net=module)), x).keys() == prefixed
    assert gradients_of(finegrad.split(apply), x, net=module).keys() == prefixed


def test_gradients_are_in_the_order_of_the_parameters():
    module = mlp()
    passes = finegrad.split(lambda x: module[2].bias.sum() * module(x))
    assert list(gradients_of(passes, leaf(5))) == [
        name for name, _ in module.named_parameters("module")
    ]


def test_names_follow_layers_that_change_places():
    module, x = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)), leaf(5)
    passes = finegrad.split(module)
    for _ in range(3):
        expected = torch.autograd.grad(module(x).sum(), module[0].weight)[0]
        torch.testing.assert_close(gradients_of(passes, x)["0.weight"], expected)
        module[0], module[2] = module[2], module[0]


def test_weights_that_cannot_be_found_get_distinct_names():
    hidden = iter([leaf(5), leaf(5)])
    passes = finegrad.split(lambda x: x * next(hidden) + next(hidden))
    assert gradients_of(passes, leaf(5)).keys() == {"tensor", "tensor#2"}
