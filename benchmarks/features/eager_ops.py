"""What an eager op costs in C++, by cpp/eager_benchmark.cpp."""

import json
import statistics
from collections.abc import Iterator

from ..results import Row
from .instruments import BUILD, duration, output_of, verdict

PROGRAM = BUILD / "benchmarks/cpp/eager_benchmark"
TARGET_SECONDS = 100e-9


def chains(pattern: str, repetitions: int) -> Iterator[Row]:
    options = f"--benchmark_filter={pattern}", f"--benchmark_repetitions={repetitions}"
    times: dict[str, list[float]] = {}
    for run in json.loads(output_of(PROGRAM, "--benchmark_format=json", *options))["benchmarks"]:
        if run["run_type"] == "iteration":
            times.setdefault(run["run_name"], []).append(run["per_op"])
    for name, taken in times.items():
        op, length = name.split("/")[1:3]
        median, is_deep = statistics.median(taken), op == "deep"
        yield {
            "Op": f"`{'add' if is_deep else op}`",
            "Ops in the chain": f"{int(length):,}",
            "Time for each": duration(median),
            "Range": "" if is_deep else f"{duration(min(taken))} to {duration(max(taken))}",
            "Target": "" if is_deep else verdict("100 ns", median < TARGET_SECONDS),
        }


def measure() -> Iterator[Row]:
    yield from chains("add|mul|tanh", repetitions=9)
    yield from chains("deep", repetitions=1)
