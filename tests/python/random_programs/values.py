"""Writes an expression of a given shape and dtype.

Values stay near 1 in magnitude, and away from the poles of what is applied to them. A comparison
of computed values is offset by an odd constant, so that rounding does not decide an exact tie.
"""

import math
from dataclasses import dataclass

from . import views
from .scope import FLOAT32, FLOAT64, INT64, Memory

TEMPORARY = Memory(writable=False)


@dataclass(frozen=True)
class Value:
    text: str
    magnitude: float = 1.0
    """A rough estimate."""
    memory: Memory | None = None
    """Set if it may be a view, and not a new tensor."""

    def __str__(self):
        return self.text

    def owned(self):
        return Value(f"{self}.clone()", self.magnitude) if self.memory else self


def value(scope, shape, dtype, depth=2):
    if dtype == INT64:
        return integer(scope, shape, depth)
    if depth <= 0:
        return scope.pick({view: 14, constant: 0.6, expanded: bool(shape)})(scope, shape, dtype)
    forms = {
        arithmetic: 14,
        function: 7,
        with_number: 3,
        reduction: 3,
        product: 3.5 * (len(shape) <= 3),
        choice: 2,
        kink: 2,
        joined: 2 * bool(shape),
        padded: 0.8 * bool(shape),
        picked: 2 * bool(shape),
        scanned: 0.8 * bool(shape),
        rearranged: 1.2,
        prefix_sum: 0.6 * bool(scope.loops),
        converted: 4 if len(scope.floats) > 1 else 0.5,
        custom: 1.2,
        detached: 0.6,
    }
    form = scope.pick(forms)
    return form(scope, shape, dtype, lambda s, d=dtype: operand(scope, s, d, depth - 1))


def operand(scope, shape, dtype, depth):
    return value(scope, shape, dtype, scope.random.randint(0, depth))


def tamed(scope, x):
    """`x`, made fit to feed back into a loop."""
    if x.magnitude <= 1.2:
        return x
    scaled = f"({x} * {0.9 / x.magnitude:.2g})"
    return Value(scope.pick({f"torch.tanh({x})": 2, scaled: 3}))


def broadcastable(scope, shape):
    if scope.chance(0.65):
        return shape
    return tuple(
        1 if scope.chance(0.3) else n for n in shape[scope.random.randint(0, len(shape)) :]
    )


def inserted(shape, dim, size):
    return (*shape[:dim], size, *shape[dim:])


