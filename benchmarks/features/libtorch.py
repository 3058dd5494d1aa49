"""A loop in libtorch beside the same loop wrapped by the adapter, by cpp/libtorch_benchmark.cpp."""

from collections.abc import Iterator

from ..results import Row
from ..tables import times
from .instruments import BUILD, at_least, duration, output_of

PROGRAM = BUILD / "benchmarks/cpp/libtorch_benchmark"
TARGETS = {"finegrad, eager": 30, "finegrad, replayed": 300}


def rows_in(printed: str) -> Iterator[Row]:
    for line in printed.splitlines()[1:]:
        name, median_ms, least_ms, speed_up = line.rsplit(maxsplit=3)
        ratio = float(speed_up.removesuffix("x"))
        yield {
            "Run by": name,
            "Step": duration(float(median_ms) / 1e3),
            "Fastest round": duration(float(least_ms) / 1e3),
            "Speed-up": times(ratio),
            "Target": at_least(TARGETS.get(name), ratio),
        }


def measure() -> Iterator[Row]:
    return rows_in(output_of(PROGRAM))
