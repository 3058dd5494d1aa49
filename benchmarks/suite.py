"""Runs every benchmark, each in a process of its own, and saves the results in one folder."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from . import features
from .results import BENCHMARKS, LATEST, WORKLOADS, Table, file_of

# Only a benchmark that hangs comes near these.
WORKLOADS_LIMIT_SECONDS, FEATURE_LIMIT_SECONDS = 3600, 600


def succeeds(command: list[object], limit: float) -> bool:
    """Whatever happens, no process that the command started is left to disturb the next one."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True) as process:
        try:
            return process.wait(limit) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def run(name: str, folder: Path) -> bool:
    """The results of an earlier run go first, so that they cannot pass for this one's."""
    path = file_of(name, folder)
    if name == WORKLOADS:
        path.unlink(missing_ok=True)
        command = [sys.executable, "-m", __package__, "--full", "--save", path]
        return succeeds(command, WORKLOADS_LIMIT_SECONDS)
    Table().save(path)
    return succeeds([sys.executable, "-m", features.__name__, name, path], FEATURE_LIMIT_SECONDS)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add(
        "--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="keep the others' results"
    )
    add("--folder", type=Path, default=LATEST, help="default: build/bench")
    options = parser.parse_args(arguments)

    failed = []
    for name in options.only:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        if not run(name, options.folder):
            failed.append(name)
        print(f"\n{name} took {time.monotonic() - start:.0f} s.", flush=True)
    print(f"\nThe results are in {options.folder}. `make bench-docs` puts them in the docs.")
    if failed:
        print(f'Some FAILED. To run them again: make bench OPTIONS="--only {" ".join(failed)}"')
    return 1 if failed else 0


if __name__ == "__main__":
    for number in signal.SIGHUP, signal.SIGTERM:  # so that these stop the benchmark too
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
