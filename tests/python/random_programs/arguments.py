"""Adds arguments to a program as its lines come to need them, in many memory layouts."""

from .scope import INT64, Memory, Variable


def holding(scope, shape):
    """A shape with room for `shape` to move on each iteration, or to be shared by them."""
    shape = list(shape)
    for loop in reversed(scope.loops):
        how = scope.pick({"rows": 8, "columns": 2, "window": 2 * bool(shape), "shared": 3})
        if how == "rows":
            shape.insert(0, loop.count)
        elif how == "columns":
            shape.insert(scope.random.randint(0, len(shape)), loop.count)
        elif how == "window":
            shape[scope.random.randrange(len(shape))] += loop.count - 1
    if shape and scope.chance(0.15):
        shape[scope.random.randrange(len(shape))] += scope.random.randint(1, 3)
    return tuple(shape)


def layout(scope, shape, writable):
    """The shape to draw, and the view of it that has `shape`."""
    if not shape:
        return scope.pick({((), ""): 3, ((3,), "[1]"): 1})
    dim = scope.random.randrange(len(shape))

    def resized(size):
        return (*shape[:dim], size, *shape[dim + 1 :])

    lead = ":, " * dim
    options = {
        (resized(2 * shape[dim]), f"[{lead}::2]"): 1,
        (resized(shape[dim] + 2), f"[{lead}1:-1]"): 1,
        (resized(1), f".expand{(*shape,)}"): 0 if writable else 0.6,
        (shape[::-1], f".permute{tuple(range(len(shape)))[::-1]}"): 1.5 * (len(shape) > 1),
        (shape, ""): 10,
    }
    return scope.pick(options)


def argument(scope, shape, dtype, writable=False, bounds=None):
    drawn, view = layout(scope, shape, writable)
    if dtype == INT64:
        low, high = bounds or (-4, 5)
        name = scope.add_argument("k", f"draw.integers({drawn}, {low}, {high}){view}")
    else:
        options = ""
        if scope.chance(scope.share_with_grad):
            options += ", grad=True" + (", leaf=False" if writable or scope.chance(0.1) else "")
        if scope.chance(0.12):
            options += ", ties=True"
        name = scope.add_argument("x", f"draw.reals({drawn}, {dtype}{options}){view}")
    memory = Memory(writable, exact=not writable, expanded="expand" in view)
    variable = Variable(name, shape, dtype, memory, not view, bounds)
    scope.variables.append(variable)
    if shape and shape[0] > 1 and scope.chance(0.04):
        add_alias(scope, variable)
    return variable


def add_alias(scope, variable):
    """A second argument in the same memory."""
    first, *rest = variable.shape
    view, shape = scope.pick([("", variable.shape), ("[1:]", (first - 1, *rest)), ("[-1]", rest)])
    name = scope.add_argument(variable.name[0], variable.name + view)
    alias = Variable(name, tuple(shape), variable.dtype, variable.memory, bounds=variable.bounds)
    scope.variables.append(alias)
