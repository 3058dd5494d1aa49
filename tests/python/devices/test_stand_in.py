"""Without a GPU, the tests of on_device/ run on a stand-in for one, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_the_tests_for_a_gpu_pass_on_the_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_device"]
    environment = os.environ | {"FINEGRAD_STAND_IN": "1", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5_000:]
    assert "1 skipped" in run.stdout.splitlines()[-1], "only offloading needs a real GPU"
