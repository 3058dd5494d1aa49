"""Random programs give PyTorch's results on the device. FINEGRAD_SEEDS=first,last runs others."""

import os

from random_programs.check import Reference, nested_call_decorated
from random_programs.generate import generate
from random_programs.run import run

import finegrad

SEEDS = range(*map(int, os.environ.get("FINEGRAD_SEEDS", "0,34").split(",")))


def check(reference, device):
    """What is wrong, if anything, and the executors that ran."""
    function, executors = finegrad.jit(reference.module.program), set()

    def call(*arguments):
        with device:
            outputs = function(*arguments)
        executors.add(finegrad.explain(function).executor)
        return outputs

    with nested_call_decorated(reference.module):
        results = run(reference.module, call, device=device)
    return reference.compare("on the device", results), executors


def test_random_programs(device, executor):
    failures, ran = {}, []
    for seed in SEEDS:
        try:
            reference = Reference(generate(seed))
        except Exception:  # PyTorch raises, or the values blow up.
            continue
        try:
            failure, executors = check(reference, device)
        except Exception as error:
            failure, executors = repr(error), set()
        if failure:
            failures[seed] = str(failure)
        ran.append(executor in executors)
    assert failures == {}
    assert sum(ran) >= len(SEEDS) / 2
