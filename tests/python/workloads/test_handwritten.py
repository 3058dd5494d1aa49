"""The hand-written C++ that stands for the limit computes what PyTorch does."""

import pytest

from benchmarks import handwritten
from benchmarks.step import TOLERANCE, relative_error, run_step
from benchmarks.workloads import load


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("name", handwritten.PROGRAMS)
def test_values_and_gradients_match_pytorch(name, scale):
    workload = load(name, scale)
    expected = run_step(workload.vectorised or workload.loops, workload, seed=scale)
    got = handwritten.stepper(name, workload, scale)(scale)
    assert relative_error(got, expected) <= TOLERANCE
