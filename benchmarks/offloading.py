"""What offloading saves a transformer's training step in memory, and what it costs in time.

The plain step and the offloaded one each have a process, and so a heap, of their own. They take
turns. Memory is the process's peak resident size, less its size at rest.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import finegrad

from .measure import SETTLE_SECONDS

MIB = 2**20


def status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


class Trainer:
    """Lives in a worker process, as `Trainer.one`."""

    one: "Trainer"

    def __init__(self, budget: float | None, layers: int) -> None:
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
        self.model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.tokens = torch.randn(8, 128, 512)
        self.plan = contextlib.nullcontext()
        with finegrad.track(self.model) as log:
            self.step()
        if budget is not None:
            self.plan = log.offload(budget)
        ctypes.CDLL(None).malloc_trim(0)
        self.at_rest = status_bytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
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


def outcome() -> tuple[int, str]:
    return status_bytes("VmHWM") - Trainer.one.at_rest, repr(Trainer.one.plan)


def compare(budget: float, layers: int, rounds: int) -> dict[str, float | str]:
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, Trainer, (None, layers)) as plain,
        ProcessPoolExecutor(1, spawn, Trainer, (budget, layers)) as offloaded,
    ):
        turns = [[w.submit(step).result() for w in (plain, offloaded)] for _ in range(rounds)]
        (plain_bytes, _), (offloaded_bytes, plan) = (
            worker.submit(outcome).result() for worker in (plain, offloaded)
        )
    if any(a[1] != b[1] for a, b in turns):
        raise SystemExit("offloading changed a gradient")
    return {
        "plan": plan,
        "plain MiB": plain_bytes / MIB,
        "offloaded MiB": offloaded_bytes / MIB,
        "memory ratio": offloaded_bytes / plain_bytes,
        "plain seconds": statistics.median(a[0] for a, _ in turns),
        "offloaded seconds": statistics.median(b[0] for _, b in turns),
        "time ratio": statistics.median(b[0] / a[0] for a, b in turns),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=0.5, help="bytes, or a share of the peak")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=11)
    for name, value in compare(**vars(parser.parse_args())).items():
        print(f"{name:18} {value:{'.2f' if isinstance(value, float) else ''}}")


if __name__ == "__main__":
    main()
