"""State that a body reads, by each route that Python has. A change to it must be noticed."""

import collections
import dataclasses
import enum
import functools
import math
import operator
import os
import sys
import time
import types
import typing
import weakref
from fractions import Fraction
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from accounts import replays, stays_eager
from test_traps import CALLS, call, leaf, outcome, wave
from torch import nn

GAIN = 2.0


def through(changes, f, see, shape=(4,)):
    """Call `f` until it replays, and again after each change."""
    for change in [lambda: None, *changes]:
        change()
        for _ in range(CALLS):
            see(call(f, leaf(*shape)))


def setter(target, name, value):
    return lambda: setattr(target, name, value)


# Classes


@replays
def test_class_attributes(jit, see):
    class Base:
        gain = 1.0

    class Child(Base):
        pass

    child = Child()
    changes = [setter(Base, "gain", 2.0), setter(Child, "gain", 3.0), setter(child, "gain", 4.0)]
    changes += [setter(Base, "gain", property(lambda self: 5.0)), lambda: delattr(Child, "gain")]
    through(changes, jit(lambda x: x * child.gain), see)


@replays
def test_replaced_methods(jit, see):
    class Base:
        def step(self, x):
            return x.sin()

    class Child(Base):
        def step(self, x):
            return super().step(x) * 2

        def __mul__(self, x):
            return x * 3

    child = Child()
    changes = [setter(Base, "step", lambda self, x: x.cos())]
    changes += [setter(Child, "__mul__", lambda self, x: x * 5), setter(child, "step", torch.tanh)]
    through(changes, jit(lambda x: child * child.step(x)), see)


@replays
def test_changed_class_of_instance(jit, see):
    class One:
        gain = 1.0

    class Two:
        gain = 2.0

    box = One()
    through([setter(box, "__class__", Two)], jit(lambda x: x * box.gain), see)


@replays
def test_new_special_method(jit, see):
    class Switch:
        pass

    switch = Switch()
    f = jit(lambda x: x.sin() if switch else x.cos())
    through([setter(Switch, "__bool__", lambda self: False)], f, see)


@replays
def test_renamed_class_and_function(jit, see):
    box, step = types.new_class("Box")(), lambda: None
    changes = [setter(type(box), "__name__", "Carton"), setter(step, "__name__", "f")]
    through(changes, jit(lambda x: x * len(type(box).__name__ + step.__name__)), see)


@replays
def test_slots(jit, see):
    class Base:
        __slots__ = ("gain",)

    class Child(Base):
        __slots__ = ("shift",)

    box = Child()
    box.gain, box.shift = 1.0, [0.0]
    changes = [setter(box, "gain", 2.0), lambda: box.shift.append(1.0)]
    through(changes, jit(lambda x: x * box.gain + sum(box.shift)), see)


@replays
def test_descriptors_and_metaclasses(jit, see):
    class Knob:
        value = 1.0

        def __get__(self, instance, owner):
            return self.value

    class Meta(type):
        shift = 0.0

    knob = Knob()

    class Box(metaclass=Meta):
        gain = knob

        @classmethod
        def apply_to(cls, x):
            return x * cls.gain + cls.shift

    through([setter(knob, "value", 2.0), setter(Meta, "shift", 1.0)], jit(Box.apply_to), see)


@replays
def test_cached_property(jit, see):
    class Box:
        base = 1.0

        @functools.cached_property
        def gain(self):
            return self.base * 2

    box = Box()
    changes = [setter(box, "base", 2.0), lambda: delattr(box, "gain")]
    through(changes, jit(lambda x: x * box.gain), see)


@replays
def test_enums_and_dataclasses(jit, see):
    class Mode(enum.Enum):
        SUM = 1
        MEAN = 2

    @dataclasses.dataclass
    class Config:
        mode: Mode
        gain: float

    config, usual = Config(Mode.SUM, 1.0), Config(Mode.SUM, 1.0)

    @jit
    def f(x):
        total = x.sum() if config.mode is Mode.SUM else x.mean()
        return total * config.mode.value + (config == usual)

    through([setter(config, "gain", 2.0), setter(config, "mode", Mode.MEAN)], f, see)


# Names that are computed


@replays
def test_computed_names(jit, see):
    box = types.new_class("Box")()
    vars(box).update(a=1.0, b=1.0, c=1.0, d=1.0, e=1.0)
    read = getattr
    functions = [
        jit(lambda x: x * read(box, chr(97))),
        jit(lambda x: x * vars(box)["b"]),
        jit(lambda x: x * box.__dict__["c"]),
        jit(lambda x: x * float("{.d}".format(box))),
        jit(lambda x: x * operator.attrgetter(chr(101))(box)),
    ]
    for f, name in zip(functions, "abcde"):
        through([setter(box, name, 2.0)], f, see)


