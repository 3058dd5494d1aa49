"""Each workload gives on the device what it does on the CPU, and its kernels compile for sm_90."""

import re

import pytest

import finegrad
from benchmarks.cuda import OnDevice, report
from benchmarks.step import TOLERANCE, relative_error, run_step
from benchmarks.workloads import NAMES

from ..stand_in import optimised
from .helpers import assert_nvrtc_compiles, use

# Their regions branch, which only the host can follow.
STAY_ON_THE_HOST = {"lateral_cells"}
# A module of thousands of steps is slow to make, and the estimate would choose the host.
LONG_RECURRENCES = {"kalman_gaps", "leaf_cohorts", "normed_gru", "spiking_layers"}
# The last seed is new to any plan.
SEEDS = (0, 0, 0, 0, 0, 0, 0, 1)


@pytest.mark.parametrize("name", NAMES)
def test_a_workload(device, device_executor, compiled, monkeypatch, name):
    workload = OnDevice(name, device)
    if device_executor == "module" and name in LONG_RECURRENCES:
        device_executor = use("host", monkeypatch)
    on_cpu = finegrad.jit(workload.on_cpu.loops)
    expected = {seed: run_step(on_cpu, workload.on_cpu, seed) for seed in set(SEEDS)}
    function = finegrad.jit(workload.loops)
    executors = set()
    with optimised():
        for seed in SEEDS:
            if seed == 0 and (device_executor, device_executor) in executors:
                continue
            assert relative_error(workload.step(function, seed), expected[seed]) <= TOLERANCE
            account = finegrad.explain(function)
            if account.mode == "replay":
                executors.add((account.executor, account.backward_executor or "host"))
    assert name in STAY_ON_THE_HOST or (device_executor, device_executor) in executors, account
    assert_nvrtc_compiles(compiled)


def test_the_benchmark_compares_each_way_with_the_target(device, monkeypatch, capsys):
    monkeypatch.setenv("FINEGRAD_KERNELS", "0")  # which it changes
    assert report(device, ["arm_kinematics", "normed_gru"], scale=1, repeats=1)
    _, row = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"arm_kinematics +[\d.]+ ms( +[\d.]+x \w+){2}  1x (met|MISSED)", row)
