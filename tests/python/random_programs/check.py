"""Decides whether finegrad agrees with PyTorch on one program."""

import functools
import traceback
from dataclasses import dataclass
from unittest import mock

import numpy as np

import finegrad
from finegrad._jit.decorator import runner_of

from .rounding import OtherRoundings
from .run import CALL_GROUPS, load, run, with_saved_copies

PASSES = ["regroup", "rename", "fuse", "batch", "lay_out"]
EAGER, REPLAY = "eager", "replay"
# The passes that each way of replaying turns off.
PASSES_OFF = {"no_passes": PASSES, **{f"no_{name}": [name] for name in PASSES}, REPLAY: []}
WAYS = [EAGER, *PASSES_OFF]

# An error may be this many roundings, relative to the largest element of its tensor or to 1.
ROUNDINGS = {np.float32: 100, np.float64: 1000}
LARGEST_VALUE = 1e8


@dataclass(frozen=True)
class Failure:
    way: str
    kind: str
    """What stays the same while a program is shrunk."""
    detail: str = ""
    is_rounding: bool = False
    """Whether PyTorch's own result moves as far if its ops round otherwise."""

    def __str__(self):
        return f"{self.way}: {self.kind}\n{self.detail}"


@dataclass(frozen=True)
class Verdict:
    rejection: str = ""
    """Why the program is no test: PyTorch raises, or its values blow up."""
    failure: Failure | None = None
    replayed: bool = False
    reason: str | None = None
    """Why it never replayed; or, if it did, why its backward pass had no plan."""
    paths: int = 0
    """How many its regions have."""


def largest(array):
    return float(np.abs(array).max(initial=0))


class Reference:
    """PyTorch's results, and how far from them rounding can move those of another engine."""

    def __init__(self, source, groups=CALL_GROUPS):
        """`groups` are the calls that are compared."""
        self.source = source
        self.groups = groups
        self.module = load(source)
        self.function = with_saved_copies(self.module.program)
        self.results = run(self.module, self.function, groups=groups)
        precision = np.float32 if "float32" in source else np.float64
        self.rounding = float(np.finfo(precision).eps)
        self.tolerance = ROUNDINGS[precision] * self.rounding
        self.sizes = {key: largest(x) for key, x in self.results.items() if x is not None}
        if not all(size < LARGEST_VALUE for size in self.sizes.values()):
            raise OverflowError("the values blow up")

    @functools.cached_property
    def disturbed(self):
        """The results for inputs that are off by a few roundings, and those in float64."""
        noise = 4 * self.rounding
        again = functools.partial(run, groups=self.groups)
        runs = [again(self.module, self.function, noise=noise, noise_seed=i) for i in range(6)]
        wide = load(self.source.replace("float32", "float64"))
        return [*runs, again(wide, with_saved_copies(wide.program))]

    def sensitivity(self, key):
        moved = [results[key] for results in self.disturbed if results[key] is not None]
        return max((largest(x - self.results[key]) for x in moved), default=0)

    def difference(self, key, got):
        """What is wrong with `got`, or None."""
        expected = self.results[key]
        if got is None or expected is None:
            return None if got is expected else "None-ness"
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return "shape or dtype"
        if expected.dtype.kind != "f":
            return None if np.array_equal(got, expected) else "values"
        excess = largest(got - expected) - self.tolerance * max(1, self.sizes[key])
        return None if excess <= 0 or excess <= 4 * self.sensitivity(key) else "values"

    @functools.cached_property
    def rounded_otherwise(self):
        runs = []
        for seed in range(6):
            with OtherRoundings(seed):
                runs.append(run(self.module, self.function, groups=self.groups))
        return runs

    def is_rounding(self, key, got):
        if self.difference(key, got) != "values" or got.dtype.kind != "f":
            return False
        expected = self.results[key]
        moved = max(largest(results[key] - expected) for results in self.rounded_otherwise)
        half_the_digits = self.rounding**0.5 * max(1, self.sizes[key])
        return largest(got - expected) <= min(4 * moved, half_the_digits)

    def compare(self, way, results):
        for key, expected in self.results.items():
            if difference := self.difference(key, results[key]):
                call, kind, position = key
                with np.printoptions(threshold=40, linewidth=100):
                    detail = f"expected {expected!r}\ngot      {results[key]!r}"
                wrong = (key for key in self.results if self.difference(key, results[key]))
                is_rounding = all(self.is_rounding(key, results[key]) for key in wrong)
                detail = f"call {call}, #{position}\n{detail}"
                return Failure(way, f"{kind}: {difference}", detail, is_rounding)
        return None


def nested_call_decorated(module):
    names = {"nested": finegrad.jit(module.nested)} if hasattr(module, "nested") else {}
    return mock.patch.dict(vars(module), names)


def check_way(reference, way):
    function = finegrad.jit(reference.module.program, replay=False if way == EAGER else None)
    if way != EAGER:
        runner_of(function).set_passes(**dict.fromkeys(PASSES_OFF[way], False))
    calls = []
    try:
        with nested_call_decorated(reference.module):
            results = run(
                reference.module,
                function,
                lambda: calls.append(finegrad.explain(function)),
                groups=reference.groups if way == EAGER else CALL_GROUPS,
            )
    except Exception as error:
        return Verdict(failure=Failure(way, type(error).__name__, traceback.format_exc(limit=-2)))
    if plain := [call for call in calls if not call.native]:
        return Verdict(failure=Failure(way, "the plain function ran", str(plain[0])))
    replays = [call for call in calls if call.mode == "replay"]
    reason = replays[-1].backward_reason if replays else calls[-1].reason
    return Verdict(
        failure=reference.compare(way, results),
        replayed=bool(replays),
        reason=reason,
        paths=sum(region.paths for region in calls[-1].regions),
    )


def check(source, ways=WAYS, groups=CALL_GROUPS):
    """The verdict on the first way that fails, a fault before a rounding, or else on the last."""
    try:
        reference = Reference(source, groups)
    except Exception as error:
        return Verdict(rejection=f"{type(error).__name__}: {error}")
    rounded = None
    for way in ways:
        verdict = check_way(reference, way)
        if verdict.failure and not verdict.failure.is_rounding:
            return verdict
        rounded = rounded or (verdict if verdict.failure else None)
    return rounded or verdict
