"""The runner of the demo and the benchmark reports what it measured, and its check can fail."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import choose_cases, is_fault, parse
from benchmarks.results import COMPILE, JIT, OVER_THE_LIMIT, WRONG, Measurement, Results
from benchmarks.step import TOLERANCE, Step, relative_error


def test_the_table_has_a_checked_row_for_each_way_and_is_saved(tmp_path):
    saved = tmp_path / "results.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "neuron_dag", "--save", saved],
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
    assert f"{Results.load(saved).timed('neuron_dag', 1, JIT).seconds * 1e3:,.3f}" == jit[1]


def test_a_workload_runs_in_the_chosen_forms_that_it_has_and_always_in_pytorch():
    options = parse(["garch_likelihood", "soft_dtw", "--contenders", "C++", "vectorised"])
    assert choose_cases(options) == [
        ("garch_likelihood", 1, ["PyTorch", "C++"]),
        ("soft_dtw", 1, ["PyTorch", "vectorised"]),
    ]


def test_compilation_and_large_ops_run_only_at_the_first_scale():
    command = "soft_dtw large_mlp --contenders jit --scales 2 3 --compile soft_dtw"
    assert choose_cases(parse(command.split())) == [
        ("soft_dtw", 2, ["PyTorch", "jit", "torch.compile"]),
        ("large_mlp", 2, ["PyTorch", "jit"]),
        ("soft_dtw", 3, ["PyTorch", "jit"]),
    ]


@pytest.mark.parametrize(
    ("contender", "failure", "fails"),
    [
        (JIT, WRONG, True),
        (JIT, "failed: exit status -11", True),
        (JIT, OVER_THE_LIMIT, False),
        (COMPILE, "failed: Unsupported", False),
    ],
)
def test_only_a_fault_of_this_project_fails_the_run(contender, failure, fails):
    assert is_fault(Measurement("soft_dtw", 1, contender, failure)) is fails


@pytest.mark.parametrize(
    "gradient",
    [np.array([1, 1.001]), np.array([1, math.nan]), np.ones((1, 2)), np.ones(2, np.float32)],
    ids=["value", "nan", "shape", "dtype"],
)
def test_a_wrong_gradient_exceeds_the_tolerance(gradient):
    output = np.zeros(3)
    assert relative_error(Step(0, [output, gradient]), Step(0, [output, np.ones(2)])) > TOLERANCE
