"""One forward and backward pass of a workload, and how far its results lie from PyTorch's."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .workloads import Workload

TOLERANCE = 2e-4


@dataclass(frozen=True)
class Step:
    seconds: float
    results: list[np.ndarray]
    """The output, and then each gradient."""


Stepper = Callable[[int], Step]
"""Runs a step on the inputs that a seed gives."""
Passes = tuple[torch.Tensor, Callable[[torch.Tensor], Sequence[torch.Tensor]]]
"""An output, and the backward pass that takes its gradient to the leaves'."""
Forward = Callable[..., Passes]


def output_weights(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The gradient that a backward pass starts from."""
    # Random weights tell neighbouring elements apart. Smooth ones would make the gradient through
    # a normalised row a difference of near-equal sums, which is mostly rounding even in PyTorch.
    return 0.5 + torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def run_passes(forward: Forward, arguments: tuple) -> Step:
    started = time.perf_counter()
    output, backward = forward(*arguments)
    seconds = time.perf_counter() - started

    weights = output_weights(output.shape, output.dtype)
    started = time.perf_counter()
    gradients = backward(weights)
    seconds += time.perf_counter() - started
    return Step(seconds, [x.detach().numpy() for x in (output, *gradients)])


def run_step(function: Callable[..., torch.Tensor], workload: Workload, seed: int) -> Step:
    """Times `function` and PyTorch's backward pass on the inputs that `seed` gives."""
    arguments = workload.inputs(seed)
    tensors = [x for x in (*arguments, *workload.params) if isinstance(x, torch.Tensor)]
    leaves = [x for x in tensors if x.requires_grad]

    def forward(*arguments: object) -> Passes:
        output = function(*arguments)
        return output, partial(torch.autograd.grad, output, leaves, materialize_grads=True)

    return run_passes(forward, arguments)


def relative_error(step: Step, reference: Step) -> float:
    """The worst over the output and gradients, by norm. Infinite for NaN or a wrong type."""
    worst = 0.0
    for got, expected in zip(step.results, reference.results, strict=True):
        if (got.shape, got.dtype) != (expected.shape, expected.dtype) or np.isnan(got).any():
            return math.inf
        # Summed elementwise, since a BLAS call would leave its threads spinning during a timing.
        error, size = (math.sqrt(np.square(x).sum()) for x in (got - expected, expected))
        worst = max(worst, error / max(size, 1e-4))
    return worst
