"""Runs an example as a user would, with this checkout's finegrad."""

import os
import subprocess

from .pages import ROOT


def run(command, folder):
    """Returns what it printed."""
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT}"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
