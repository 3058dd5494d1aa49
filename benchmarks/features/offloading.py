"""What offloading saves a transformer's training step in memory, and what it costs in time.

The plain step and the offloaded one each have a process, and so a heap, of their own. They take
turns. Memory is the process's peak resident size, less its size at rest.
"""

import contextlib
import ctypes
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

import finegrad

from ..measure import SETTLE_SECONDS
from ..results import Row
from ..tables import times
from .instruments import at_most, duration, forget_peak, status_bytes
from .tracking import transformer

MIB = 2**20


class Trainer:
    """Lives in a worker process, as `Trainer.one`."""

    one: "Trainer"

    def __init__(self, budget: float | None, layers: int) -> None:
        self.model, self.tokens = transformer(layers)
        self.plan = contextlib.nullcontext()
        with finegrad.track(self.model) as log:
            self.step()
        if budget is not None:
            self.plan = log.offload(budget)
        ctypes.CDLL(None).malloc_trim(0)
        self.at_rest = forget_peak()
        self.step()
        Trainer.one = self

    def step(self) -> tuple[float, list[float]]:
        """Its seconds, and a digest of its gradients."""
        torch.manual_seed(1)
        began = time.perf_counter()
        with self.plan:
            self.model(self.tokens).square().mean().backward()
        seconds = time.perf_counter() - began
        digest = [
            p.grad.view(torch.int32).sum(dtype=torch.int32).item() for p in self.model.parameters()
        ]
        self.model.zero_grad()
        time.sleep(SETTLE_SECONDS)
        return seconds, digest


def step() -> tuple[float, list[float]]:
    return Trainer.one.step()


def growth() -> int:
    return status_bytes("VmHWM") - Trainer.one.at_rest


def compare(allocator: str, budget: float, layers: int, rounds: int) -> Row:
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, Trainer, (None, layers)) as plain,
        ProcessPoolExecutor(1, spawn, Trainer, (budget, layers)) as offloaded,
    ):
        turns = [[w.submit(step).result() for w in (plain, offloaded)] for _ in range(rounds)]
        plain_bytes, offloaded_bytes = (w.submit(growth).result() for w in (plain, offloaded))
    if any(a[1] != b[1] for a, b in turns):
        raise SystemExit("offloading changed a gradient")
    plain_time, offloaded_time = (statistics.median(turn[i][0] for turn in turns) for i in (0, 1))
    memory, slowing = (
        offloaded_bytes / plain_bytes,
        statistics.median(b[0] / a[0] for a, b in turns),
    )
    return {
        "Allocator": allocator,
        "Budget": str(budget),
        "Plain": f"{plain_bytes / MIB:.0f} MiB, {duration(plain_time)}",
        "Offloaded": f"{offloaded_bytes / MIB:.0f} MiB, {duration(offloaded_time)}",
        "Memory": times(memory),
        "Memory target": at_most(0.5, memory),
        "Time": times(slowing),
        "Time target": at_most(1.25, slowing),
    }


def measure(layers: int = 6, rounds: int = 9) -> Iterator[Row]:
    yield compare("glibc as it comes", 0.5, layers, rounds)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # for the processes that start from here on
    yield compare("`MALLOC_MMAP_THRESHOLD_=65536`", 0.45, layers, rounds)