@replays
def test_hasattr(jit, see):
    box = types.new_class("Box")()
    f = jit(lambda x: x * 2 if hasattr(box, "on") else x * 3)
    through([setter(box, "on", None), lambda: delattr(box, "on")], f, see)


@replays
def test_class_pattern(jit, see):
    @dataclasses.dataclass
    class Scale:
        by: float

    step = Scale(1.0)

    @jit
    def f(x):
        match step:
            case Scale(factor):
                return x * factor

    through([setter(step, "by", 2.0)], f, see)


@replays
def test_activation_chosen_by_name(jit, see):
    box = types.SimpleNamespace(name="tanh")
    through([setter(box, "name", "sin")], jit(lambda x: getattr(torch, box.name)(x)), see)


# Functions and modules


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


# Containers


@replays
def test_each_kind_of_container(jit, see):
    ordered, queue = collections.OrderedDict(a=1.0, b=2.0), collections.deque([1.0, 2.0])
    members, raw = {1, 2}, bytearray(b"\x01")
    pair = collections.namedtuple("Pair", "left right")([1.0], 2.0)

    @jit
    def f(x):
        return x * next(iter(ordered.values())) + queue[0] * len(members) + raw[0] * pair.left[0]

    changes = [lambda: ordered.move_to_end("a"), queue.rotate, lambda: members.add(3)]
    changes += [lambda: raw.insert(0, 4), lambda: pair.left.insert(0, 5.0)]
    for change in changes:
        through([change], f, see)


@replays
def test_values_that_compare_equal(jit, see):
    box = [0.0]
    f = jit(lambda n: 1 / (n * box[0][0] if isinstance(box[0], tuple) else n * box[0]))
    for box[0] in [0.0] * CALLS + [-0.0, 0, False] + [(0.0,)] * 2 * CALLS + [(-0.0,)]:
        see(f(torch.arange(1, 4)))


@replays
def test_identity_of_containers(jit, see):
    f = jit(lambda x, a, b: x * 2 if a is b else x * 3)
    for same in [False] * CALLS + [True] * CALLS + [False]:
        a = [1]
        see(call(f, leaf(), a, a if same else [1]))


@replays
def test_argument_that_is_a_captured_tensor(jit, see):
    w = leaf()
    f = jit(lambda x: x.sin() * w)
    for same in [False] * CALLS + [True] * CALLS + [False]:
        see(call(f, w if same else leaf(), wrt=[w]))


@replays
def test_weak_reference(jit, see):
    class Box:
        gain = 2.0

    boxes = [Box()]
    reference = weakref.ref(boxes[0])
    f = jit(lambda x: x * reference().gain if reference() else x * 5)
    through([lambda: setattr(boxes[0], "gain", 3.0), boxes.clear], f, see)


@replays
def test_numpy_array_and_scalar(jit, see):
    table, box = np.ones((2, 4), dtype=np.float32)[:, ::2], [np.float32(1)]
    f = jit(lambda x: x * float(np.sum(table)) * float(box[0]) + torch.tensor(table.copy())[0, 1])
    through([lambda: table.fill(2), lambda: box.insert(0, box.pop() * 3)], f, see)


@replays
def test_tensors_in_fresh_containers(jit, see):
    @dataclasses.dataclass
    class Batch:
        rows: list
        extra: dict

    f = jit(lambda batch: sum(wave(row) for row in batch.rows) * batch.extra["gain"])
    for count in [2] * CALLS + [3]:
        batch = Batch([leaf() for _ in range(count)], {"gain": leaf()})
        see(call(f, batch, wrt=[*batch.rows, batch.extra["gain"]]))


# What a body can see of a tensor


@replays
def test_tensor_attributes_and_kind(jit, see):
    f = jit(lambda x: x * x.gain + x.is_leaf + isinstance(x, nn.Parameter))
    makers = [leaf, lambda: leaf() * 1, lambda: nn.Parameter(torch.randn(4))]
    for make, gain in [(leaf, 1.0)] * CALLS + [(leaf, 2.0)] + [(m, 1.0) for m in makers]:
        x = make()
        x.gain = gain
        see(call(f, x))


