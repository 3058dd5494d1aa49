"""Contenders are checked before they are timed, take turns, and are dropped with a reason."""

import contextlib
import multiprocessing
from dataclasses import dataclass

import numpy as np
import pytest

from benchmarks import measure
from benchmarks.results import CPP, OVER_THE_LIMIT, PYTORCH, VECTORISED, WRONG
from benchmarks.step import Step
from benchmarks.worker import Failure, Trial


@dataclass
class Script:
    """What a pretended contender answers."""

    seconds: float = 0.001
    first_result: float = 1
    last_result: float = 1
    failure: str | None = None


@pytest.fixture
def run(monkeypatch):
    """Measures scripts in place of processes. Returns the measurements and the order of turns."""

    def run(**scripts):
        turns = []

        class Worker(contextlib.nullcontext):
            def __init__(self, name, scale, contender):
                super().__init__(self)
                self.contender, self.script = contender, scripts[contender]
                self.wait_until_ready = self.stop = lambda: None

            def ask(self, method, limit):
                script = self.script
                if script.failure:
                    raise Failure(script.failure)
                if method is Trial.turn:
                    turns.append(self.contender)
                return {
                    Trial.warm_up: (
                        [script.seconds],
                        0,
                        Step(0, [np.full(2, script.first_result)]),
                    ),
                    Trial.turn: [script.seconds],
                    Trial.checked_step: Step(0, [np.full(2, script.last_result)]),
                    Trial.mode: None,
                }[method]

        monkeypatch.setattr(measure, "Worker", Worker)
        monkeypatch.setattr(measure, "SETTLE_SECONDS", 0)
        return measure.measure("soft_dtw", 1, list(scripts), limit=60), "".join(turns)

    return run


def test_contenders_take_turns_in_alternating_order(run):
    (a, b), turns = run(a=Script(0.002), b=Script(0.001))
    assert turns == "abba" * (measure.ROUNDS // 2)
    assert (a.seconds, b.seconds, b.steps) == (0.002, 0.001, measure.ROUNDS)


def test_the_few_turns_of_a_slow_contender_are_spread_over_the_rounds(run):
    _, turns = run(a=Script(measure.SECONDS_EACH / 2), b=Script())
    assert turns == ("a" + "b" * (measure.ROUNDS // 2)) * 2


def test_a_very_slow_reference_is_timed_by_its_one_step(run):
    (a, _), turns = run(a=Script(30), b=Script())
    assert "a" not in turns
    assert (a.seconds, a.spread) == (30, None)


def test_a_wrong_contender_is_never_timed(run):
    (_, b), turns = run(a=Script(), b=Script(first_result=2))
    assert b.failure == WRONG
    assert "b" not in turns


def test_a_contender_that_goes_wrong_while_it_is_timed_is_wrong(run):
    (_, b), _ = run(a=Script(), b=Script(last_result=2))
    assert b.failure == WRONG


def test_the_next_contender_gives_the_expected_results_if_the_first_is_stopped(run):
    (a, b, c), _ = run(a=Script(failure=OVER_THE_LIMIT), b=Script(), c=Script(first_result=2))
    assert (a.failure, b.failure, c.failure) == (OVER_THE_LIMIT, None, WRONG)
    assert c.checked_against == "b"


def test_a_process_over_the_limit_is_ended():
    (loops,) = measure.measure("lateral_cells", 1, [PYTORCH], limit=0)
    assert loops.failure == OVER_THE_LIMIT
    assert multiprocessing.active_children() == []


def test_an_exception_is_reported_and_the_others_go_on():
    missing, other = measure.measure("garch_likelihood", 1, [VECTORISED, CPP], limit=60)
    assert missing.failure == "failed: TypeError: 'NoneType' object is not callable"
    assert other.steps >= measure.ROUNDS
