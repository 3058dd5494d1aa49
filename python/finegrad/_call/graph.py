"""The nodes that join a tape to PyTorch's graph. `python/native/call/graph.h` has the scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from finegrad._call import engine, functions, members, pytorch

Gradients = tuple[Any, ...]
# Takes a row's number, its seeds and whether more rows follow. None if it cannot hold a seed.
Sweep = Callable[[int, Gradients, bool], "Gradients | None"]

# The input of a node whose leaves have all died, so that its outputs still require a gradient.
ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def _plain(sweep: Sweep, row: int, seeds: Gradients, again: bool) -> Any:
    """Also for seeds that are sparse, negated or of a subclass."""
    found = sweep(row, seeds, again)
    if found is None:
        plain = tuple(s if s is None else pytorch.plain_gradient(s).to(s.dtype) for s in seeds)
        found = sweep(row, plain, again)
    return found


def _batched_among(seeds: Gradients) -> Any:
    return next((seed for seed in seeds if seed is not None and engine.is_batched(seed)), None)


def _by_rows(sweep: Sweep, seeds: Gradients, model: Tensor | None, again: bool = False) -> Any:
    """One sweep, or one for each row if the pass is batched as `model` is."""
    if model is None:
        return _plain(sweep, 0, seeds, again)
    split, join = engine.batch_converters(model)
    count = len(split(model))
    columns = [split(s) if s is not None and engine.is_batched(s) else [s] * count for s in seeds]
    rows = []
    with engine.outside_transforms():
        for row, values in enumerate(zip(*columns, strict=True)):
            more = again or row + 1 < count
            if (inner := _batched_among(values)) is None:
                rows.append(_plain(sweep, row, values, more))
            else:
                rows.append(_by_rows(_within(sweep, row), values, inner, more))
    return tuple(None if g[0] is None else join(torch.stack(g)) for g in zip(*rows, strict=True))


def _within(sweep: Sweep, outer: int) -> Sweep:
    return lambda row, seeds, again: sweep(hash((outer, row)), seeds, again)


def _sweep_at_once(node: Any, seeds: Gradients) -> Any:
    sweep = node.graph.sweep
    if found := sweep(node, seeds, False, False):
        return found
    model = _batched_among(seeds)
    is_row = model is not None
    return _by_rows(lambda _row, values, again: sweep(node, values, again, is_row), seeds, model)


def _first_of(node: Any) -> tuple[Any, bool]:
    """The node of the lowest level, and whether the running pass reaches it."""
    first = node
    while first.level > 0:
        first = first.next_functions[0][0]
    return first, first is node or engine.will_run(first)


class _Pass:
    """What a backward pass carries from one level to the next, on the gradient of their token."""

    def __init__(self, node: Any, seeds: Gradients) -> None:
        self.watched = node.graph.watched(node.level, engine.inputs_of_pass())
        self.seeds: list[Gradients] = []
        self.rows: dict[int, Any] = {}
        self.model = _batched_among(seeds) if self.watched else None

    def run(self, node: Any, seeds: Gradients) -> Any:
        if self.watched:
            return self._run_stage(node, seeds)
        self.seeds.append(seeds)
        if node.level > 0:
            return (None,) * node.graph.result_count(node.level - 1)
        return _sweep_at_once(node, tuple(s for given in reversed(self.seeds) for s in given))

    def _run_stage(self, node: Any, seeds: Gradients) -> Any:
        def sweep(row: int, values: Gradients, again: bool) -> Any:
            if row not in self.rows:
                self.rows[row] = node.graph.staged_pass(*_first_of(node), self.watched)
            return self.rows[row].run(node.level, values, again)

        if self.model is None and _batched_among(seeds) is not None:
            raise RuntimeError(
                "backward: expected batched gradients for all or none of the results of a "
                "finegrad.jit call, since one of them is watched. Run one pass for each row."
            )
        return _by_rows(sweep, seeds, self.model)


class Finegrad(Function):
    """The results of one level. `make_node` gives it its methods."""


def apply(node: Any, *seeds: Any) -> Any:
    """The backward of a node, as the engine calls it."""
    graph, level = node.graph, node.level
    if level < graph.top:
        token, seeds = seeds[-1], seeds[:-1]
    elif level > 0 or graph.has_earlier:
        token = None
    else:
        return None, *_sweep_at_once(node, seeds)
    if token is None:
        token = pytorch.empty((), (), torch.float32).zero_()
        vars(token)["backward_pass"] = _Pass(node, seeds)
    gradients = token.backward_pass.run(node, seeds)
    return (None, token, *gradients) if level > 0 else (None, *gradients)


def _note_hooks(node: Any, output: Tensor) -> None:
    node.graph.note_hooks(node.level, output, members.adopt_hooks(node, output))


def make_node(forward: Callable[..., Any]) -> Any:
    """The function that adds a node for the next level of a part of a tape."""
    return functions.define_function(Finegrad, forward, apply, _note_hooks)
