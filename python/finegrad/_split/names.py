"""Names for the tensors that a module or a function uses, from where it finds them."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

# One step from an object to another: `container[key] is value`.
Link = tuple[Any, Any, Any]
# What an object holds under a name, which is empty if it adds nothing to the holder's.
Member = tuple[str, Any, tuple[Link, ...]]

_MOST_OBJECTS = 200_000


class Found(NamedTuple):
    tensors: list[Tensor]
    names: list[str]
    links: list[Link] | None
    """The names hold for as long as these do. None if they depend on the call."""
    order: list[int]
    """Of the positions, as in `named_parameters`."""


def find_names(
    function: Callable[..., Any],
    tensors: list[Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Found:
    """A module's parameters have the names of `named_parameters`, and other tensors are alike."""
    missing = {id(tensor) for tensor in tensors}
    names, links = _search(function, missing)
    is_lasting = not missing
    names |= _search({f"args.{i}": value for i, value in enumerate(args)} | kwargs, missing)[0]
    distinct = _distinct([names.get(id(tensor), "tensor") for tensor in tensors])
    ranks = {key: rank for rank, key in enumerate(names)}
    order = sorted(range(len(tensors)), key=lambda i: ranks.get(id(tensors[i]), len(ranks)))
    return Found(tensors, distinct, links if is_lasting else None, order)


def _distinct(names: list[str]) -> list[str]:
    counts: dict[str, int] = {}
    distinct = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        distinct.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return distinct


def _search(root: Any, missing: set[int]) -> tuple[dict[int, str], list[Link]]:
    """The nearest names of the tensors in `missing`, which lose their place there."""
    names: dict[int, str] = {}
    links: dict[tuple[int, Any], Link] = {}
    waiting: deque[Member] = deque([("", root, ())])
    seen = {id(root)}
    while missing and waiting and len(seen) < _MOST_OBJECTS:
        path, holder, chain = waiting.popleft()
        if id(holder) in missing:
            missing.remove(id(holder))
            names[id(holder)] = path
            links.update(((id(link[0]), link[1]), link) for link in chain)
        for name, value, steps in _members(holder):
            if id(value) not in seen:
                seen.add(id(value))
                waiting.append((".".join(filter(None, (path, name))), value, chain + steps))
    return names, list(links.values())


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, _key: object) -> Any:
        return self._cell.cell_contents


def _items(container: Any, keys: Any) -> Iterator[Member]:
    return ((str(key), container[key], ((container, key, container[key]),)) for key in keys)


def _members(holder: Any) -> Iterator[Member]:
    if isinstance(holder, (Tensor, type, types.ModuleType)):
        return
    if isinstance(holder, nn.Module):
        yield from _registered(holder)
    if isinstance(holder, dict):
        yield from _items(holder, list(holder))
    elif isinstance(holder, (list, tuple)):
        yield from _items(holder, range(len(holder)))
    elif isinstance(holder, types.MethodType):
        yield from (("", holder.__self__, ()), ("", holder.__func__, ()))
    elif isinstance(holder, functools.partial):
        yield from (("", holder.func, ()), ("", holder.keywords, ()), ("args", holder.args, ()))
    elif isinstance(holder, types.FunctionType):
        yield from _variables(holder)
    elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
        for name, value, steps in _items(attributes, list(attributes)):
            yield "" if name in ("__wrapped__", "_modules") else name, value, steps


def _registered(module: nn.Module) -> Iterator[Member]:
    """Its parameters and buffers at any depth, in PyTorch's order."""
    for kind, tensors in (
        ("_parameters", module.named_parameters()),
        ("_buffers", module.named_buffers()),
    ):
        for name, _ in tensors:
            *parents, last = name.split(".")
            holder: Any = module
            steps: tuple[Link, ...] = ()
            for table, key in (*(("_modules", parent) for parent in parents), (kind, last)):
                entries = vars(holder)[table]
                steps += (vars(holder), table, entries), (entries, key, entries[key])
                holder = entries[key]
            yield name, holder, steps


def _variables(function: types.FunctionType) -> Iterator[Member]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents, ((_Cell(cell), None, cell.cell_contents),)
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    yield "", defaults | (function.__kwdefaults__ or {}), ()
    scope = function.__globals__
    yield from _items(scope, [name for name in _names_in(code) if name in scope])


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
