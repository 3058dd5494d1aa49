"""State that a body reads through classes, instances and computed names."""

import dataclasses
import enum
import functools
import operator
import types

import torch
from accounts import replays
from changes import setter, through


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
