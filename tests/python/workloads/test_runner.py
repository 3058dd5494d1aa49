"""The runner behind `make demo` reports what it measured, and its check can fail."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.step import TOLERANCE, Step, relative_error


def test_the_table_has_a_checked_row_for_each_way():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "neuron_dag"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    pytorch, vectorised, eager, jit = (line.split() for line in done.stdout.splitlines()[1:5])
    assert pytorch[:2] == ["neuron_dag", "PyTorch"]
    assert (vectorised[0], vectorised[-1]) == ("vectorised", "ok")
    assert (eager[0], eager[-1]) == ("replay=False", "ok")
    assert (jit[0], *jit[-2:]) == ("jit", "ok,", "replayed")
    assert "Gradient check passed" in done.stdout


@pytest.mark.parametrize(
    "gradient",
    [np.array([1, 1.001]), np.array([1, math.nan]), np.ones((1, 2)), np.ones(2, np.float32)],
    ids=["value", "nan", "shape", "dtype"],
)
def test_a_wrong_gradient_exceeds_the_tolerance(gradient):
    output = np.zeros(3)
    assert relative_error(Step(0, [output, gradient]), Step(0, [output, np.ones(2)])) > TOLERANCE
