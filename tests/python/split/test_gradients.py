"""Split passes give autograd's gradients, whichever way a call runs."""

import copy
import functools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import finegrad
from benchmarks.workloads import load

from .checks import at_once, check, expected_of, in_halves, leaf, mlp, planned

both_ways = pytest.mark.parametrize("backward", [in_halves, at_once])


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layer = nn.Linear(5, 5)
        self.scale = nn.Parameter(torch.rand(5) + 1)

    def forward(self, x):
        return self.function(self, x)


def tied():
    module = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    module[2].weight = module[0].weight
    return module


def frozen():
    module = mlp()
    module[2].requires_grad_(False)
    return module


def hooked_weight():
    module = mlp()
    module[0].weight.register_hook(lambda g: g * 3)
    return module


def hook_inside(self, x):
    hidden = self.layer(x)
    hidden.register_hook(lambda g: g * 2)
    return hidden.tanh()


def writes(self, x):
    out = self.layer(x).clone()
    for i in range(len(out)):
        out[i, 1:] += self.scale[1:] * out[i - 1, 0].clone()
        out[i, 0] = self.scale[i]
    return out


def leaves_a_tensor(self, x):
    self.kept = self.layer(x)
    return self.kept.tanh() * self.scale


def in_autocast(function):
    def run(self, x):
        with torch.autocast("cpu"):
            return function(self, x).float()

    return run


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 3), nn.GroupNorm(2, 4), nn.ConvTranspose1d(4, 2, 2)
    )


BODIES = {
    "reused layer": lambda self, x: self.layer(self.layer(x).tanh()) + x,
    "computed weight": lambda self, x: x @ (self.layer.weight * self.scale.exp()).T,
    "quotients": lambda self, x: (x / self.scale) * (self.scale / (x * x + 1)) ** self.scale,
    "view of the result": lambda self, x: self.layer(x).T[1:, ::2],
    "the argument itself": lambda self, x: x,
    "a view of the argument": lambda self, x: x[1:].T,
    "a weight itself": lambda self, x: self.scale,
    "weights alone": lambda self, x: self.layer(self.scale),
    "norm": lambda self, x: F.layer_norm(x, (5,), self.scale, self.layer.bias),
    "hook inside": hook_inside,
    "writes": writes,
    "leaves a tensor": leaves_a_tensor,
    "checkpoint": lambda self, x: checkpoint(self.layer, x.sin(), use_reentrant=False),
    "half precision inside": lambda self, x: self.layer(x).bfloat16().float() * self.scale,
}
MODULES = {
    "mlp": mlp,
    "tied": tied,
    "frozen": frozen,
    "hooked weight": hooked_weight,
    "convolutions": convolutions,
    "attention": lambda: nn.TransformerEncoderLayer(5, 1, 8, dropout=0),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 2)),
    **{name: functools.partial(Lambda, body) for name, body in BODIES.items()},
    **{
        f"{name}, in PyTorch": functools.partial(Lambda, in_autocast(body))
        for name, body in BODIES.items()
    },
}


@both_ways
@pytest.mark.parametrize("split", [finegrad.split, planned])
@pytest.mark.parametrize("name", MODULES)
def test_a_modules_gradients_are_autograds(name, split, backward):
    torch.manual_seed(1)
    module = MODULES[name]()
    passes, weights = split(module), dict(module.named_parameters())
    for x in [*(leaf(4, 5) for _ in range(5)), leaf(5, 3).T, leaf(1, 5).expand(2, 5)]:
        check(passes, module, weights, [x], backward, rtol=1e-4, atol=1e-4)
    if module(torch.ones(4, 5)).requires_grad:
        check(passes, module, weights, [torch.randn(4, 5)], backward, rtol=1e-4, atol=1e-4)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype, backward):
    module = nn.Sequential(nn.Linear(5, 4, dtype=dtype), nn.Tanh(), nn.Linear(4, 2, dtype=dtype))
    passes = finegrad.split(module)
    for _ in range(3):
        check(passes, module, dict(module.named_parameters()), [leaf(3, 5, dtype=dtype)], backward)


