"""Runs a Python expression over named tensors in PyTorch and under `jit`, and compares them."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import finegrad

from .inputs import CONSTANTS, make_inputs

SCOPE = {
    "torch": torch,
    "F": F,
    "linalg": torch.linalg,
    "special": torch.special,
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
}
CALLS_TO_REPLAY = 3


class Program:
    """Lines of Python, separated by semicolons, of which the last is the result."""

    def __init__(self, source):
        *statements, result = source.split("; ")
        used = compile(source, "<case>", "exec").co_names
        self.names = [name for name in make_inputs(0, torch.float32) if name in used]
        lines = [f"def program({', '.join(self.names)}):", *statements, f"return {result}"]
        scope = dict(SCOPE)
        exec("\n    ".join(lines), scope)
        self.function = scope["program"]

    def arguments(self, seed=0, dtype=torch.float32):
        makers = make_inputs(seed, dtype)
        tensors = {name: makers[name]() for name in self.names}
        return [
            tensor.requires_grad_(tensor.is_floating_point() and name not in CONSTANTS)
            for name, tensor in tensors.items()
        ]


def differentiable(result):
    return [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]


def gradients(result, arguments):
    """Of a weighted sum of the results, so that a misplaced element shows."""
    outputs, inputs = differentiable(result), differentiable(arguments)
    if not outputs or not inputs:
        return []
    seeds = [torch.linspace(0.5, 1.5, t.numel(), dtype=t.dtype).view(t.shape) for t in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def assert_same(got, want, **tolerance):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad
        torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair, **tolerance)
    else:
        assert got == want or (got != got and want != want)


def seeded(function, *arguments):
    torch.default_generator.manual_seed(0)
    return function(*arguments)


def assert_agrees(function, decorated, make_arguments):
    ours, theirs = make_arguments(), make_arguments()
    got, want = seeded(decorated, *ours), seeded(function, *theirs)
    report = finegrad.explain(decorated)
    assert_same(got, want)
    assert_same(ours, theirs)
    assert_same(gradients(got, ours), gradients(want, theirs))
    assert report.native, report.reason
    return report


def check(source, dtype=torch.float32, fallbacks=0, reads_values=False):
    """PyTorch's values and gradients, eagerly and on replay, with this many ops left to it."""
    program = Program(source)
    decorated = finegrad.jit(program.function)

    def call(seed):
        arguments = functools.partial(program.arguments, seed, dtype)
        return assert_agrees(program.function, decorated, arguments)

    reports = [call(0) for _ in range(CALLS_TO_REPLAY)]
    assert reports[0].mode == "eager"
    assert sum(reports[0].fallbacks.values()) == fallbacks, reports[0].fallbacks
    assert reports[-1].mode == "replay", reports[-1].reason
    fresh = call(1)
    assert reads_values or fresh.mode == "replay", fresh.reason


def check_eagerly(source, dtype=torch.float32):
    """PyTorch's values and gradients, whoever runs the ops. Returns those that PyTorch ran."""
    program = Program(source)
    decorated = finegrad.jit(program.function, replay=False)
    arguments = functools.partial(program.arguments, 0, dtype)
    return assert_agrees(program.function, decorated, arguments).fallbacks
