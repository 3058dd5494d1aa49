"""Measures one way of running a workload, in a process of its own so that costs stay apart."""

import multiprocessing
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

import finegrad

from .step import Step, run_step
from .workloads import Workload, load

WAYS: dict[str, Callable[[Workload], Callable[..., torch.Tensor] | None]] = {
    "PyTorch": lambda workload: workload.loops,
    "vectorised": lambda workload: workload.vectorised,
    "replay=False": lambda workload: finegrad.jit(workload.loops, replay=False),
    "jit": lambda workload: finegrad.jit(workload.loops),
}
CHECKED_SEEDS = (0, 1)
WARM_UP_STEPS = 8
TIMED_SECONDS, FEWEST_TIMED_STEPS, MOST_TIMED_STEPS = 0.3, 3, 100


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """Of the median step after the warm-up."""
    warm_up_seconds: float
    """Of the slowest step of the warm-up, which includes recording and planning."""
    peak_bytes: int
    """How far the steps raised the peak resident size of the process."""
    checked: list[Step]
    """The steps for `CHECKED_SEEDS`, run last."""
    replayed: bool


def measure(name: str, way: str, scale: int) -> Measurement | None:
    """None if the workload cannot be run in that way."""
    context = multiprocessing.get_context("forkserver")
    # PyTorch imports the second on its first backward pass with weights. finegrad is left to the
    # child, as it uses no threads in a process that was forked after importing it.
    context.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure_here, name, way, scale).result()


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_here(name: str, way: str, scale: int) -> Measurement | None:
    workload = load(name, scale)
    function = WAYS[way](workload)
    if function is None:
        return None
    workload.inputs(0)  # so that the memory of one set of inputs is not counted
    before = peak_bytes()

    warm_up_steps = 1 if way == "PyTorch" else WARM_UP_STEPS
    warm_up = [run_step(function, workload, 100 + i).seconds for i in range(warm_up_steps)]
    times: list[float] = []
    while len(times) < FEWEST_TIMED_STEPS or (
        sum(times) < TIMED_SECONDS and len(times) < MOST_TIMED_STEPS
    ):
        times.append(run_step(function, workload, 200 + len(times)).seconds)
    return Measurement(
        seconds=statistics.median(times),
        warm_up_seconds=max(warm_up),
        peak_bytes=peak_bytes() - before,
        checked=[run_step(function, workload, seed) for seed in CHECKED_SEEDS],
        replayed=way == "jit" and finegrad.explain(function).mode == "replay",
    )
