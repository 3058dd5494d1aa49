"""Takes the arguments and results of a call apart into leaves, and puts others there.

PyTorch's pytree does not open dataclasses or subclasses of `dict`, and builds through constructors,
which may refuse a gradient or None where they expect data.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

Members = dict[Any, Any]

_MAPPINGS = (dict, UserDict)
_LISTS = (list, deque)


class Tree(NamedTuple):
    """The structure of a value. It holds none of the leaves."""

    children: dict[Any, Tree]
    size: int
    build: Callable[[list[Any]], Any]
    has_attributes: bool = False

    def filled(self, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        if self is LEAF:
            return next(rest)
        return self.build([child.filled(rest) for child in self.children.values()])

    def paths(self) -> Iterator[str]:
        if self is LEAF:
            yield ""
        for key, child in self.children.items():
            step = f".{key}" if self.has_attributes else f"[{key!r}]"
            yield from (step + path for path in child.paths())


LEAF = Tree({}, 1, operator.itemgetter(0))


def _is_record(value: Any) -> bool:
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_record and not isinstance(value, (type, nn.Module, *_MAPPINGS))


def _is_mutable(value: Any) -> bool:
    return isinstance(value, _MAPPINGS + _LISTS) or _is_record(value)


def members(value: Any) -> Members | None:
    """What it holds, by key, position or attribute. None for a leaf."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, _MAPPINGS):
        return dict(value.items())
    if isinstance(value, (tuple, *_LISTS)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if _is_record(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        found = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
        return found | getattr(value, "__dict__", {})
    if registered := pytree.SUPPORTED_NODES.get(type(value)):
        return dict(enumerate(registered.flatten_fn(value)[0]))
    return None


def member_list(value: Any) -> list[Any] | None:
    """Of a container that keeps them alive; None for anything else."""
    return list((members(value) or {}).values()) if _is_mutable(value) else None


def _refill(holder: Any, new: Members) -> None:
    """Makes a mutable container hold `new`."""
    if isinstance(holder, _LISTS):
        holder.clear()
        holder.extend(new.values())
        return
    is_mapping = isinstance(holder, _MAPPINGS)
    for key in (members(holder) or {}).keys() - new.keys():
        (operator.delitem if is_mapping else object.__delattr__)(holder, key)
    for key, item in new.items():
        (operator.setitem if is_mapping else object.__setattr__)(holder, key, item)


def _copy_with(model: Any, keys: list[Any], items: list[Any]) -> Any:
    made = copy.copy(model)
    if getattr(model, "__dict__", None) is model:  # a dictionary whose keys are its attributes
        made.__dict__ = made
    _refill(made, dict(zip(keys, items, strict=True)))
    return made


def _builder(value: Any, keys: list[Any]) -> Callable[[list[Any]], Any]:
    kind = type(value)
    if kind is list:
        return list
    if isinstance(value, tuple):
        # One that C code defines, such as the result of `max`, has only its constructor.
        return kind if hasattr(kind, "n_fields") else functools.partial(tuple.__new__, kind)
    if _is_mutable(value):
        return functools.partial(_copy_with, _copy_with(value, keys, [None] * len(keys)), keys)
    registered = pytree.SUPPORTED_NODES[kind]
    context = registered.flatten_fn(value)[1]
    return lambda items: registered.unflatten_fn(items, context)


def flatten(value: Any, leaves: list[Any], outer: tuple[int, ...] = ()) -> Tree:
    """Adds its leaves to `leaves`. A container without tensors is one, as is one inside itself."""
    held = ({} if id(value) in outer else members(value)) or {}
    first, outer = len(leaves), (*outer, id(value))
    children = {key: flatten(item, leaves, outer) for key, item in held.items()}
    if not any(isinstance(leaf, Tensor) for leaf in leaves[first:]):
        leaves[first:] = [value]
        return LEAF
    has_attributes = hasattr(type(value), "_fields") or _is_record(value)
    return Tree(children, len(leaves) - first, _builder(value, list(held)), has_attributes)


class Substitution:
    """Values with other leaves. What is done to the copies of containers can be passed back."""

    def __init__(self) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}  # with what stands in for each
        self._copies: list[tuple[Any, Members]] = []  # with what each held at first

    def apply(self, value: Any, tree: Tree, leaves: Iterator[Any]) -> Any:
        """Only the containers on the way to a new leaf are copied."""
        if tree is LEAF:
            made = next(leaves)
        else:
            old = members(value) or {}
            new = {key: self.apply(old[key], child, leaves) for key, child in tree.children.items()}
            if _are_same(old, new):
                return value
            made = tree.build(list(new.values()))
            if _is_mutable(value):
                self._copies.append((made, new))
        self._originals[id(made)] = value, made
        return made

    def pass_back(self) -> None:
        for made, at_first in self._copies:
            now = members(made) or {}
            if not _are_same(at_first, now):
                _refill(self._original(made), {k: self._original(v) for k, v in now.items()})

    def _original(self, value: Any) -> Any:
        return self._originals.get(id(value), (value,))[0]


def _are_same(a: Members, b: Members) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))
