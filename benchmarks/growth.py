"""Prints how step time, warm-up time and peak memory under `jit` grow with ten times the ops."""

import argparse

from .__main__ import DEMO
from .measure import measure

ROW = "{:17} {:>24} {:>24} {:>24}"


def least(name: str, scale: int, runs: int) -> list[float]:
    """Step ms, warm-up ms and peak MiB: the least of each, since noise only adds to them."""
    found = [m for _ in range(runs) if (m := measure(name, "jit", scale))]
    return [
        min(m.seconds for m in found) * 1e3,
        min(m.warm_up_seconds for m in found) * 1e3,
        min(m.peak_bytes for m in found) / 2**20,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEMO)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print(ROW.format("workload", "step ms", "warm-up ms", "peak MiB"))
    for name in options.names:
        pairs = zip(least(name, 1, options.runs), least(name, 10, options.runs), strict=True)
        cells = [f"{small:,.1f} to {large:,.1f}, {large / small:4.1f}x" for small, large in pairs]
        print(ROW.format(name, *cells), flush=True)


if __name__ == "__main__":
    main()
