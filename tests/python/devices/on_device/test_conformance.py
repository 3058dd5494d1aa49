"""The conformance cases hold with the device as PyTorch's default."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "conformance"))

from test_how_cases_run import CASES

# PyTorch itself raises in these: NumPy's memory is the host's, and threads lack the default device.
CPU_ONLY = {"captured_tensor_data", "numpy_contents", "threads_inside"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - CPU_ONLY))
def test_a_case(device, executor, name):
    with device:
        CASES[name]()
