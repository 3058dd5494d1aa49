"""Runs workloads with finegrad beside PyTorch, checks values and gradients, and prints times."""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from .contenders import CONTENDERS
from .measure import measure
from .results import COMPILE, JAX, JIT, LARGE_OPS, OVER_THE_LIMIT, PYTORCH, Measurement, Results
from .step import TOLERANCE
from .workloads import NAMES

DEMO = [
    "column_layers",
    "column_split",
    "copy_attention",
    "neuron_dag",
    "lateral_planes",
    "lateral_cells",
]
DEMO_CONTENDERS = list(CONTENDERS)[:4]
# torch.compile takes the whole limit on most workloads, so these stand for their kinds: a loop that
# unrolls, one that branches on data, one with second derivatives, and no loop at all.
COMPILED = ["garch_likelihood", "leaf_cohorts", "poisson_residual", LARGE_OPS]

ROW = "{:21} {:13} {:>10} {:>6} {:>9} {:>11} {:>9} {:>6}  {}"
HEADER = ("workload", "run by", "step ms", "spread", "speed-up", "warm-up ms", "peak MiB", "error")
LEGEND = """
A step is a forward and a backward pass on fresh inputs. "vectorised" is a rewrite in PyTorch;
"replay=False" and "jit" are finegrad on the unchanged loops. Warm-up is the slowest early step.
Error is relative to PyTorch's loops, the worst over the output and every gradient."""


def format_row(results: Results, m: Measurement) -> str:
    title = m.workload + (f" x{m.scale}" if m.scale > 1 else "") if m.contender == PYTORCH else ""
    if m.failure:
        return ROW.format(title, m.contender, *[""] * 6, m.failure)
    notes = []
    if m.checked_against:
        notes.append("ok" if m.checked_against == PYTORCH else f"as {m.checked_against}")
    if m.contender in (JIT, COMPILE):
        notes.append("replayed" if m.mode == "replay" else m.mode)
    speed_up = m.checked_against and results.speed_up(m.workload, m.scale, m.contender)
    return ROW.format(
        title,
        m.contender,
        f"{m.seconds * 1e3:,.3f}",
        "" if m.spread is None else f"{m.spread:.0%}",
        f"{speed_up:,.{2 if speed_up < 10 else 0}f}x" if speed_up else "",
        f"{max(m.warm_up) * 1e3:,.1f}",
        f"{m.peak_bytes / 2**20:,.0f}",
        f"{m.error:.0e}" if m.checked_against else "",
        ", ".join(notes),
    ).rstrip()


def describe_machine(contenders: list[str]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    versions = [f"Python {platform.python_version()}", f"PyTorch {torch.__version__}"]
    if JAX in contenders:
        versions.append(f"JAX {importlib.metadata.version('jax')}")
    cores = f"{torch.get_num_threads()} of {len(os.sched_getaffinity(0))} cores"
    simd = torch.backends.cpu.get_cpu_capability()
    return f"{cores} ({processor}, {simd}) with {', '.join(versions)}"


def choose_cases(options: argparse.Namespace) -> list[tuple[str, int, list[str]]]:
    """Each workload and scale, with its contenders. What is slow and tells little runs once."""
    cases = []
    for scale in options.scales:
        is_first = scale == options.scales[0]
        for name in options.names:
            chosen = {PYTORCH, *options.contenders}
            if not is_first or name not in options.compile:
                chosen.discard(COMPILE)
            if is_first or name != LARGE_OPS:
                able = [key for key, way in CONTENDERS.items() if key in chosen and way.has(name)]
                cases.append((name, scale, able))
    return cases


def run(options: argparse.Namespace) -> Results:
    """Prints and saves the results as they come."""
    results = Results(describe_machine(options.contenders), options.limit)
    print(ROW.format(*HEADER, "").rstrip())
    with tqdm(choose_cases(options), leave=False, disable=None) as progress:
        for name, scale, contenders in progress:
            progress.set_description(name)
            measurements = measure(name, scale, contenders, options.limit)
            results.measurements += measurements
            if options.save:
                results.save(options.save)
            progress.write("\n".join(format_row(results, m) for m in measurements))
            sys.stdout.flush()
    return results


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def workload(name: str) -> str:
    if name not in NAMES:
        raise argparse.ArgumentTypeError(f"no workload is named {name}; try {', '.join(NAMES)}")
    return name


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=workload, metavar="WORKLOAD", help="default: the demo's six")
    add("--all", action="store_true", help=f"default to all of {', '.join(NAMES)}")
    add("--full", action="store_true", help="default to all workloads, contenders and both scales")
    add("--contenders", nargs="+", choices=CONTENDERS, help="PyTorch always runs, for the check")
    add("--scales", nargs="+", type=positive, metavar="N", help="multiply the number of ops")
    add(
        "--compile",
        nargs="+",
        type=workload,
        metavar="WORKLOAD",
        help=f"where torch.compile runs; default: those named, or else {', '.join(COMPILED)}",
    )
    add("--limit", type=positive, default=60, metavar="SECONDS", help="for a warm-up; default: 60")
    add("--save", type=Path, metavar="JSON", help="where to keep the results")
    options = parser.parse_args(arguments)

    options.contenders = options.contenders or list(CONTENDERS if options.full else DEMO_CONTENDERS)
    if options.compile:
        options.contenders.append(COMPILE)
    options.compile = options.compile or options.names or COMPILED
    options.names = options.names or (NAMES if options.all or options.full else DEMO)
    options.scales = options.scales or ([1, 10] if options.full else [1])
    return options


def is_fault(m: Measurement) -> bool:
    """A time limit or a failure of torch.compile is a finding, and not a fault of this project."""
    return m.failure not in (None, OVER_THE_LIMIT) and m.contender != COMPILE


def main() -> int:
    for number in signal.SIGHUP, signal.SIGTERM:  # so that these stop the workers too
        signal.signal(number, signal.default_int_handler)
    right = not any(map(is_fault, run(parse()).measurements))
    print(LEGEND)
    print(f"Gradient check {'passed' if right else 'FAILED'}, at a tolerance of {TOLERANCE:.0e}.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
