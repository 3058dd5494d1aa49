"""Times exported modules against hand-vectorised PyTorch: `python -m benchmarks.export`."""

import argparse
import statistics
import time

import torch

import finegrad

from .step import TOLERANCE, relative_error, run_step
from .workloads import NAMES, load

TARGETS = ["column_layers", "copy_attention", "lateral_planes"]
MOST = 2
STEPS_A_TURN = 5


def measure(name: str, scale: int, seconds: float) -> tuple[str, ...]:
    workload = load(name, scale)
    started = time.perf_counter()
    module = finegrad.export(workload.loops, *workload.inputs(0))
    exporting = time.perf_counter() - started
    if workload.vectorised is None:
        raise SystemExit(f"{name} has no vectorised form to compare with")

    contenders = workload.vectorised, module
    expected, got = (run_step(each, workload, 1) for each in contenders)
    if not relative_error(got, expected) <= TOLERANCE:
        raise SystemExit(f"{name}: the exported module gives other results")

    # Taking turns exposes both to the same changes in the machine's speed. The allocator gives some
    # steps fresh pages, in a cycle that must not fall on one contender, so a turn has several.
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end:
        for function, turns in zip(contenders, times, strict=True):
            steps = [run_step(function, workload, 1).seconds for _ in range(STEPS_A_TURN)]
            turns.append(min(steps))
    rival, own = map(statistics.median, times)
    verdict = f"{MOST}x: {'met' if own <= MOST * rival else 'MISSED'}" if name in TARGETS else ""
    figures = f"{rival * 1e3:.2f} ms", f"{own * 1e3:.2f} ms", f"{own / rival:.2f}"
    return name, f"{exporting:.2f} s", str(len(module.graph.nodes)), *figures, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMES, nargs="+", default=TARGETS, metavar="WORKLOAD")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="for each workload")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    layout = "{:<18}{:>8}{:>7}{:>12}{:>12}{:>7}  {}"
    print(layout.format("Workload", "Export", "Nodes", "Vectorised", "Exported", "Ratio", "Target"))
    for name in options.only:
        print(layout.format(*measure(name, options.scale, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
