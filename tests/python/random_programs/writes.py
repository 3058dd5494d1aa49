"""Statements that change a tensor in place.

PyTorch leaves a write undefined if its source partly overlaps it, so such a source is cloned.
"""

import math

from . import views
from .arguments import argument
from .scope import INT64, Memory
from .values import Value, broadcastable, mask, number, operand, resized, tamed, value

# Below this many elements PyTorch stores serially, so the last of repeated positions wins.
SERIAL_STORE = 2_000


def buffer(scope, shape, dtype):
    """A new variable that may be written."""
    how = scope.pick({"filled": 4, "computed": 3, "argument": 2, "transposed": len(shape) == 2})
    if how == "argument":
        return argument(scope, shape, dtype, writable=True)
    if how == "computed":
        text = tamed(scope, operand(scope, shape, dtype, 1)).owned().text
    elif how == "transposed":
        text = f"torch.zeros({shape[::-1]}, dtype={dtype}).t()"
    else:
        text = f"torch.{scope.pick(['zeros', 'zeros', 'ones'])}({shape}, dtype={dtype})"
    return scope.declare(text, shape, dtype, Memory(writable=True), contiguous=how == "filled")


def target_in(scope, variable=None, least_rank=0):
    """A part to write, and its shape."""
    if variable is None:
        writable = [v for v in scope.variables if v.memory.writable and not v.bounds]
        writable = [v for v in writable if len(v.shape) >= least_rank]
        if writable and scope.chance(0.85):
            variable = scope.recent(writable)
        else:
            dtype = INT64 if scope.chance(0.08) else scope.dtype()
            variable = buffer(scope, scope.shape(least_rank=1), dtype)
    shape = []
    for left, size in zip(range(len(variable.shape), 0, -1), variable.shape):
        is_loop = any(loop.count == size for loop in scope.loops)
        if len(shape) + left > least_rank and (
            len(shape) == 3 or scope.chance(0.4 + 0.45 * is_loop)
        ):
            continue
        length = size if scope.chance(0.7) else scope.random.randint(1, size)
        shape.append(length if scope.fits((*shape, length)) else min(length, 2))
    return views.locate(scope, variable, tuple(shape), tensor_chance=0.25), tuple(shape)


def source_for(scope, target, shape, depth=2):
    """A value that is safe to write to `target`, in a dtype that converts to its own."""
    dtype = INT64 if target.variable.dtype == INT64 else scope.dtype()
    return apart(scope, target, operand(scope, shape, dtype, depth))


def apart(scope, target, x):
    x = x if target.variable.dtype == INT64 else tamed(scope, x)
    return x.owned() if x.memory is target.variable.memory else x


def assignable(text):
    return text if text.endswith("]") else f"{text}[...]"


def store(scope, variable=None):
    target, shape = target_in(scope, variable)
    place = views.spell(scope, target, lasting=True)
    how = scope.pick({"value": 8, "number": 1, "neighbour": 1.5, "recurrence": 3, "method": 1})
    if how == "number":
        text = number(scope)
    elif how == "neighbour":
        text = views.spell(scope, views.neighbour(scope, target))
    elif how == "recurrence" and target.variable.dtype != INT64:
        first, second = (views.spell(scope, views.neighbour(scope, target)) for _ in range(2))
        x = source_for(scope, target, broadcastable(scope, shape), 1)
        options = [f"0.6 * {first} + {x}", f"torch.tanh({first} * {x} + {second})"]
        text = scope.pick([*options, f"({first} + {second}) / 2"])
    else:
        text = source_for(scope, target, broadcastable(scope, shape))
    scope.emit(f"{place}.copy_({text})" if how == "method" else f"{assignable(place)} = {text}")


def accumulate(scope, variable=None):
    target, shape = target_in(scope, variable)
    place = views.spell(scope, target, lasting=True)
    x = source_for(scope, target, broadcastable(scope, shape))
    if scope.chance(0.08) and scope.iterations < 8:
        x = views.spell(scope, views.neighbour(scope, target))
    left = assignable(place)
    options = {
        f"{place if place.isidentifier() else left} += {x}": 6,
        f"{left} -= {x}": 1,
        f"{left} = {place} + {x}": 3,
        f"{left} = {x} + {place}": 1,
        f"{left} = {place} - {x}": 0.5,
        f"{place}.add_({x}, alpha=2)": 0.5,
    }
    scope.emit(scope.pick(options))


