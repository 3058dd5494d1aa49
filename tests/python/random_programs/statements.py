"""Writes statements, and loops in the patterns that the planner treats specially.

A pattern is a generator. It writes what comes before its loops, then their body, then what follows
them, with a `yield` between each; so several patterns can share one loop.
"""

import math
from contextlib import ExitStack

from . import views, writes
from .scope import INT64, Loop, Memory, Variable
from .values import broadcastable, operand, tamed, value

MOST_ITERATIONS = 150
MOST_LINES = 28


def statement(scope):
    has_room = len(scope.lines) < MOST_LINES and scope.depth < 3
    can_loop = has_room and scope.iterations * 2 <= MOST_ITERATIONS
    kinds = {
        let: 5,
        writes.write: 5,
        alias: 1.2 * scope.grad_enabled,
        halves: 0.4,
        loop: can_loop * (12 if not scope.loops else 1.5),
        branch: 0.7 * has_room,
        without_grad: 0.5 * (has_room and scope.grad_enabled),
        inner_gradient: 0.3 * scope.grad_enabled,
    }
    scope.pick(kinds)(scope)


def let(scope):
    shape, dtype = scope.shape(), INT64 if scope.chance(0.06) else scope.dtype()
    x = value(scope, shape, dtype, scope.random.randint(1, 3))
    x = x if dtype == INT64 else tamed(scope, x)
    return scope.declare(x.owned().text, shape, dtype, Memory(writable=scope.chance(0.6)))


def alias(scope):
    """A view that is kept, and so sees later writes."""
    target, shape = writes.target_in(scope)
    text = views.spell(scope, target, lasting=True) + (".detach()" if scope.chance(0.15) else "")
    scope.declare(text, shape, target.variable.dtype, target.variable.memory)


def halves(scope):
    shape, dtype = scope.shape(beside=(2,), least_rank=1), scope.dtype()
    whole = tamed(scope, value(scope, (*shape[:-1], 2 * shape[-1]), dtype)).owned()
    memory = Memory(writable=False)
    parts = [Variable(scope.name("v"), shape, dtype, memory) for _ in range(2)]
    split = scope.pick(["chunk(2, -1)", f"split({shape[-1]}, -1)"])
    scope.emit(f"{parts[0].name}, {parts[1].name} = {whole}.{split}")
    scope.variables += parts


def branch(scope):
    how = scope.pick({"steady": 4, "always": 2, "python": 3 * bool(scope.loops), "fresh": 0.3})
    if how == "python":
        condition = (
            f"{scope.pick(scope.loops).name} {scope.pick(['% 2', '% 3 == 0', '> 0', '< 3'])}"
        )
    elif how == "steady":
        flags = scope.add_argument("f", "draw.flags(5)")
        condition = f"{flags}[{views.position(scope, 5, list(scope.loops))}]"
    elif how == "always":
        condition = f"{operand(scope, scope.shape(), scope.dtype(), 1)}.abs().mean() < 1e6"
    else:
        condition = f"{views.read(scope, (), scope.dtype(), exact=True)[0]} > 0"
    for header in [f"if {condition}:", "else:"][: scope.pick([1, 2])]:
        with scope.block(header, always_runs=False):
            scope.pick({writes.write: 4, statement: 1})(scope)


def without_grad(scope):
    with scope.block("with torch.no_grad():"):
        scope.grad_enabled = False
        for _ in range(scope.pick([1, 2])):
            scope.pick([let, writes.write])(scope)
        scope.grad_enabled = True


def inner_gradient(scope):
    shape, dtype = scope.shape(), scope.dtype()
    point = f"{operand(scope, shape, dtype, 1)}.detach().clone().requires_grad_()"
    x = scope.declare(point, shape, dtype, Memory(writable=False))
    weight = views.read(scope, broadcastable(scope, shape), dtype, exact=True)[0]
    total = f"torch.sin({x.name} * {weight}).sum()"
    text = f"torch.autograd.grad({total}, {x.name}, create_graph={scope.chance(0.8)})[0].clone()"
    scope.declare(text, shape, dtype, Memory(writable=False))


def anything(scope, counts):
    yield
    statement(scope)
    yield


def running_sum(scope, counts):
    shape, dtype = scope.shape(counts), scope.dtype()
    total = Variable(scope.name("v"), shape, dtype, Memory(writable=False))
    start = scope.pick({"number": 2, "owned": 3, "view": 1})
    if start == "view":
        text = views.read(scope, shape, dtype, exact=True, lasting=True)[0]
    else:
        text = "0" if start == "number" else operand(scope, shape, dtype, 1).owned()
    scope.emit(f"{total.name} = {text}")
    # A sum that is read while it grows cannot be regrouped freely.
    if is_read_early := start != "number" and scope.chance(0.25):
        scope.variables.append(total)
    yield
    for _ in range(scope.pick({1: 4, 2: 1})):
        name = total.name
        x = tamed(
            scope,
            operand(scope, shape if start == "number" else broadcastable(scope, shape), dtype, 2),
        )
        x = x.owned() if x.memory is total.memory else x
        forms = {
            f"{name} = {name} + {x}": 5,
            f"{name} = {x} + {name}": 1,
            f"{name} = {name} - {x}": 1,
        }
        forms[f"{name} += {x}"] = 3 * (start != "view")
        scope.emit(scope.pick(forms))
    yield
    if not is_read_early:
        scope.variables.append(total)


