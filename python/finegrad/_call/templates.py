"""The arguments or the result of an op, with holes in the places of its tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch


@dataclasses.dataclass(slots=True)
class Hole:
    position: int


def map_leaves(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `leaf` applied to everything else in them."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(item, leaf) for item in value])
    if kind is dict:
        return {key: map_leaves(item, leaf) for key, item in value.items()} if value else {}
    if kind is slice:
        return slice(*map_leaves((value.start, value.stop, value.step), leaf))
    if issubclass(kind, tuple) and kind is not torch.Size:
        return getattr(kind, "_make", kind)([map_leaves(item, leaf) for item in value])
    return leaf(value)


def hollow(value: Any) -> tuple[Any, list[Any], list[Any]]:
    """`value` with holes for its tensors, those tensors, each once, and all else that it holds."""
    holes: dict[int, Hole] = {}
    tensors: list[Any] = []
    others: list[Any] = []

    def replace(item: Any) -> Any:
        if not hasattr(item, "__torch_function__") or isinstance(item, type):
            others.append(item)
            return item
        if id(item) not in holes:
            holes[id(item)] = Hole(len(tensors))
            tensors.append(item)
        return holes[id(item)]

    return map_leaves(value, replace), tensors, others


def fill(template: Any, tensors: Sequence[Any]) -> Any:
    return map_leaves(template, lambda item: tensors[item.position] if type(item) is Hole else item)


def hole_positions(template: Any) -> list[int]:
    if template is None:
        return []
    return sorted({item.position for item in hollow(template)[2] if type(item) is Hole})


def is_flat(template: Any, count: int) -> bool:
    """Whether it is a tensor, or `count` different ones in a sequence that its type can rebuild."""
    if type(template) is Hole:
        return True
    is_sequence = isinstance(template, (tuple, list)) and not hasattr(template, "_make")
    return is_sequence and 0 < len(template) == count and all(type(t) is Hole for t in template)
