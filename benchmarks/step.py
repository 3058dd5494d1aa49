"""One forward and backward pass of a workload, and how far its results lie from PyTorch's."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from .workloads import Workload

TOLERANCE = 2e-4


@dataclass(frozen=True)
class Step:
    seconds: float
    results: list[np.ndarray]
    """The output, and then each gradient."""


def run_step(function: Callable[..., torch.Tensor], workload: Workload, seed: int) -> Step:
    """Times `function` and its backward pass on the inputs that `seed` gives."""
    arguments = workload.inputs(seed)
    tensors = [x for x in (*arguments, *workload.params) if isinstance(x, torch.Tensor)]
    leaves = [x for x in tensors if x.requires_grad]

    started = time.perf_counter()
    output = function(*arguments)
    seconds = time.perf_counter() - started

    # Random weights tell neighbouring elements apart. Smooth ones would make the gradient through
    # a normalised row a difference of near-equal sums, which is mostly rounding even in PyTorch.
    generator = torch.Generator().manual_seed(0)
    weights = 0.5 + torch.rand(output.shape, dtype=output.dtype, generator=generator)
    started = time.perf_counter()
    gradients = torch.autograd.grad(output, leaves, weights, materialize_grads=True)
    seconds += time.perf_counter() - started
    return Step(seconds, [x.detach().numpy() for x in (output, *gradients)])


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