def recurrence(scope, counts):
    shape, dtype = scope.shape(counts), scope.dtype()
    memory = Memory(writable=scope.chance(0.2))
    states = [
        scope.declare(tamed(scope, operand(scope, shape, dtype, 1)).owned(), shape, dtype, memory)
        for _ in range(scope.pick({1: 3, 2: 1}))
    ]
    yield
    h, x = states[0].name, tamed(scope, operand(scope, broadcastable(scope, shape), dtype, 2))
    steps = [f"torch.tanh({h} + {x})", f"0.8 * {h} + {x}", f"{x} * {h} + 0.3 * {states[-1].name}"]
    if shape and scope.fits((shape[-1], shape[-1])):
        weight = operand(scope, (shape[-1], shape[-1]), dtype, 0)
        steps += 2 * [f"torch.tanh({h} @ {weight} * {shape[-1] ** -0.5:.2g} + {x})"]
    names = [state.name for state in states]
    scope.emit(f"{', '.join(names)} = {', '.join([scope.pick(steps), *names[:-1]])}")
    yield


def collection(scope, counts):
    """Results appended to a list, which later iterations may read, and then joined."""
    shape, dtype, items = scope.shape(counts), scope.dtype(), scope.name("items")
    is_graph = scope.chance(0.3)
    scope.emit(f"{items} = [{operand(scope, shape, dtype, 0) if is_graph else ''}]")
    yield
    x = tamed(scope, operand(scope, shape, dtype, 3))
    if is_graph:
        i = scope.pick(scope.loops).name
        earlier = scope.pick(["-1", f"(7 * {i} + 3) % len({items})", f"len({items}) // 2"])
        x = f"torch.tanh({items}[{earlier}] * {x} + {items}[{i} * {i} % len({items})])"
    scope.emit(f"{items}.append({x})")
    count = math.prod(counts) + is_graph
    if scope.loops[-1].is_triangular:
        count = sum(min(i + 1, counts[1]) for i in range(counts[0])) + is_graph
    yield
    memory = Memory(writable=scope.chance(0.5))
    dim = scope.random.randint(0, len(shape))
    how = scope.pick({"stack": 3 * (len(shape) < 3), "cat": 2 * (dim < len(shape)), "sum": 1.5})
    if how == "stack":
        joined = (*shape[:dim], count, *shape[dim:])
        scope.declare(f"torch.stack({items}, {dim})", joined, dtype, memory)
    elif how == "cat":
        joined = (*shape[:dim], count * shape[dim], *shape[dim + 1 :])
        scope.declare(f"torch.cat({items}, {dim})", joined, dtype, memory)
    else:
        scope.declare(f"sum({items}) / len({items})", shape, dtype, memory)


def table(scope, counts):
    """A tensor with a cell for each iteration, and perhaps a border."""
    border = scope.pick({0: 2, 1: 1})
    shape = (*(count + border for count in counts), *scope.shape(counts)[:2])
    cells = writes.buffer(scope, shape, scope.dtype())
    yield
    names = [loop.name for loop in scope.loops[-len(counts) :]]
    x = tamed(scope, operand(scope, shape[len(counts) :], cells.dtype, 3))
    x = x.owned() if x.memory is cells.memory else x

    def cell(behind=None):
        at = [
            name if not border or dim == behind else f"{name} + 1" for dim, name in enumerate(names)
        ]
        return f"{cells.name}[{', '.join(at)}]"

    if border:
        scope.emit(f"{cell()} = torch.tanh({x} * {cell(0)} + {cell(len(names) - 1)})")
    else:
        scope.emit(f"{cell()} {scope.pick({'=': 4, '+=': 1, '*=': 0.5})} {x}")
    yield


def repeated_writes(scope, counts):
    """One tensor that every iteration writes: an accumulator, or a scratch area that is read."""
    dtype = INT64 if scope.chance(0.08) else scope.dtype()
    cell = scope.shape(counts, least_rank=1)[:2]
    shape = scope.pick([(), counts[-1:], (scope.size(cell),)]) + cell
    target = writes.buffer(scope, shape, dtype)
    is_hidden = scope.chance(0.4)
    yield
    if is_hidden:
        scope.variables.remove(target)
    kind = scope.pick({writes.accumulate: 4, writes.store: 3, writes.scatter: 1, writes.write: 2})
    for _ in range(scope.pick({1: 4, 2: 2, 3: 1})):
        kind(scope, target)
    yield
    if is_hidden:
        scope.variables.append(target)


def loop_counts(scope):
    room = MOST_ITERATIONS // scope.iterations
    between = scope.random.randint
    first = scope.pick(
        {between(2, 4): 4, between(5, 12): 4, between(13, 34): 2, between(35, 70): 1}
    )
    first = min(first, room)
    if room // first < 2 or scope.chance(0.7):
        return (first,)
    return first, between(2, min(room // first, 12))


def open_loop(scope, count, is_inner):
    name, is_triangular = "ijlnpqrs"[len(scope.loops)], is_inner and scope.chance(0.12)
    if is_triangular:
        values = f"range(min({scope.loops[-1].name} + 1, {count}))"
    else:
        values = scope.pick({f"range({count})": 10, f"reversed(range({count}))": 1})
    return scope.block(f"for {name} in {values}:", Loop(name, count, is_triangular))


def loop(scope):
    counts = loop_counts(scope)
    kinds = {
        anything: 4,
        running_sum: 3,
        recurrence: 2,
        collection: 3,
        table: 3,
        repeated_writes: 5,
    }
    patterns = [scope.pick(kinds)(scope, counts) for _ in range(scope.pick({1: 3, 2: 4, 3: 2}))]

    def advance():
        for pattern in patterns:
            next(pattern, None)

    advance()
    with ExitStack() as nest:
        for level, count in enumerate(counts):
            nest.enter_context(open_loop(scope, count, is_inner=level > 0))
        advance()
    advance()
