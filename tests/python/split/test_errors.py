"""A misuse of split passes names its cause, and loses nothing."""

import pytest
import torch
from torch import nn

import finegrad

from .checks import leaf, mlp, planned


@pytest.fixture(params=["eager", "replay", "in PyTorch"])
def call(request):
    module = nn.Sequential(*mlp(), nn.Tanh())
    if request.param == "in PyTorch":
        module[0].bias.register_hook(lambda g: g)
    passes = planned(module) if request.param == "replay" else finegrad.split(module)
    for _ in range(5):
        out, saved = passes.forward(leaf(4, 5))
        passes.backward_input(saved, out)
    x = leaf(4, 5)
    return module, passes, x, *passes.forward(x)


def test_the_passes_run_once_and_in_order(call):
    _, passes, _, out, saved = call
    with pytest.raises(RuntimeError, match="backward_input has seen"):
        passes.backward_weight(saved)
    passes.backward_input(saved, out)
    for again in (passes.backward_input, passes.backward):
        with pytest.raises(RuntimeError, match="Only backward_weight is left"):
            again(saved, out)
    assert len(passes.backward_weight(saved)) == 6
    with pytest.raises(RuntimeError, match="spent"):
        passes.backward_weight(saved)
    with pytest.raises(RuntimeError, match="spent"):
        passes.backward(saved, out)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach().add_(1),
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", weight.data + 1),
    ],
)
@pytest.mark.parametrize("between_halves", [False, True])
def test_a_changed_weight_is_named(call, change, between_halves):
    module, passes, _, out, saved = call
    if between_halves:
        passes.backward_input(saved, out)
    change(module[2].bias)
    with pytest.raises(RuntimeError, match="the weight '2.bias' has changed"):
        passes.backward_weight(saved) if between_halves else passes.backward(saved, out)


def test_an_argument_changed_between_the_halves_is_noticed(call):
    _, passes, x, out, saved = call
    with pytest.raises(RuntimeError, match="in place|inplace"):
        x.detach().zero_()
        passes.backward_input(saved, out)
        passes.backward_weight(saved)


def test_a_result_changed_in_place_is_noticed(call):
    _, passes, _, out, saved = call
    with pytest.raises(RuntimeError, match="in place|inplace"):
        passes.backward(saved, out.mul_(2))


def test_a_bad_gradient_leaves_saved_usable(call):
    _, passes, _, out, saved = call
    with pytest.raises(ValueError, match=r"shape \[4, 3\] on cpu for output 0, got \[3\]"):
        passes.backward_input(saved, out[0])
    with pytest.raises(TypeError, match="a tensor or None"):
        passes.backward(saved, 1.0)
    with pytest.raises(TypeError, match="not one number"):
        passes.backward(saved)
    with pytest.raises(TypeError, match="the `saved` of forward, got .*Tensor"):
        passes.backward(out, saved)
    assert len(passes.backward(saved, out.double().to_sparse())[1]) == 6


def test_gradients_must_be_like_the_result():
    passes = finegrad.split(lambda x: (x + 1, x * 2, "text"))
    _, saved = passes.forward(leaf(2))
    with pytest.raises(ValueError, match="like the result"):
        passes.backward(saved, torch.ones(2))
    with pytest.raises(TypeError, match="output 2 is not a tensor"):
        passes.backward(saved, None, None, torch.ones(2))


def test_an_error_in_forward_reaches_the_caller_and_changes_nothing():
    passes = finegrad.split(mlp())
    with pytest.raises(RuntimeError, match="shapes"):
        passes.forward(leaf(4, 2))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference mode"):
        passes.forward(torch.ones(4, 5))
    passes.forward(leaf(4, 5))
    assert "float32[4, 5]" in str(passes)


def test_only_what_can_be_called_is_split():
    with pytest.raises(TypeError, match="a function, a method or a module"):
        finegrad.split(nn.Linear)