@pytest.mark.parametrize("split", [finegrad.split, planned])
def test_many_are_alive_and_are_used_in_any_order(split):
    module = mlp()
    passes, weights = split(module), dict(module.named_parameters())
    calls = []
    for _ in range(12):
        x = leaf(4, 5)
        _, seed, expected = expected_of(module, weights, [x])
        calls.append((passes.forward(x)[1], seed, expected))
    shuffle = random.Random(0).shuffle
    shuffle(calls)
    for saved, seed, (of_inputs, _) in calls:
        (gradient,) = passes.backward_input(saved, seed)
        assert_close((gradient,), of_inputs)
        # Both are the caller's, as buffers for messages are.
        gradient.zero_()
        seed.zero_()
    shuffle(calls)
    for saved, _, (_, of_weights) in calls:
        assert_close(passes.backward_weight(saved), of_weights)


@pytest.mark.parametrize(
    "body", [lambda self, x: x + self.scale, in_autocast(lambda s, x: x + s.scale)]
)
@both_ways
def test_gradients_share_no_memory(body, backward):
    passes, seed = finegrad.split(Lambda(body)), torch.ones(5)
    (of_x,), of_weights = backward(passes, passes.forward(leaf(5))[1], seed)
    assert len({x.data_ptr() for x in (seed, of_x, of_weights["scale"])}) == 3


@pytest.mark.parametrize(
    "name", ["neuron_dag", "normed_gru", "spiking_layers", "copy_attention", "garch_likelihood"]
)
def test_a_loop_is_replayed_in_halves(name):
    workload = load(name)
    passes, reference = finegrad.split(workload.loops), finegrad.jit(workload.loops, replay=False)
    for seed in (0, 0, 0, 0, 0, 0, 0, 0, 1):
        args = workload.inputs(seed)
        out, grad_out, (of_inputs, of_weights) = expected_of(
            reference, dict(enumerate(workload.params)), args
        )
        got, saved = passes.forward(*args)
        got_inputs, got_weights = in_halves(passes, saved, grad_out)
        by_size = functools.partial(sorted, key=lambda g: (g.shape, float(g.abs().sum())))
        pairs = zip(
            [got, *got_inputs, *by_size(got_weights.values())],
            [out, *of_inputs, *by_size(of_weights.values())],
            strict=True,
        )
        for mine, theirs in pairs:
            assert (mine is None) == (theirs is None)
            assert mine is None or (mine - theirs).abs().max() <= 1e-3 * theirs.abs().max()
    assert finegrad.explain(passes).mode == "replay"


def test_arguments_and_results_keep_their_structure():
    weight = leaf(3)

    def function(pair, factor, *, extra):
        a, b = pair
        return {"sum": (a + b) * weight * factor, "rest": (extra["x"].sin(), a.argmax(), None)}

    passes, a, b, x = finegrad.split(function), leaf(3), torch.randn(3), leaf(2)
    out, saved = passes.forward([a, b], 2, extra={"x": x})
    assert_close(out, function([a, b], 2, extra={"x": x}))
    seeds = {"sum": torch.ones(3), "rest": [torch.ones(2), None, None]}
    of_inputs, of_weights = passes.backward(saved, seeds)
    assert_close(of_inputs, ([2 * weight, None], None, {"x": x.cos()}))
    assert_close(of_weights, {"weight": 2 * (a + b)})
    of_inputs, of_weights = passes.backward(passes.forward([a, b], 2, extra={"x": x})[1], {})
    assert (of_inputs, of_weights) == (([None, None], None, {"x": None}), {})


def test_each_argument_gets_its_own_share():
    x = leaf(3)
    y = 2 * x
    passes = finegrad.split(lambda a, b, c: (a * b * c).sum())
    assert_close(passes.backward(passes.forward(x, x, y)[1])[0], (x * y, x * y, x * x))


