"""Effects of a body besides its result. A replay repeats them, or the body is not skipped."""

import collections
import contextlib
import dataclasses
import io
import types
import warnings

import numpy as np
import torch
from accounts import replays, stays_eager
from test_traps import CALLS, call, leaf, trap, wave, with_grads
from torch import nn

STATE = None
ROUNDS = 2 * CALLS


class Box:
    pass


# Output


@stays_eager("`print`")
def test_print(jit, see):
    functions = [jit(lambda x: print("called") or x * 2)]
    functions += [jit(lambda x: x * len(list(map(print, "ab"))))]  # C calls C
    for f in functions * CALLS:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            see(call(f, leaf()), output.getvalue())


@replays
def test_print_that_is_switched_off(jit, see):
    box = Box()

    @jit
    def f(x):
        if box.verbose:
            print("called")
        return wave(x)

    for box.verbose in [False] * CALLS + [True] * CALLS + [False]:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            see(call(f, leaf()), output.getvalue())


@stays_eager("StringIO")
def test_stream(jit, see):
    stream = io.StringIO()
    f = jit(lambda x: x * stream.write("a"))
    for _ in range(CALLS):
        see(call(f, leaf()), stream.getvalue())


def see_warnings(f, see):
    for _ in range(CALLS):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            see(f(leaf()), len(caught))


@stays_eager("warn")
def test_warnings(jit, see):
    see_warnings(jit(lambda x: warnings.warn("old", stacklevel=1) or x * 2), see)


@replays
def test_warnings_of_pytorch(jit, see):
    see_warnings(jit(lambda x: nn.functional.softmax(x)), see)


# Changes to Python state


@stays_eager("the body changes")
def test_each_kind_of_change(jit, see):
    class Counter:
        count = 0

    class Slotted:
        __slots__ = ("count",)

    box, slotted, tally = Box(), Slotted(), collections.Counter()
    queue, array, members = collections.deque([1, 2, 3]), np.zeros(1), set()
    box.count = slotted.count = 0

    def on_class():
        Counter.count += 1

    def on_instance():
        box.count += 1

    def on_slot():
        slotted.count += 1

    def on_function():
        on_function.count += 1

    def on_dict():
        tally["calls"] += 1

    def on_array():
        array[0] += 1

    on_function.count = 0
    effects = [on_class, on_instance, on_slot, on_function, on_dict, on_array, queue.rotate]
    for effect in [*effects, lambda: members.add(len(members))]:
        f = jit(lambda x: effect() or x * 2)
        for _ in range(CALLS):
            see(call(f, leaf()), Counter.count, box.count, slotted.count, on_function.count)
            see(dict(tally), list(queue), float(array[0]), len(members))


@stays_eager("changes `log`")
def test_changed_argument(jit, see):
    f = jit(lambda x, log: log.append(len(x)) or x * 2)
    for _ in range(CALLS):
        log = []
        see(call(f, leaf(), log), log)


@stays_eager("changes `box.items`")
def test_container_replaced_by_an_equal_one(jit, see):
    box = Box()
    box.items = []

    @jit
    def f(x):
        box.items = []
        return x * 2

    for _ in range(CALLS):
        before = box.items
        see(call(f, leaf()), box.items is before)


@replays
def test_write_of_the_value_that_is_there(jit, see):
    box, table = Box(), {}

    @jit
    def f(x):
        box.done = table["done"] = True
        return x * 2

    for step in range(ROUNDS):
        if step == CALLS:
            box.done = False
        if step == CALLS + 2:
            table.clear()
        see(call(f, leaf()), box.done, table)


@replays
def test_cache_that_the_first_call_fills(jit, see):
    cache = {}

    @jit
    def f(x):
        if len(x) not in cache:
            cache[len(x)] = torch.rand(len(x))
        return x * cache[len(x)]

    for step in range(ROUNDS):
        if step == ROUNDS - 2:
            cache.clear()
        see(call(f, leaf()), cache)


@stays_eager("gradient mode")
def test_mode_left_changed(jit, see):
    @jit
    def f(x):
        torch.set_grad_enabled(False)
        return x * 2

    for _ in range(CALLS):
        with torch.enable_grad():
            see(f(leaf()), torch.is_grad_enabled())


@trap
def test_changes_to_an_input_besides_its_elements(jit, see):
    def reshape(x):
        x.unsqueeze_(0)

    def freeze(x):
        x.requires_grad_(False)

    def thaw(x):
        x.requires_grad = True

    def label(x):
        x.label = "seen"

    def accumulate(x):
        (x * x).sum().backward()

    def forget(x):
        x.grad = None

    def rebind(x):
        x.data = x.data * 2

    for change in [reshape, freeze, thaw, label, accumulate, forget, rebind]:
        f = jit(change)
        for _ in range(CALLS):
            x = leaf().requires_grad_(change not in (reshape, thaw))
            x.grad = torch.ones(4) if change is forget else None
            see(f(x), x, x.grad, vars(x))


# Tensors that a call leaves behind


@replays
def test_tensors_stored_in_each_kind_of_place(jit, see):
    global STATE
    box, table, net, variable = Box(), {"h": torch.zeros(4)}, nn.Module(), torch.zeros(4)
    STATE, box.pair = torch.zeros(4), (torch.zeros(4), torch.zeros(4))
    net.register_buffer("mean", torch.zeros(4))

    @jit
    def f(x):
        global STATE
        nonlocal variable
        STATE, variable = STATE + x, variable * 0.5 + x
        table["h"] = table["h"].tanh() + x
        box.pair = box.pair[1] * x, box.pair[0] + 1
        net.mean = net.mean + x.detach()
        return STATE

    xs = [leaf() for _ in range(ROUNDS)]
    for x in xs:
        see(f(x) is STATE, variable, table, box.pair, net.state_dict())
    see(with_grads(STATE * variable * table["h"] * box.pair[0], *xs))


