"""What the features' benchmarks measure with, and how they state a figure."""

import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from ..results import ROOT
from ..tables import number

BUILD = ROOT / "build/dev"


def seconds(work: Callable[[], object], count: int = 1) -> float:
    """The mean of `count` calls."""
    start = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - start) / count


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def status_bytes(field: str) -> int:
    """Of this process: `VmRSS` is its resident size, and `VmHWM` the peak of that."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def forget_peak() -> int:
    """Lets `VmHWM` start again from the resident size, which it returns."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def duration(taken: float) -> str:
    units = {"s": 1, "ms": 1e-3, "µs": 1e-6}
    unit, size = next((pair for pair in units.items() if taken >= pair[1]), ("ns", 1e-9))
    return f"{number(taken / size)} {unit}"


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def at_least(least: float | None, ratio: float) -> str:
    return "" if least is None else verdict(f"{least:g}x", ratio >= least)


def at_most(most: float | None, ratio: float) -> str:
    return "" if most is None else verdict(f"{most:g}x", ratio <= most)