def resized(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def number(scope):
    """A Python number of magnitude 1 or less, which may change with a loop."""
    if scope.loops and scope.chance(0.4):
        loop = scope.pick(scope.loops)
        i = loop.name
        return scope.pick([f"({i} / {loop.count})", f"({i} % 3 - 1)", f"(1 / (1 + {i}))"])
    return scope.pick(["0.5", "(-0.75)", "0.3", "0.9", "1", "(-1)", "1.0", "0"])


def view(scope, shape, dtype):
    text, memory = views.read(scope, shape, dtype)
    return Value(text, memory=memory)


def exact(scope, shape, dtype):
    return views.read(scope, shape, dtype, exact=True)[0]


def constant(scope, shape, dtype):
    count = math.prod(shape)
    listed = [round(scope.random.uniform(-1, 1), 2) for _ in range(min(count, 6))]
    options = {
        f"torch.full({shape}, {number(scope)}, dtype={dtype})": 2,
        f"torch.ones({shape}, dtype={dtype})": 1,
        f"(torch.arange({count}).to({dtype}).view({shape}) / {count})": 1,
        f"torch.tensor({listed}, dtype={dtype}).view({shape})": 2 * (count <= 6),
    }
    if len(shape) == 2:
        options[f"torch.eye({shape[0]}, {shape[1]}, dtype={dtype})"] = 2
    return Value(scope.pick(options), memory=TEMPORARY)


def expanded(scope, shape, dtype):
    x = view(scope, resized(shape, scope.random.randrange(len(shape)), 1), dtype)
    return Value(f"{x}.expand({shape})", memory=x.memory)


def pair(scope, shape, of):
    """Two operands that broadcast to `shape`."""
    operands = [of(shape), of(broadcastable(scope, shape))]
    if len(shape) == 2 and scope.chance(0.1):
        operands = [of((shape[0], 1)), of(shape[1:])]
    elif scope.chance(0.06):
        operands[1] = operands[0]
    scope.random.shuffle(operands)
    return operands


def arithmetic(scope, shape, dtype, of):
    x, y = pair(scope, shape, of)
    total = math.hypot(x.magnitude, y.magnitude)
    options = {
        Value(f"({x} + {y})", total): 5,
        Value(f"({x} - {y})", total): 2,
        Value(f"({x} * {y})", x.magnitude * y.magnitude): 6,
        Value(f"({x} / (1.5 + torch.cos({y})))", x.magnitude): 1,
        Value(f"torch.add({x}, {y}, alpha=0.5)", total): 0.3,
        Value(f"((1.5 + torch.sin({x})) ** torch.tanh({y}))", 1.5): 0.3,
    }
    return scope.pick(options)


def function(scope, shape, dtype, of):
    x = of(shape)
    options = {
        Value(f"torch.tanh({x})"): 4,
        Value(f"torch.sigmoid({x})"): 2,
        Value(f"{x}.sin()"): 2,
        Value(f"torch.cos({x})"): 1,
        Value(f"(-{x})", x.magnitude): 1,
        Value(f"({x} ** 2)", 1.3 * x.magnitude**2): 1,
        Value(f"torch.exp(-{x}.square())"): 1,
        Value(f"torch.log(2 + {x}.sin())"): 1,
        Value(f"torch.log1p({x}.square())", x.magnitude): 0.5,
        Value(f"torch.sqrt(1 + {x} ** 2)", 1.3 * x.magnitude): 0.5,
        Value(f"torch.rsqrt(1 + {x} ** 2)"): 0.5,
        Value(f"{x}.clone()", x.magnitude): 2,
    }
    return scope.pick(options)


def with_number(scope, shape, dtype, of):
    x, c = of(shape), number(scope)
    text = scope.pick([f"{x} * {c}", f"{c} * {x}", f"{x} + {c}", f"{c} - {x}", f"{x} / 2"])
    return Value(f"({text})", 1.1 * x.magnitude)


def reduction(scope, shape, dtype, of):
    source, dims = shape, []
    for _ in range(scope.pick({1: 4, 2: len(shape) < 3})):
        dim = scope.random.randint(0, len(source))
        source, dims = inserted(source, dim, scope.size(source)), [d + (d >= dim) for d in dims]
        dims.append(dim)
    count = math.prod(source[dim] for dim in dims)
    over = "" if not shape else str(dims[0] if len(dims) == 1 else tuple(dims))
    if scope.chance(0.12):
        extreme = scope.pick(["amax", "amin"])
        return Value(f"({exact(scope, source, dtype)} * {of(())}).{extreme}({over})", 1.5)
    x = of(source)
    options = {
        Value(f"{x}.sum({over})", x.magnitude * count ** (0.5 if count < 8 else 0.9)): 6,
        Value(f"{x}.mean({over})", x.magnitude): 2,
        Value(f"torch.logsumexp({x}, {tuple(dims)})", x.magnitude + math.log(count)): 1,
        Value(f"{x}.var({over})", x.magnitude**2): 0.4 * (count > 1),
        Value(f"(2 + {x}.sin()).norm(dim={tuple(dims)})", 2 * count**0.5): 0.4,
        Value(f"{x}.cos().prod({over})"): 0.5 * (len(dims) == 1 and count < 8),
    }
    return scope.pick(options)


def product(scope, shape, dtype, of):
    inner = scope.size(shape if not scope.large or len(shape) != 2 else (max(shape), 20))
    if len(shape) == 0:
        sides = (inner,), (inner,)
    elif len(shape) == 1:
        sides = scope.pick([((*shape, inner), (inner,)), ((inner,), (inner, *shape))])
    else:
        *stack, rows, columns = shape
        left, right = scope.pick([(stack, stack), (stack, []), ([], stack)])
        sides = (*left, rows, inner), (*right, inner, columns)
    x, y = map(of, sides)
    text = f"({x} @ {y})"
    if len(sides[1]) == 2 and scope.chance(0.25):
        text = f"torch.nn.functional.linear({x}, {y}.t(), {of(shape[-1:])})"
    return Value(text, 0.8 * x.magnitude * y.magnitude * inner**0.5)


def mask(scope, shape, dtype):
    relation = scope.pick(["<", ">", "<=", ">="])
    kind = scope.pick({"computed": 0 if scope.large else 4, "exact": 3, "integer": 1, "both": 1})
    if kind == "computed":
        return f"({operand(scope, shape, dtype, 1)} {relation} 0.1371)"
    if kind == "exact":
        other = scope.pick(["0", exact(scope, broadcastable(scope, shape), dtype)])
        return f"({exact(scope, shape, dtype)} {relation} {other})"
    if kind == "integer":
        return f"({integer(scope, shape, 1)} {scope.pick([relation, '==', '!='])} 1)"
    other = mask(scope, broadcastable(scope, shape), dtype)
    return f"(~{mask(scope, shape, dtype)} {scope.pick('&|^')} {other})"


def choice(scope, shape, dtype, of):
    x, y = pair(scope, shape, of)
    condition = mask(scope, broadcastable(scope, shape), dtype)
    if scope.chance(0.6):
        return Value(f"torch.where({condition}, {x}, {y})", max(x.magnitude, y.magnitude))
    x = of(shape)
    options = [
        f"torch.where({condition}, {x}, 0.25)",
        f"({x} * {condition})",
        f"{x}.masked_fill({condition}, -0.5)",
    ]
    return Value(scope.pick(options), x.magnitude)


def kink(scope, shape, dtype, of):
    if scope.large or scope.chance(0.4):
        x, y, magnitude = exact(scope, shape, dtype), exact(scope, shape, dtype), 1.0
    else:
        moved = of(shape)
        x, y, magnitude = f"({moved} - 0.1371)", of(broadcastable(scope, shape)), moved.magnitude
    options = [
        f"torch.relu({x})",
        f"{x}.abs()",
        f"torch.sign({x})",
        f"{x}.clamp(-0.5, 0.5)",
        f"torch.round({x})",
        f"torch.maximum({x}, {y})",
        f"torch.minimum({y}, {x})",
    ]
    return Value(scope.pick(options), magnitude)


def joined(scope, shape, dtype, of):
    dim = scope.random.randrange(len(shape))
    size = shape[dim]
    if size <= 4 and scope.chance(0.5):
        join, parts = "stack", [of(shape[:dim] + shape[dim + 1 :]) for _ in range(size)]
    else:
        cuts = sorted(scope.random.sample(range(1, size), min(size - 1, scope.pick([1, 2]))))
        lengths = [stop - start for start, stop in zip([0, *cuts], [*cuts, size])]
        join, parts = "cat", [of(resized(shape, dim, length)) for length in lengths]
    text = f"torch.{join}([{', '.join(map(str, parts))}], {dim})"
    return Value(text, max(part.magnitude for part in parts))


def padded(scope, shape, dtype, of):
    """Pieces of one source joined: a roll, or a shift that repeats the edge."""
    dim = scope.random.randrange(len(shape))
    x, lead = view(scope, shape, dtype), ":, " * dim
    pieces = scope.pick([("1:", ":1"), (":1", ":-1"), ("1:", "-1:"), ("::2", "1::2")])
    return Value(f"torch.cat([{', '.join(f'{x}[{lead}{piece}]' for piece in pieces)}], {dim})")


def picked(scope, shape, dtype, of):
    dim = scope.random.randrange(len(shape))
    size, lead = scope.size(resized(shape, dim, 1)), ":, " * dim
    how = scope.pick(
        {"subscript": 4, "select": 1, "gather": 1, "pairs": 1, "table": 1, "list": 0.5}
    )
    if how == "pairs":
        x, rows = of((size, 3)), views.indices(scope, shape, size)
        text = f"{x}[{rows}, {views.indices(scope, broadcastable(scope, shape), 3)}]"
    elif how == "table":
        x = of((size, *shape[dim + 1 :]))
        text = f"{x}[{views.indices(scope, shape[: dim + 1], size)}]"
    else:
        x = of(resized(shape, dim, size))
        if how == "gather":
            text = f"{x}.gather({dim}, {views.indices(scope, shape, size, signed=False)})"
        elif how == "select":
            text = f"{x}.index_select({dim}, {views.indices(scope, (shape[dim],), size, False)})"
        elif how == "list" and shape[dim] <= 6:
            listed = [views.position(scope, size, list(scope.loops)) for _ in range(shape[dim])]
            text = f"{x}[{lead}[{', '.join(listed)}]]"
        else:
            text = f"{x}[{lead}{views.indices(scope, (shape[dim],), size)}]"
    return Value(text, x.magnitude)


def scanned(scope, shape, dtype, of):
    x, dim = of(shape), scope.random.randrange(len(shape))
    options = [
        Value(f"{x}.cumsum({dim})", x.magnitude * shape[dim] ** 0.8),
        Value(f"{x}.flip({dim})", x.magnitude),
        Value(f"torch.softmax({x}, {dim})"),
        Value(f"({x} - {x}.mean({dim}, keepdim=True))", x.magnitude),
    ]
    return scope.pick(options)


def rearranged(scope, shape, dtype, of):
    """A view of a computed value, or a reshape that may have to copy."""
    if shape and scope.chance(0.5):
        x = of(scope.pick([shape[::-1], (math.prod(shape),), (*shape[1:], shape[0])]))
        return Value(f"{x}.reshape({shape})", x.magnitude, x.memory or TEMPORARY)
    dim = scope.random.randint(0, len(shape))
    size = scope.size(shape) if len(shape) <= 3 else 1
    x = of(inserted(shape, dim, size))
    at = views.pick(scope, size, list(scope.loops), tensor_chance=0.25).at
    return Value(f"{x}[{':, ' * dim}{at}]", x.magnitude, x.memory or TEMPORARY)


def prefix_sum(scope, shape, dtype, of):
    """A sum whose length changes with a loop, and may be 0."""
    loop = scope.pick(scope.loops)
    if not scope.fits((loop.count, *shape)):
        return of(shape)
    x = view(scope, (loop.count, *shape), dtype)
    rows = scope.pick([f":{loop.name}", f":{loop.name} + 1", f"{loop.name}:"])
    return Value(f"{x}[{rows}].sum(0)", loop.count**0.5)


def converted(scope, shape, dtype, of):
    other = FLOAT32 if dtype == FLOAT64 else FLOAT64
    how = scope.pick({"integer": 1, "cast": len(scope.floats) - 1, "mix": len(scope.floats) - 1})
    if how == "integer":
        return Value(f"({of(shape)} * ({integer(scope, broadcastable(scope, shape), 1)} % 3 - 1))")
    if how == "mix" and (shape or dtype == FLOAT64):
        # A 0-d float64 does not widen a float32 tensor that has dimensions.
        x, y = of(shape), of(broadcastable(scope, shape) if dtype == FLOAT64 else (), other)
        return Value(f"({x} {scope.pick('+*')} {y})", 1.4 * x.magnitude * y.magnitude)
    x = of(shape, other)
    return Value(f"{x}.to({dtype})", x.magnitude)


def custom(scope, shape, dtype, of):
    x = of(shape)
    how = scope.pick(["Swish", "Surrogate", "Rotate", "Damp"])
    if how == "Rotate":
        return Value(f"Rotate.apply({x}, {of(shape)})[{scope.pick([0, 1])}]", 1.2 * x.magnitude)
    if how == "Damp":
        return Value(f"Damp.apply({x}, {number(scope)})", x.magnitude)
    return Value(f"{how}.apply({x})", x.magnitude)


def detached(scope, shape, dtype, of):
    x = of(shape)
    return Value(f"{x}.detach()", x.magnitude, x.memory or TEMPORARY)


def integer(scope, shape, depth):
    how = scope.pick({"view": 3, "arithmetic": 2, "mask": 1, "argmax": 0.5, "sum": 0.5})
    if depth <= 0 or how == "view" or (how in ("argmax", "sum") and len(shape) > 3):
        return view(scope, shape, INT64)
    if how == "arithmetic":
        x, y = pair(scope, shape, lambda s: integer(scope, s, depth - 1))
        return Value(scope.pick([f"({x} + {y})", f"({x} * {y} % 7)", f"torch.maximum({x}, -{y})"]))
    if how == "mask":
        return Value(f"{mask(scope, shape, scope.dtype())}.long()")
    source = (*shape, scope.size(shape))
    if how == "argmax":
        return Value(f"{exact(scope, source, scope.dtype())}.argmax(-1)")
    return Value(f"{integer(scope, source, depth - 1)}.sum(-1)")
