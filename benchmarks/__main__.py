"""Runs workloads with finegrad beside PyTorch, checks values and gradients, and prints times."""

import argparse
import sys

from tqdm import tqdm

from .measure import WAYS, Measurement, measure
from .step import TOLERANCE, relative_error
from .workloads import NAMES

DEMO = [
    "column_layers",
    "column_split",
    "copy_attention",
    "neuron_dag",
    "lateral_planes",
    "lateral_cells",
]
ROW = "{:17} {:12} {:>10} {:>9} {:>11} {:>9} {:>8}  {}"
HEADER = ("workload", "run by", "step ms", "speed-up", "warm-up ms", "peak MiB", "error", "")
LEGEND = """
A step is a forward and a backward pass on fresh inputs. "vectorised" is a rewrite in PyTorch;
"replay=False" and "jit" are finegrad on the unchanged loops. Warm-up is the slowest early step.
Error is relative to PyTorch's loops, the worst over the output and every gradient."""


def error_of(measured: Measurement, reference: Measurement) -> float:
    return max(map(relative_error, measured.checked, reference.checked))


def format_row(name: str, way: str, measured: Measurement, reference: Measurement) -> str:
    error = error_of(measured, reference)
    notes = ["ok" if error <= TOLERANCE else "WRONG"]
    if way == "jit":
        notes.append("replayed" if measured.replayed else "eager")
    is_reference = measured is reference
    return ROW.format(
        name if is_reference else "",
        way,
        f"{measured.seconds * 1e3:,.3f}",
        "" if is_reference else f"{reference.seconds / measured.seconds:,.1f}x",
        f"{measured.warm_up_seconds * 1e3:,.1f}",
        f"{measured.peak_bytes / 2**20:,.0f}",
        "" if is_reference else f"{error:.0e}",
        "" if is_reference else ", ".join(notes),
    ).rstrip()


def run(names: list[str], scale: int) -> bool:
    """Prints the table as it is measured. Returns whether every result was right."""
    right = True
    print(ROW.format(*HEADER).rstrip())
    with tqdm(total=len(names) * len(WAYS), leave=False, disable=None) as progress:
        for name in names:
            reference = None
            for way in WAYS:
                progress.set_description(f"{name}, {way}")
                if measured := measure(name, way, scale):
                    reference = reference or measured
                    right &= error_of(measured, reference) <= TOLERANCE
                    progress.write(format_row(name, way, measured, reference))
                    sys.stdout.flush()
                progress.update()
    return right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="default: the demo's six")
    parser.add_argument("--all", action="store_true", help=f"run all of {', '.join(NAMES)}")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of ops")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(NAMES)}")
    if options.scale < 1:
        parser.error(f"--scale must be at least 1, not {options.scale}")

    right = run(NAMES if options.all else options.names or DEMO, options.scale)
    print(LEGEND)
    print(f"Gradient check {'passed' if right else 'FAILED'}, at a tolerance of {TOLERANCE:.0e}.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