def update(scope, variable=None):
    target, shape = target_in(scope, variable)
    place = views.spell(scope, target, lasting=True)
    if target.variable.dtype == INT64:
        return scope.emit(f"{place}{scope.pick(['.neg_()', '.zero_()', '.add_(1)'])}")
    x = source_for(scope, target, broadcastable(scope, shape), 1)
    options = {
        f"{assignable(place)} *= {x}": 3,
        f"{assignable(place)} /= 1.5 + torch.cos({x})": 1,
        f"{assignable(place)} *= {number(scope)}": 1,
        f"{place}.mul_(0.5).add_({x.owned()})": 1,
        f"{place}.{scope.pick(['tanh_', 'sigmoid_', 'neg_', 'sin_', 'zero_'])}()": 3,
        f"{place}.clamp_(min=-0.1371)": 0 if scope.large else 0.5,
        f"{place}.detach().add_({x}.detach())": 0.5,
    }
    return scope.emit(scope.pick(options))


def scatter(scope, variable=None):
    """A write at the positions that an index tensor holds, which may repeat."""
    target, shape = target_in(scope, variable, least_rank=1)
    if not shape:
        return store(scope, variable)
    dim = scope.random.randrange(len(shape))
    count = scope.size(resized(shape, dim, 1))
    written, size = resized(shape, dim, count), shape[dim]
    place = views.spell(scope, target, lasting=True)
    x = apart(scope, target, operand(scope, written, target.variable.dtype, 1))
    serial = math.prod(written) < SERIAL_STORE
    how = scope.pick({"=": 2 * serial, "+=": serial, "index_add": 2, "scatter_add": 1, "put": 1})
    signed = how not in ("index_add", "scatter_add")
    at = views.indices(scope, written if how == "scatter_add" else (count,), size, signed)
    if target.variable.dtype == INT64:
        at += ".clone()"
    if how == "put" and dim == 0:
        return scope.emit(f"{place}.index_put_(({at},), {x}, accumulate=True)")
    if not signed:
        return scope.emit(f"{place}.{how}_({dim}, {at}, {x})")
    if how == "put":
        return scope.emit(f"{place}[{':, ' * dim}{at}] = {number(scope)}")
    return scope.emit(f"{place}[{':, ' * dim}{at}] {how} {x}")


def masked(scope, variable=None):
    target, shape = target_in(scope, variable)
    place = views.spell(scope, target, lasting=True)
    if not shape or scope.chance(0.6):
        condition = mask(scope, shape, scope.dtype())
        return scope.emit(
            scope.pick([f"{place}[{condition}] = 0", f"{place}.masked_fill_({condition}, 1)"])
        )
    # This mask moves from call to call but keeps its count, so that shapes repeat.
    count = (shape[0] + 1) // 2
    condition = scope.add_argument("m", f"draw.mask({shape[0]}, {count})")
    x = apart(scope, target, value(scope, (count, *shape[1:]), target.variable.dtype, 1))
    return scope.emit(f"{place}[{condition}] {scope.pick(['=', '+='])} {x}")


def move_indices(scope, variable=None):
    """Changes a tensor that other lines use as an index."""
    candidates = [v for v in scope.variables if v.bounds and v.memory.writable]
    if not candidates:
        return store(scope, variable)
    target = views.locate(scope, scope.recent(candidates), ())
    low, high = target.variable.bounds
    stepped = Value(f"({views.spell(scope, target)} + 1) % {high - low} + {low}")
    text = scope.pick([views.spell(scope, views.neighbour(scope, target)), stepped])
    return scope.emit(f"{assignable(views.spell(scope, target, lasting=True))} = {text}")


def write(scope, variable=None):
    kinds = {store: 8, accumulate: 6, update: 3, scatter: 2.5, masked: 1, move_indices: 1}
    scope.pick(kinds)(scope, variable)