def test_a_weight_that_was_computed_outside_leads_to_its_leaves():
    weight = leaf(3)
    doubled = weight * 2
    passes, x = finegrad.split(lambda x: (x * doubled, weight.sum() * 0)), leaf(3)
    gradients = in_halves(passes, passes.forward(x)[1], torch.ones(3), None)
    assert_close(gradients, ((doubled,), {"weight": 2 * x}))


def test_gradients_are_found_under_no_grad():
    module, x = mlp(), leaf(2, 5)
    _, seed, expected = expected_of(module, dict(module.named_parameters()), [x])
    passes = finegrad.split(module)
    with torch.no_grad():
        assert_close(in_halves(passes, passes.forward(x)[1], seed), expected)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_a_decorated_module_is_split_as_the_plain_one(disabled, monkeypatch):
    monkeypatch.setenv("FINEGRAD_DISABLE", disabled)
    module = mlp()
    passes = finegrad.split(finegrad.jit(module))
    check(passes, module, dict(module.named_parameters()), [leaf(2, 5)], in_halves)


@both_ways
def test_a_hook_that_is_added_after_forward_is_called(backward):
    module = Lambda(lambda self, x: x * self.scale)
    passes, x = finegrad.split(module), leaf(5)
    _, saved = passes.forward(x)
    module.scale.register_hook(lambda g: g * 3)
    assert_close(backward(passes, saved, torch.ones(5))[1], {"scale": 3 * x})


def test_none_is_the_gradient_of_a_loss():
    passes, x = finegrad.split(lambda x: (x * x).sum()), leaf(3)
    assert_close(passes.backward_input(saved=passes.forward(x)[1], grad_out=None), (2 * x,))


@pytest.mark.parametrize("inside", ["forward", "backward", "both", "a custom function"])
def test_passes_run_inside_a_decorated_function(inside):
    module = mlp()
    passes, weights = finegrad.split(module), dict(module.named_parameters())

    def forward(x):
        return passes.forward(x * 1)[1]

    def backward(saved, seed):
        return in_halves(passes, saved, seed * 1)

    def both(x, seed):
        return backward(forward(x), seed)

    found = []

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out, ctx.passed = passes.forward(x)
            return out

        @staticmethod
        def backward(ctx, g):
            of_inputs, of_weights = backward(ctx.passed, g)
            found.append(of_weights)
            return of_inputs

    stepped, first, second = map(finegrad.jit, (lambda x: Step.apply(x), forward, backward))
    step = {
        "forward": lambda x, seed: backward(first(x), seed),
        "backward": lambda x, seed: second(forward(x), seed),
        "both": finegrad.jit(both),
        "a custom function": lambda x, g: (torch.autograd.grad(stepped(x), x, g), found.pop()),
    }[inside]
    for _ in range(5):
        x = leaf(2, 5)
        _, seed, expected = expected_of(module, weights, [x])
        assert_close(step(x, seed), expected)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_has_passes_of_its_own(copied):
    module = mlp()
    module.passes = finegrad.split(module)
    module.passes.forward(leaf(2, 5))
    twin = copied(module)
    twin[0].reset_parameters()
    check(twin.passes, twin, dict(twin.named_parameters()), [leaf(2, 5)], in_halves)


def test_buffers_are_updated_once():
    module, twin, x = nn.BatchNorm1d(5), nn.BatchNorm1d(5), leaf(4, 5)
    passes = finegrad.split(module)
    pending = [passes.forward(x)[1] for _ in range(3)]
    assert "batch_norm" in str(passes)
    for saved in pending:
        _, seed, expected = expected_of(twin, dict(twin.named_parameters()), [x])
        assert_close(in_halves(passes, saved, seed), expected)
    assert_close(module.state_dict(), twin.state_dict())
