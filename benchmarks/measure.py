"""Checks the contenders on one workload, and then times them in turns.

Taking turns spreads each contender's steps over the same seconds, so that a change in the machine's
speed reaches them all alike.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .results import LARGE_OPS, WRONG, Measurement
from .step import TOLERANCE, Step, relative_error
from .worker import Failure, Trial, Worker

ROUNDS, SECONDS_EACH = 12, 3.0
# A difference of a few per cent shows only in many pairs of neighbouring steps.
LARGE_OPS_ROUNDS = 60
# OpenMP's threads spin for some milliseconds after their last work.
SETTLE_SECONDS = 0.01


@dataclass
class Entrant:
    measurement: Measurement
    worker: Worker
    limit: float
    times: list[float] = field(default_factory=list)

    @contextlib.contextmanager
    def dropped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.measurement.failure = str(failure)
            self.worker.stop()

    def warm_up(self) -> Step:
        self.worker.wait_until_ready()
        times, self.measurement.peak_bytes, checked = self.worker.ask(Trial.warm_up, self.limit)
        self.measurement.warm_up = list(map(rounded, times))
        return checked

    def check(self, step: Step, expected: Step) -> None:
        error = relative_error(step, expected)
        if not error <= TOLERANCE:
            raise Failure(WRONG)
        self.measurement.error = max(self.measurement.error, rounded(error))

    def is_due(self, seconds: float, share: float) -> bool:
        """Whether it has used at most `share` of its `seconds`."""
        if self.measurement.failure:
            return False
        # Where the step that gave the expected results took longer, it stands as the only timing.
        is_reference = self.measurement.checked_against is None
        if is_reference and self.measurement.warm_up[-1] > seconds:
            return False
        return not self.times or sum(self.times) <= seconds * share

    def take_turn(self) -> None:
        time.sleep(SETTLE_SECONDS)
        times = self.worker.ask(Trial.turn, self.limit)
        self.times += times
        self.measurement.turns.append(rounded(statistics.median(times)))

    def finish(self, expected: Step) -> None:
        if self.measurement.checked_against:
            self.check(self.worker.ask(Trial.checked_step, self.limit), expected)
        times = self.times or self.measurement.warm_up[-1:]
        self.measurement.steps = len(times)
        self.measurement.quartiles = list(map(rounded, np.percentile(times, [25, 50, 75])))
        self.measurement.mode = self.worker.ask(Trial.mode, self.limit)


def rounded(number: float) -> float:
    return float(f"{number:.4g}")


def take_turns(entrants: list[Entrant], rounds: int, seconds: float) -> None:
    """A slow entrant sits out enough rounds to keep within `seconds`."""
    for done in range(rounds):
        for entrant in entrants[:: -1 if done % 2 else 1]:
            if entrant.is_due(seconds, done / rounds):
                with entrant.dropped_on_failure():
                    entrant.take_turn()


def measure(name: str, scale: int, contenders: list[str], limit: float) -> list[Measurement]:
    """The first contender that finishes its warm-up gives the results that the rest must match."""
    entrants: list[Entrant] = []
    reference, expected = None, None
    with contextlib.ExitStack() as workers:
        for contender in contenders:
            worker = workers.enter_context(Worker(name, scale, contender))
            measurement = Measurement(name, scale, contender, checked_against=reference)
            entrants.append(entrant := Entrant(measurement, worker, limit))
            with entrant.dropped_on_failure():
                if expected is None:
                    reference, expected = contender, entrant.warm_up()
                else:
                    entrant.check(entrant.warm_up(), expected)

        pace = (LARGE_OPS_ROUNDS, math.inf) if name == LARGE_OPS else (ROUNDS, SECONDS_EACH)
        take_turns(entrants, *pace)
        for entrant in entrants:
            if not entrant.measurement.failure:
                with entrant.dropped_on_failure():
                    entrant.finish(expected)
    return [entrant.measurement for entrant in entrants]
