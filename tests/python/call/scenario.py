"""Runs a scenario undecorated and under `finegrad.jit`, and compares what it yields."""

import functools

import pytest
import torch

import finegrad

ROUNDS = 5  # enough calls to reach a replay, where there can be one


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape or (4,), dtype=dtype, requires_grad=True)


def grads(output, *inputs, **options):
    """The output, and its gradients under weights that tell its elements apart."""
    weights = torch.arange(1, output.numel() + 1).to(output.dtype).reshape(output.shape)
    return output, torch.autograd.grad(output, inputs, weights, allow_unused=True, **options)


def attempt(function, *args, **kwargs):
    """The result, or the type of the error."""
    try:
        return function(*args, **kwargs)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return type(error)


def eager(function):
    return finegrad.jit(function, replay=False)


def _freeze(value):
    if isinstance(value, torch.Tensor):
        return {"values": value.detach().clone(), "requires_grad": value.requires_grad}
    if isinstance(value, (list, tuple)):
        return [_freeze(item) for item in value]
    if isinstance(value, dict):
        return [[key, _freeze(item)] for key, item in value.items()]
    return value


def _assert_same(got, want, where):
    assert type(got) is type(want), f"{where}: {got!r} instead of {want!r}"
    if isinstance(want, dict):
        assert got["requires_grad"] == want["requires_grad"], where
        torch.testing.assert_close(got["values"], want["values"], msg=lambda m: f"{where}: {m}")
    elif isinstance(want, list):
        assert len(got) == len(want), where
        for i, pair in enumerate(zip(got, want)):
            _assert_same(*pair, f"{where}[{i}]")
    else:
        assert got == (pytest.approx(want) if isinstance(want, float) else want), where


def like_pytorch(scenario):
    """Make a test of a generator that takes a decorator and yields what a caller can see."""

    def observe(decorator):
        torch.manual_seed(0)
        return [_freeze(seen) for seen in scenario(decorator)]

    @pytest.mark.parametrize("replay", [False, None], ids=["eager", "replay"])
    def test(replay):
        want = observe(lambda function: function)
        assert want
        _assert_same(observe(functools.partial(finegrad.jit, replay=replay)), want, "seen")

    return test


def same_gradients(function, *shapes, dtype=torch.float32):
    """Make a test that `function` of random leaves has PyTorch's values and gradients."""

    def scenario(jit):
        decorated = jit(function)
        for _ in range(ROUNDS):
            inputs = [leaf(*shape, dtype=dtype) for shape in shapes or [(4,)]]
            yield grads(decorated(*inputs), *inputs), torch.rand(1)

    return like_pytorch(scenario)
