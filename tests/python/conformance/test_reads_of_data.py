"""State that a body reads through containers, arrays and tensors."""

import collections
import copy
import dataclasses
import weakref

import numpy as np
import torch
from accounts import replays, stays_eager
from changes import setter, through
from test_traps import CALLS, call, leaf, outcome, wave
from torch import nn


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


@stays_eager("test_reads_of_data.py:")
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


@replays
def test_shallow_copies_and_replaced_fields(jit, see):
    @dataclasses.dataclass
    class Settings:
        gain: float = 2.0
        shift: float = 1.0

    settings, scales = Settings(), [1.0, 2.0]

    def copied(x):
        own = copy.copy(settings)
        own.shift = x * copy.copy(scales)[1]
        return wave(own.shift) * own.gain

    changes = [setter(settings, "gain", 3.0), scales.reverse]
    through(changes, jit(copied), see)
    replaced = jit(lambda x: (s := dataclasses.replace(settings, shift=x)).gain * wave(s.shift))
    through([setter(settings, "gain", 5.0)], replaced, see)


@stays_eager("random generator")
def test_copy_of_a_generator(jit, see):
    generator = torch.Generator().manual_seed(1)
    through([], jit(lambda x: wave(x) + torch.rand((), generator=copy.copy(generator))), see)


@replays
def test_array_with_gaps(jit, see):
    table = np.arange(8).reshape(4, 2) // 2
    column = table[:, 0]
    through([lambda: table.fill(1)], jit(lambda x: wave(x[column] * torch.tensor(column))), see)
