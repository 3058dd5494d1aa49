"""Writes a view of a given shape into some variable, at a position that moves with the loops."""

import dataclasses
import math
from dataclasses import dataclass

from .arguments import argument, holding
from .scope import INT64, Variable


@dataclass(frozen=True)
class Pick:
    """One position in a dimension of `size`."""

    size: int
    at: str
    is_tensor: bool = False


@dataclass(frozen=True)
class Span:
    """`length` positions in a dimension of `size`."""

    size: int
    length: int
    start: str = "0"
    step: int = 1

    @property
    def at(self):
        if self.length == self.size:
            return ":"
        reach = (self.length - 1) * self.step + 1
        stop = int(self.start) + reach if self.start.isdigit() else f"{self.start} + {reach}"
        return f"{self.start}:{stop}" + (f":{self.step}" if self.step > 1 else "")


@dataclass(frozen=True)
class Part:
    """`base`, a view of all of `variable`, subscripted by `entries` and rearranged by `suffix`."""

    variable: Variable
    base: str
    entries: tuple
    suffix: str


def position(scope, size, unused, signed=True):
    """Python arithmetic in range(size), or down to -size. Takes a loop out of `unused`."""
    if size == 1 or not scope.loops or scope.chance(0.12 if unused else 0.6):
        return str(scope.random.randrange(-size if signed else 0, size))
    loop = scope.pick({loop: 12 if loop.count == size else 1 for loop in unused or scope.loops})
    if loop in unused:
        unused.remove(loop)
    i, count, other = loop.name, loop.count, scope.pick(scope.loops)
    room = size - count
    stride, offset = scope.random.randint(2, 7), scope.random.randrange(size)
    return scope.pick(
        {
            f"{i} % {size}": 4 * (room < 0),
            f"{i} // {math.ceil(count / size)}": 2 * (room < 0),
            f"({stride} * {i} + {offset}) % {size}": 1,
            f"({i} * {other.name} + {offset}) % {size}": 0.5,
            i: 10 * (room >= 0),
            f"{i} + {scope.random.randint(1, max(room, 1))}": 6 * (room > 0),
            f"{size - 1} - {i}": 1.5 * (room >= 0),
            f"{i} - 1": 2 * (signed and room >= 0),
            f"-1 - {i}": signed and room >= 0,
            f"2 * {i}": 3 * (2 * count - 1 <= size),
            f"{i} + {other.name}": 5 * (other.count - 1 <= room),
            f"{i} * {other.count} + {other.name}": 5 * (count * other.count <= size),
        }
    )


def indices(scope, shape, size, signed=True):
    """An integer tensor of positions in a dimension of `size`, fresh on each call."""
    low = -size if signed else 0

    def within(variable):
        return variable.bounds and low <= variable.bounds[0] and variable.bounds[1] <= size

    if scope.chance(0.12):
        return f"({read(scope, shape, INT64)[0]} % {size})"
    part = find(scope, shape, within) if scope.chance(0.6) else None
    if part is None:
        bounds = (scope.pick([low, 0]), scope.pick([size, size, min(size, 2)]))
        source = argument(scope, holding(scope, shape), INT64, scope.chance(0.1), bounds)
        part = locate(scope, source, shape, tensor_chance=0)
    part.variable.read = True
    return spell(scope, part) + (".int()" if signed and scope.chance(0.05) else "")


def pick(scope, size, unused, tensor_chance):
    if size > 1 and scope.chance(tensor_chance):
        return Pick(size, indices(scope, (), size), is_tensor=True)
    return Pick(size, position(scope, size, unused))


def span(scope, size, length, unused):
    if length == size:
        return Span(size, length)
    step = scope.pick({1: 5, 2: 2 * length - 1 <= size, 3: 0.5 * (3 * length - 2 <= size)})
    start = position(scope, size - (length - 1) * step, unused, signed=False)
    return Span(size, length, start, step)


def assign_dimensions(scope, sizes, shape):
    """For each dimension of `shape`, one of `sizes` that holds it or None for a new axis."""
    free, chosen = list(range(len(sizes))), [None] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: -shape[dim]):
        options = {d: (d + 1) * (20 if sizes[d] == shape[dim] else 1) for d in free}
        options = {d: weight for d, weight in options.items() if sizes[d] >= shape[dim]}
        if shape[dim] == 1 and (not options or scope.chance(0.4)):
            continue
        chosen[dim] = scope.pick(options)
        free.remove(chosen[dim])
    return chosen


def holds(sizes, shape):
    needed = sorted((size for size in shape if size > 1), reverse=True)
    return len(needed) <= len(sizes) and all(
        have >= need for have, need in zip(sorted(sizes, reverse=True), needed)
    )


