"""Every benchmark program that replays can be exported."""

import pytest

import finegrad
from benchmarks.step import TOLERANCE, relative_error, run_step
from benchmarks.workloads import load

from .test_workloads import REPEAT_THEIR_TRACE

IRREGULAR = {"arm_kinematics", "neuron_dag", "soft_dtw"}


@pytest.mark.parametrize("name", sorted({*REPEAT_THEIR_TRACE, "crf_tagger"}))
def test_an_exported_workload_agrees_on_new_values_and_indices(name):
    workload = load(name)
    module = finegrad.export(workload.loops, *workload.inputs(0))
    expected = run_step(finegrad.jit(workload.loops, replay=False), workload, 1)
    assert relative_error(run_step(module, workload, 1), expected) <= TOLERANCE
    assert name in IRREGULAR or not hasattr(module, "table")


@pytest.mark.parametrize("name", ["kalman_gaps", "lateral_cells"])
def test_an_exported_workload_that_branches_raises_where_it_would_go_another_way(name):
    workload = load(name)
    module = finegrad.export(workload.loops, *workload.inputs(0))
    expected = run_step(finegrad.jit(workload.loops, replay=False), workload, 0)
    assert relative_error(run_step(module, workload, 0), expected) <= TOLERANCE
    with pytest.raises(RuntimeError, match=rf"differs from the one exported with at {name}\.py"):
        module(*workload.inputs(1))
