"""Exported modules beside hand-vectorised PyTorch, on one thread."""

import statistics
import time
from collections.abc import Iterator

import torch

import finegrad

from ..results import Row
from ..step import TOLERANCE, relative_error, run_step
from ..tables import times
from ..workloads import load
from .instruments import at_most, duration

TARGETS = {"column_layers": 2, "copy_attention": 2, "lateral_planes": 2}
OTHERS = ["poisson_residual", "arm_kinematics", "crf_tagger", "soft_dtw", "neuron_dag"]
STEPS_A_TURN = 5


def compare(name: str, seconds: float) -> Row:
    workload = load(name)
    started = time.perf_counter()
    module = finegrad.export(workload.loops, *workload.inputs(0))
    exporting = time.perf_counter() - started

    contenders = workload.vectorised, module
    expected, got = (run_step(each, workload, 1) for each in contenders)
    if not relative_error(got, expected) <= TOLERANCE:
        raise SystemExit(f"{name}: the exported module gives other results")

    # Taking turns exposes both to the same changes in the machine's speed. The allocator gives some
    # steps fresh pages, in a cycle that must not fall on one contender, so a turn has several.
    taken: list[list[float]] = [[], []]
    end = time.perf_counter() + seconds
    while not taken[0] or time.perf_counter() < end:
        for function, turns in zip(contenders, taken, strict=True):
            steps = [run_step(function, workload, 1).seconds for _ in range(STEPS_A_TURN)]
            turns.append(min(steps))
    rival, own = map(statistics.median, taken)
    return {
        "Workload": f"`{name}`",
        "Exporting": duration(exporting),
        "Nodes": f"{len(module.graph.nodes):,}",
        "Vectorised": duration(rival),
        "Module": duration(own),
        "Module ÷ vectorised": times(own / rival),
        "Target": at_most(TARGETS.get(name), own / rival),
    }


def measure() -> Iterator[Row]:
    torch.set_num_threads(1)
    for name in (*TARGETS, *OTHERS):
        yield compare(name, seconds=2)
