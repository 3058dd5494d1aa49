"""Every benchmark program gives PyTorch's values and gradients, natively, and replays if it can."""

import pytest

import finegrad
from benchmarks.step import TOLERANCE, relative_error, run_step
from benchmarks.workloads import NAMES, load

REPEAT_THEIR_TRACE = {
    "arm_kinematics",
    "column_layers",
    "column_split",
    "copy_attention",
    "garch_likelihood",
    "large_mlp",
    "lateral_planes",
    "neuron_dag",
    "normed_gru",
    "poisson_residual",
    "soft_dtw",
    "spiking_layers",
}
# The last seed is new to any plan, so one that froze a value or an index fails.
SEEDS = (0, 0, 0, 0, 0, 0, 1)


@pytest.fixture(scope="module", params=NAMES)
def case(request):
    workload = load(request.param)
    expected = {seed: run_step(workload.loops, workload, seed) for seed in set(SEEDS)}
    return request.param, workload, expected


def check_steps(function, workload, expected, seeds):
    for seed in seeds:
        assert relative_error(run_step(function, workload, seed), expected[seed]) <= TOLERANCE
        assert finegrad.explain(function).fallbacks == {}


def test_eager_calls_match_pytorch(case):
    _, workload, expected = case
    function = finegrad.jit(workload.loops, replay=False)
    check_steps(function, workload, expected, seeds=expected)
    assert finegrad.explain(function).mode == "eager"


def test_jit_matches_pytorch_and_replays_a_repeated_trace(case):
    name, workload, expected = case
    function = finegrad.jit(workload.loops)
    check_steps(function, workload, expected, SEEDS)
    if name in REPEAT_THEIR_TRACE:
        explanation = finegrad.explain(function)
        assert explanation.mode == "replay", explanation.reason


@pytest.mark.parametrize("name", ["crf_tagger", "lateral_cells"])
def test_a_workload_that_reads_its_values_replays_on_fresh_ones(name):
    workload = load(name)
    function = finegrad.jit(workload.loops)
    for seed in range(12):
        got = run_step(function, workload, seed)
        assert relative_error(got, run_step(workload.vectorised, workload, seed)) <= TOLERANCE
    assert finegrad.explain(function).replays >= 6
