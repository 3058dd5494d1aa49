"""State that a body reads through functions, modules and the environment."""

import functools
import math
import os
import sys
import time
import types
import typing
from unittest import mock

import torch
import torch.nn.functional as F
from accounts import replays, stays_eager
from changes import setter, through
from test_traps import CALLS, call, leaf
from torch import nn

GAIN = 2.0


@replays
def test_parts_of_a_function(jit, see):
    def helper(x, gain=1.0, *, shift=0.0):
        return x * gain + shift + helper.bias

    def other(x, gain=1.0, *, shift=0.0):
        return x.sin() + helper.bias

    helper.bias = 0.0
    changes = [setter(helper, "__defaults__", (2.0,)), setter(helper, "bias", 1.0)]
    changes += [lambda: helper.__kwdefaults__.update(shift=3.0)]
    through([*changes, setter(helper, "__code__", other.__code__)], jit(lambda x: helper(x)), see)


@replays
def test_partial_and_bound_builtin(jit, see):
    table = {"gain": 1.0}
    scale, lookup = functools.partial(torch.mul, other=2.0), table.get
    changes = [lambda: scale.keywords.update(other=3.0), lambda: table.update(gain=5.0)]
    through(changes, jit(lambda x: scale(x) * lookup("gain")), see)


@replays
def test_fresh_function_arguments(jit, see):
    f = jit(lambda x, step: step(x))
    for gain in [1.0] * CALLS + [2.0]:
        see(call(f, leaf(), (lambda g: lambda v: v * g)(gain)))


@replays
def test_builtin_shadowed_later(jit, see):
    f = jit(lambda x: x * abs(-2.0))
    with mock.patch.dict(globals()):
        through([lambda: globals().update(abs=lambda v: v)], f, see)


@replays
def test_module_attributes_and_imports(jit, see):
    settings = types.ModuleType("replay_settings")
    settings.gain, settings.shift = 1.0, 0.0

    @jit
    def f(x):
        import replay_settings
        from replay_settings import shift

        return x * replay_settings.gain + shift

    other = types.ModuleType("replay_settings")
    other.gain, other.shift = 7.0, 8.0
    changes = [setter(settings, "gain", 2.0), setter(settings, "shift", 1.0)]
    with mock.patch.dict(sys.modules, replay_settings=settings):
        through([*changes, lambda: sys.modules.update(replay_settings=other)], f, see)


@replays
def test_patched_libraries(jit, see):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    f = jit(lambda x: net(x) * math.sqrt(4.0))
    patches = [mock.patch.object(F, "relu", lambda x, inplace: x.sin())]
    patches += [mock.patch.object(nn.Linear, "forward", lambda self, x: x * 2)]
    patches += [mock.patch.object(math, "sqrt", abs)]
    through([], f, see)
    for patch in patches:
        with patch:
            see(call(f, leaf()))


@replays
def test_attribute_added_to_a_library(jit, see):
    with mock.patch.dict(vars(math)):
        through([setter(math, "gain", 3.0)], jit(lambda x: x * getattr(math, "gain", 2.0)), see)


@replays
def test_annotated_inner_function(jit, see):
    @jit
    def f(x):
        def scale(v: torch.Tensor, by: typing.Literal[2] = 2) -> typing.Annotated[torch.Tensor, 1]:
            return typing.cast(torch.Tensor, v) * by

        return scale(x)

    through([], f, see)


@replays
def test_environment(jit, see):
    f = jit(lambda x: x * float(os.environ.get("REPLAY_GAIN", "1")))
    with mock.patch.dict(os.environ):
        through([lambda: os.environ.update(REPLAY_GAIN="2")], f, see)


@replays
def test_function_without_source(jit, see):
    namespace = {"gain": 1.0}
    exec("def f(x):\n    return x * gain", namespace)
    through([lambda: namespace.update(gain=2.0)], jit(namespace["f"]), see)


@replays
def test_line_that_runs_only_later(jit, see):
    box = types.new_class("Box")()
    box.late, box.gain = False, 1.0

    @jit
    def f(x):
        if box.late:
            return x * box.gain
        return x.sin()

    through([setter(box, "late", True), setter(box, "gain", 2.0)], f, see)


@stays_eager("eval")
def test_eval(jit, see):
    f = jit(lambda x: x * eval("GAIN"))
    with mock.patch.dict(globals()):
        through([lambda: globals().update(GAIN=3.0)], f, see)


@stays_eager("`globals`")
def test_globals_builtin(jit, see):
    f = jit(lambda x: x * globals()["GAIN"])
    with mock.patch.dict(globals()):
        through([lambda: globals().update(GAIN=3.0)], f, see)


@stays_eager("lru_cache")
def test_lru_cache(jit, see):
    gains = [1.0]
    cached = functools.lru_cache(lambda: gains[-1])
    through([lambda: gains.append(2.0), cached.cache_clear], jit(lambda x: x * cached()), see)


@stays_eager("`time.time`")
def test_clock(jit, see):
    through([], jit(lambda x: x * (time.time() > 0)), see)