def reinterpret(scope, variable):
    """The variable or another view of its elements, as text and sizes."""
    name, sizes = variable.name, variable.shape
    options = {(name, sizes): 8}
    if len(sizes) >= 2:
        offset = scope.pick([0, 0, min(1, sizes[-1] - 1), -min(1, sizes[-2] - 1)])
        length = min(sizes[-2] + min(offset, 0), sizes[-1] - max(offset, 0))
        options[f"{name}.diagonal({offset}, -2, -1)", (*sizes[:-2], length)] = 0.7
        options[f"{name}.transpose(0, -1)", (sizes[-1], *sizes[1:-1], sizes[0])] = 0.7
    if variable.contiguous and sizes:
        options[f"{name}.view(-1)", (math.prod(sizes),)] = 0.7
        for factor in (2, 3):
            if sizes[-1] % factor == 0:
                split = (*sizes[:-1], sizes[-1] // factor, factor)
                options[f"{name}.view{split}", split] = 0.5
    return scope.pick(options)


def locate(scope, variable, shape, tensor_chance=0.12):
    """A part of `variable`, which holds `shape`."""
    base, sizes = reinterpret(scope, variable)
    if not holds(sizes, shape):
        base, sizes = variable.name, variable.shape
    chosen = assign_dimensions(scope, sizes, shape)
    unused = list(scope.loops)
    entries = tuple(
        span(scope, size, shape[chosen.index(dim)], unused)
        if dim in chosen
        else pick(scope, size, unused, tensor_chance)
        for dim, size in enumerate(sizes)
    )
    kept = [dim for dim in chosen if dim is not None]
    order = tuple(sorted(kept).index(dim) for dim in kept)
    suffix = "" if kept == sorted(kept) else ".t()" if len(kept) == 2 else f".permute{order}"
    suffix += "".join(f".unsqueeze({axis})" for axis, dim in enumerate(chosen) if dim is None)
    return Part(variable, base, entries, suffix)


def neighbour(scope, part):
    """A part that is either the same as `part` or shares no element with it."""
    unused = list(scope.loops)
    entries = [
        pick(scope, entry.size, unused, 0.12) if isinstance(entry, Pick) else entry
        for entry in part.entries
    ]
    return dataclasses.replace(part, entries=tuple(entries))


def find(scope, shape, wanted):
    """A part of an existing variable for which `wanted` is true, or None."""
    candidates = [v for v in scope.variables if wanted(v) and holds(v.shape, shape)]
    alike = [v for v in candidates if v.shape[len(v.shape) - len(shape) :] == shape]
    candidates = alike if alike and scope.chance(0.6) else candidates
    return locate(scope, scope.recent(candidates), shape) if candidates else None


def spell(scope, part, lasting=False):
    """As one subscript or as a chain of views. A `lasting` one may be written or kept."""
    entries = list(part.entries)
    while entries and entries[-1].at == ":":
        entries.pop()
    if entries and scope.chance(0.6):
        return f"{part.base}[{', '.join(entry.at for entry in entries)}]{part.suffix}"
    text, axis = part.base, 0
    for entry in entries:
        if entry.at != ":":
            text += scope.pick(spellings(entry, axis, lasting))
        axis += isinstance(entry, Span)
    return text + part.suffix


def spellings(entry, axis, lasting):
    options = {f"[{':, ' * axis}{entry.at}]": 6}
    # PyTorch forbids writing to one of several views that a single op returned.
    one_of_several = not lasting and entry.size <= 12
    if isinstance(entry, Span):
        options[f".narrow({axis}, {entry.start}, {entry.length})"] = 2 * (entry.step == 1)
    elif not entry.is_tensor:
        options[f".select({axis}, {entry.at})"] = 1
        options[f".unbind({axis})[{entry.at}]"] = 0.5 * one_of_several
        options[f".split(1, {axis})[{entry.at}].squeeze({axis})"] = 0.3 * one_of_several
    return options


def read(scope, shape, dtype, exact=False, lasting=False):
    """The text of a view, and its memory."""

    def wanted(variable):
        return variable.dtype == dtype and (variable.memory.exact or not exact)

    is_new = scope.chance(0.5 / max(1, len(scope.arguments) - 2))
    part = None if is_new else find(scope, shape, wanted)
    if part is None:
        source = argument(scope, holding(scope, shape), dtype, not exact and scope.chance(0.15))
        part = locate(scope, source, shape)
    part.variable.read = True
    return spell(scope, part, lasting), part.variable.memory
