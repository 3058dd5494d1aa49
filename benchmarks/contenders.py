"""The ways of running a workload that the benchmark compares."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch

import finegrad

from .results import COMPILE, CPP, EAGER, JAX, JIT, PYTORCH, VECTORISED
from .step import Stepper, run_step
from .workloads import load


@dataclass(frozen=True)
class Prepared:
    step: Stepper
    mode: Callable[[], str | None] = lambda: None


@dataclass(frozen=True)
class Contender:
    prepare: Callable[[str, int], Prepared]
    """Takes a workload's name and a scale."""
    warm_up_steps: int
    has: Callable[[str], bool] = lambda _name: True
    """Whether the workload exists in this form."""


def loops(name: str, scale: int) -> Prepared:
    workload = load(name, scale)
    return Prepared(partial(run_step, workload.loops, workload))


def vectorised(name: str, scale: int) -> Prepared:
    workload = load(name, scale)
    return Prepared(partial(run_step, workload.vectorised, workload))


def decorated(name: str, scale: int, replay: bool | None = None) -> Prepared:
    workload = load(name, scale)
    function = finegrad.jit(workload.loops, replay=replay)
    return Prepared(partial(run_step, function, workload), lambda: finegrad.explain(function).mode)


def compiled(name: str, scale: int) -> Prepared:
    def graphs() -> str:
        """With none, torch.compile has given up and runs the plain function."""
        count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return f"{count or 'no'} graph{'' if count == 1 else 's'}"

    workload = load(name, scale)
    return Prepared(partial(run_step, torch.compile(workload.loops), workload), graphs)


def rewritten(module_name: str) -> Contender:
    """From a module with `PROGRAMS` and `stepper`, which is imported only if it is used."""

    def module() -> ModuleType:
        return importlib.import_module(module_name, __package__)

    return Contender(
        lambda name, scale: Prepared(module().stepper(name, load(name, scale), scale)),
        warm_up_steps=3,
        has=lambda name: name in module().PROGRAMS,
    )


# The first that finishes gives the expected results.
CONTENDERS = {
    PYTORCH: Contender(loops, warm_up_steps=1),
    VECTORISED: Contender(vectorised, 3, has=lambda name: load(name).vectorised is not None),
    EAGER: Contender(partial(decorated, replay=False), warm_up_steps=2),
    JIT: Contender(decorated, warm_up_steps=8),
    JAX: rewritten(".jax_loops"),
    CPP: rewritten(".handwritten"),
    COMPILE: Contender(compiled, warm_up_steps=3),
}