@stays_eager(".grad")
def test_gradient_of_a_captured_tensor(jit, see):
    w = leaf()
    f = jit(lambda x: x * 2 if w.grad is None else x * w.grad)
    changes = [lambda: w.sin().sum().backward(), lambda: w.cos().sum().backward()]
    through([*changes, setter(w, "grad", None)], f, see)


@stays_eager("test_state_reads.py:")
def test_what_lies_behind_a_tensor(jit, see):
    base = torch.zeros(16)
    facts = [lambda w: w._version, lambda w: w.storage_offset(), lambda w: w._base is None]
    facts += [lambda w: w.data_ptr() - base.data_ptr() == 0, lambda w: w.is_inference()]
    with torch.inference_mode():
        other = torch.zeros(4)
    for fact in facts:
        f = jit(lambda x, w: x * fact(w))
        for w in [base[:4]] * CALLS + [base[4:8], torch.zeros(4).add_(1)]:
            see(call(f, leaf(), w))
        see(outcome(call, f, leaf(), other))


@replays
def test_hook_that_a_gradient_inside_would_run(jit, see):
    w, grad = leaf(), torch.autograd.grad
    f = jit(lambda x: grad((w * x).sin().sum(), w, create_graph=True)[0])
    through([lambda: w.register_hook(lambda g: g * 2)], f, see)


# Modules


@replays
def test_changed_structure_of_a_network(jit, see):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    changes = [lambda: net.append(nn.Sigmoid()), lambda: net.__setitem__(1, nn.Softplus())]
    changes += [setter(net[0], "bias", None), lambda: net[0].requires_grad_(False)]
    through(changes, jit(lambda x: net(x)), see)


@replays
def test_running_statistics(jit, see):
    norm = nn.BatchNorm1d(4).eval()
    changes = [lambda: norm.running_mean.add_(1), norm.train, norm.eval]
    through(changes, jit(lambda x: norm(x)), see, shape=(6, 4))


@replays
def test_parameter_lists(jit, see):
    gains = nn.ParameterList([torch.randn(4), 2.0])
    changes = [lambda: gains.__setitem__(1, 3.0), lambda: gains.append(torch.randn(4))]
    through(changes, jit(lambda x: sum(x * gain for gain in gains)), see)


@replays
def test_hooks_of_all_modules(jit, see):
    net = nn.Linear(4, 4)
    f = jit(lambda x: net(x))
    through([], f, see)
    box = [2.0]
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * box[0]):
        through([lambda: box.insert(0, 3.0)], f, see)
    see(call(f, leaf()))


@replays
def test_parametrised_weight(jit, see):
    class Scaled(nn.Module):
        gain = 2.0

        def forward(self, weight):
            return weight * self.gain

    net = nn.Linear(4, 4)
    changes = [lambda: nn.utils.parametrize.register_parametrization(net, "weight", Scaled())]
    through([*changes, setter(Scaled, "gain", 3.0)], jit(lambda x: net(x)), see)


@replays
def test_decorated_helpers(jit, see):
    box = [1.0]

    @torch.no_grad()
    def frozen(x):
        return x * box[0]

    through([lambda: box.insert(0, 2.0)], jit(lambda x: x * frozen(x)), see)


@replays
def test_captured_distribution(jit, see):
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
    changes = [lambda: prior.scale.mul_(2), setter(prior, "loc", torch.ones(4))]
    through(changes, jit(lambda x: prior.log_prob(x)), see)


# Custom backward passes


@replays
def test_backward_reads_a_container(jit, see):
    strengths = [1.0]

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -strengths[0] * grad

    f = jit(lambda x: Reverse.apply(x * x))
    for strength in [1.0] * 2 * CALLS + [0.5, 0.25]:
        x = leaf()
        out = f(x).sum()
        strengths[0] = strength
        see(torch.autograd.grad(out, x))


@replays
def test_backward_reads_more_of_a_constant_than_forward(jit, see):
    class Gain(enum.Enum):
        LOW = 1.0
        HIGH = 2.0

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.gain = gain
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            gain = ctx.gain
            return grad * float(gain.value if isinstance(gain, Gain) else gain), None

    f = jit(lambda x, gain: Scale.apply(x * x, gain))
    for gain in [Gain.LOW] * CALLS + [Gain.HIGH] + [Fraction(1, 2)] * CALLS + [Fraction(1, 3)]:
        see(call(f, leaf(), gain))


@replays
def test_backward_reads_a_tensor(jit, see):
    box = [torch.ones(4)]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * box[0]

    f = jit(lambda x: Scale.apply(x * x))
    through([lambda: None, lambda: box[0].add_(1), lambda: box.insert(0, torch.zeros(4))], f, see)
