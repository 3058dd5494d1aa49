"""Copies a listing into an fx graph, statement by statement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from finegrad._export.fallback import add_operation
from finegrad._export.listing import DEVICE, Listing, Name, Refusal, Statement, find
from finegrad._export.module import Draft, runtime

__all__ = ["Refusal", "add_listing", "program_module"]


def add_listing(
    draft: Draft, listing: Listing, get_input: Callable[[int], Any], with_places: bool = True
) -> tuple[Any, ...]:
    """Returns its results."""
    made: list[Any] = []

    def resolve(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(resolve, value))
        if type(value) is Name:
            return draft.device if value is DEVICE else made[value.number]
        return value

    for statement in listing.statements:
        draft.place = statement.place if with_places else ""
        if statement.kind == "input":
            made.append(get_input(statement.number))
        else:
            kwargs = {name: resolve(value) for name, value in statement.kwargs.items()}
            made.append(_add_statement(draft, statement, resolve(statement.args), kwargs))
    draft.place = ""
    results: tuple[Any, ...] = resolve(listing.results)
    return results


def _add_statement(
    draft: Draft, statement: Statement, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    kind, target = statement.kind, statement.target
    if kind == "call":
        if isinstance(args[0], list):  # what `add_operation` gave
            return args[0][args[1]]
        return draft.call(target[1:] if target[0] == "." else find(target), *args, **kwargs)
    if kind == "check":
        where = f" at {statement.place.rpartition('/')[2]}" if draft.place else ""
        return draft.require_tensor(args[0], f"export: {target}{where}")
    if kind == "table":
        data, shape, dtype = statement.detail
        table = torch.frombuffer(data, dtype=dtype).reshape(shape).clone()
        return draft.on_device(draft.attribute("table", table))
    if kind == "routine":
        return add_operation(draft, statement.detail, statement.number, *args)
    values, _, saved = args
    count = len(values) + len(saved)
    graphs = [_backward_module(listing, count) for listing in statement.detail.values()]
    module = runtime()["WithBackward"](statement.detail.keys(), graphs)
    return draft.call_module("with_backward", module, *args)


def _backward_module(listing: Listing, count: int) -> fx.GraphModule:
    draft = Draft()
    inputs = [draft.argument(f"input_{i}") for i in range(count)]
    draft.anchor = lambda: inputs[0]
    # A trace does not know which line a built-in derivative is for.
    return draft.finish(add_listing(draft, listing, inputs.__getitem__, with_places=False))


def program_module(listing: Listing, count: int) -> fx.GraphModule:
    """As `exported_module` describes it, for a program with `count` input bases."""
    draft = Draft()
    anchor = draft.argument("anchor")
    inputs = [draft.argument(f"base_{i}") for i in range(count)]
    draft.anchor = lambda: anchor
    return draft.finish(add_listing(draft, listing, inputs.__getitem__))
