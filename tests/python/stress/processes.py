"""Runs a function of a test module in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run_alone(function, *arguments):
    """Fails unless it ends cleanly and silently."""
    call = f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"
    path = os.pathsep.join(str(folder) for folder in (ROOT / "python", ROOT, ROOT / "tests/python"))
    done = subprocess.run(
        [sys.executable, "-c", call],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def memory(field="VmRSS"):
    """In bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