@replays
def test_swapped_attributes(jit, see):
    box = types.SimpleNamespace(front=torch.zeros(4), back=torch.ones(4), last=None)

    @jit
    def f(x):
        box.front, box.back, box.last = box.back, box.front, x
        return x * box.front

    for _ in range(ROUNDS):
        x, back = leaf(), box.back
        see(call(f, x), box.front is back, box.last is x)


@replays
def test_a_miss_stores_nothing(jit, see):
    box = Box()
    box.total = torch.zeros(())

    @jit
    def f(x):
        box.total = box.total + 1
        return x * box.total if x[0] > 0 else -x

    for first in [1.0] * CALLS + [-1.0, 1.0]:
        see(f(torch.tensor([first])), box.total)


# Results


@replays
def test_outside_objects_keep_their_identity(jit, see):
    shared = [1, 2]
    f = jit(lambda x, box: (x * 2, shared, box))
    for _ in range(CALLS):
        box = Box()
        y, items, same = f(leaf(), box)
        see(y, items is shared, same is box)


@replays
def test_new_objects_are_new_each_time(jit, see):
    @dataclasses.dataclass
    class Output:
        value: torch.Tensor
        notes: list

    Pair = collections.namedtuple("Pair", "left right")

    @jit
    def f(x):
        notes = ["fresh"]
        return Output(x * 2, notes), Pair(x.sin(), notes), collections.OrderedDict(b=x, a=1)

    for _ in range(CALLS):
        x = leaf()
        output, pair, ordered = f(x)
        see(vars(output), pair, ordered, pair.right is output.notes, ordered["b"] is x)
        see(with_grads(output.value * pair.left, x), type(output).__name__)
        output.notes.append("edited")


@stays_eager("a new `function`")
def test_returned_closure(jit, see):
    @jit
    def f(x):
        y = x.sin()
        return lambda: y * 2

    for _ in range(CALLS):
        x = leaf()
        see(with_grads(f(x)(), x))


@trap
def test_returned_leaves(jit, see):
    functions = [jit(lambda x: torch.ones(4, requires_grad=True))]
    functions += [jit(lambda x: (x * 2).detach().requires_grad_())]
    functions += [jit(lambda x: nn.Parameter(x.detach() * 2))]
    for f in functions * CALLS:
        y = f(leaf())
        (y * y).sum().backward()
        see(y, y.is_leaf, y.grad, type(y))


@trap
def test_tensor_over_an_outside_array(jit, see):
    array = np.zeros(4, dtype=np.float32)
    functions = [jit(lambda: torch.as_tensor(array)), jit(lambda: torch.from_numpy(array))]
    for f in functions * CALLS:
        y = f()
        array[0] += 1
        see(y)
        array[0] -= 1


# Random numbers


@stays_eager("")
def test_seeding(jit, see):
    generator = torch.Generator()

    def seeds_default(x):
        torch.manual_seed(3)
        return x * torch.rand(4)

    def seeds_own(x):
        generator.manual_seed(3)
        return x * torch.rand(4, generator=generator)

    def makes_own(x):
        return x * torch.rand(4, generator=torch.Generator())

    def forks(x):
        with torch.random.fork_rng():
            return x * torch.rand(4)

    for body in [seeds_default, seeds_own, makes_own, forks]:
        f = jit(body)
        for _ in range(CALLS):
            see(call(f, leaf()), torch.rand(1), torch.rand(1, generator=generator))


@replays
def test_an_abandoned_replay_returns_its_draws(jit, see):
    @jit
    def f(x, generator):
        noise = torch.rand(4, generator=generator) + torch.rand(4)
        return x * noise if (x * noise)[0] > 0 else x + noise

    first, second = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    for sign, generator in [(1.0, first)] * CALLS + [(-1.0, first), (1.0, second), (1.0, first)]:
        see(f(torch.full((4,), sign), generator), torch.rand(1, generator=generator), torch.rand(1))


@stays_eager("cannot be guarded")
def test_global_numpy_generator(jit, see):
    np.random.seed(0)
    f = jit(lambda x: x * np.random.rand())
    for _ in range(CALLS):
        see(call(f, leaf()))


# Custom functions


@replays
def test_backward_with_an_effect(jit, see):
    log = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            log.append(len(grad))
            return grad

    f = jit(lambda x: Logged.apply(x * x))
    for _ in range(ROUNDS):
        see(call(f, leaf()), log)


@trap
def test_objects_kept_on_ctx(jit, see):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, box):
            ctx.box = box
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.box.gain, None

    class Pop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gains):
            ctx.gains = gains
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.gains[0], None

    class Consume(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.stack, ctx.twice = [2.0, 3.0], lambda: x * 2
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.stack.pop() * ctx.twice()

    functions = [jit(lambda x, box: Scale.apply(x * x, box))]
    functions += [jit(lambda x, box: Pop.apply(x * x, box.gains))]
    functions += [jit(lambda x, box: Consume.apply(x * x))]
    for step, f in enumerate(functions * ROUNDS):
        x, box = leaf(), Box()
        box.gain, box.gains = 1.0, [1.0]
        out = f(x, box)
        box.gain = box.gains[0] = float(step)
        see(with_grads(out, x))


@trap
def test_function_defined_in_the_body(jit, see):
    @jit
    def f(x):
        gain = x.detach() * 2

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, v):
                return v.clone()

            @staticmethod
            def backward(ctx, grad):
                return grad * gain

        return Scale.apply(x)

    for _ in range(ROUNDS):
        see(call(f, leaf()))
