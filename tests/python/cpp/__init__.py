"""The C++ API against PyTorch, through programs that `make test` builds."""

import subprocess
from pathlib import Path

BUILD = Path(__file__).parents[3] / "build" / "dev"


def run_program(name, *arguments):
    done = subprocess.run([BUILD / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
