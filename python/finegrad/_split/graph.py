"""The two halves of a backward pass through PyTorch's own graph.

This serves a call that finegrad leaves to PyTorch, in whole or in part. A node is early if an
argument lies behind it. An early node is postponed if it computes its gradients apart, and has
weights behind it that nothing else leads to: the first half only notes its gradient, and the second
runs it again for those weights.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from finegrad._split.values import has_history

Node = Any
Gradients = tuple[list[Tensor | None], list[Tensor | None]]

_SEPARABLE = re.compile(r"(Convolution|Linear|Mm|Addmm|Bmm|Baddbmm|Mv|Addmv|Mul|Div)Backward0")
_SAVED = "_raw_saved_"


class Graph:
    """Each pass gives the gradients of the arguments, and those of the weights."""

    def __init__(self, outputs: list[Any], arguments: list[Any]) -> None:
        self._roots = [get_gradient_edge(x) if has_history(x) else None for x in outputs]
        # One that is no leaf required no gradient, until the body wrote to it.
        self._arguments = [x if has_history(x) and x.is_leaf else None for x in arguments]
        self._nodes = _operands_first([root.node for root in self._roots if root is not None])
        passed = {id(argument) for argument in arguments}
        leaves = [node.variable for node in self._nodes if _is_leaf(node)]
        self.weights: list[Tensor] = [leaf for leaf in leaves if id(leaf) not in passed]
        self._early: set[Node] = set()
        for node in self._nodes:
            is_argument = _is_leaf(node) and id(node.variable) in passed
            if is_argument or not self._early.isdisjoint(_operands(node)):
                self._early.add(node)
        self._found: dict[int, Tensor | None] = {}
        # What the second half runs: from where, with which gradients, and for which weights.
        self._waiting: list[tuple[list[Any], list[Tensor], list[Tensor]]] = []

    def backward(self, seeds: list[Tensor | None]) -> Gradients:
        self._run(*self._start(seeds), self._inputs() + self.weights)
        return self._take(self._arguments), self._take(self.weights)

    def backward_input(self, seeds: list[Tensor | None]) -> Gradients:
        roots, given = self._start(seeds)
        if not self._early:
            self._waiting = [(roots, given, self.weights)]
            return self._take(self._arguments), []
        owners = self._find_owners()
        later: dict[Node, list[Tensor]] = {}
        for node, owner in owners.items():
            if _is_leaf(node):
                later.setdefault(owner, []).append(node.variable)
        postponed = {id(weight) for weights in later.values() for weight in weights}
        now = [weight for weight in self.weights if id(weight) not in postponed]
        hooks = [
            node.register_prehook(functools.partial(self._postpone, node, weights))
            for node, weights in later.items()
        ]
        try:
            self._run(roots, given, self._inputs() + now, retain_graph=bool(later))
        finally:
            for hook in hooks:
                hook.remove()
        for [root], given, _ in self._waiting:
            # A hook on the node's result would change its gradient once more.
            root.node.register_prehook(lambda _, noted=tuple(given): noted)
        if later:
            _free(node for node in self._nodes if node not in later and node not in owners)
        self._nodes, self._roots, self._early = [*later, *owners], [], set()
        gradients = self._take(self._arguments)
        self._arguments = []
        return gradients, []

    def backward_weight(self, _seeds: tuple[()]) -> Gradients:
        while self._waiting:
            self._run(*self._waiting.pop())
        return [], self._take(self.weights)

    def tensors(self) -> list[tuple[str, tuple[int, ...], torch.dtype, int]]:
        held = [
            (f"saved by {node.name()}", saved.data)
            for node in self._nodes
            for saved in _saved_by(node)
        ]
        held += [("gradient", g) for _, given, _ in self._waiting for g in given]
        held += [("gradient of a weight", g) for g in self._found.values()]
        seen = {weight.untyped_storage() for weight in self.weights if _is_dense(weight)}
        found = []
        for name, tensor in held:
            if _is_dense(tensor) and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                found.append((name, tuple(tensor.shape), tensor.dtype, storage.nbytes()))
        return found

    def describe(self, argument_names: list[str], weight_names: list[str]) -> str:
        """The three programs, with a line for each node."""
        leaves = zip(self._arguments + self.weights, argument_names + weight_names, strict=True)
        given = {id(leaf): name for leaf, name in leaves}
        inner = [node for node in self._nodes if not _is_leaf(node)]
        names = {node: given[id(node.variable)] for node in self._nodes if _is_leaf(node)}
        names.update((node, f"t{i}") for i, node in enumerate(inner, 1))
        owners = self._find_owners()
        forward, halves = [], (list[str](), list[str]())
        for node in inner:
            op = re.sub(r"Backward\d*$", "", node.name())
            forward.append(f"{names[node]} = {op}({', '.join(names[x] for x in _operands(node))})")
            for is_late, lines in enumerate(halves):
                half = [x for x in _operands(node) if (x in owners or not self._early) == is_late]
                if targets := ", ".join(f"grad({names[x]})" for x in half):
                    lines.append(f"{targets} += {node.name()}(grad({names[node]}))")
        programs = {
            f"forward({', '.join(argument_names)})": forward,
            "backward_input(grad_out)": halves[0][::-1],
            "backward_weight()": halves[1][::-1],
        }
        return "\n".join("\n    ".join([f"{head}:", *lines]) for head, lines in programs.items())

    def _inputs(self) -> list[Tensor]:
        return [argument for argument in self._arguments if argument is not None]

    def _start(self, seeds: list[Tensor | None]) -> tuple[list[Any], list[Tensor]]:
        """PyTorch may hand a seed on as a gradient, so it gets copies."""
        pairs = zip(self._roots, seeds, strict=True)
        used = [(root, seed) for root, seed in pairs if root is not None and seed is not None]
        return [root for root, _ in used], [seed.detach().clone() for _, seed in used]

    def _find_owners(self) -> dict[Node, Node]:
        """For each node that is left to the second half, the postponed one that leads to it."""
        owners: dict[Node, Node] = {root.node: None for root in self._roots if root is not None}
        sharing = {None}
        for node in reversed(self._nodes):
            if node in self._early:
                owner = node if _SEPARABLE.fullmatch(node.name()) else None
            else:
                owner = owners[node]
            if owner is not None and _is_recomputed(node):
                sharing.add(owner)
            for operand in _operands(node):
                if operand not in self._early and owners.setdefault(operand, owner) is not owner:
                    sharing.update((owner, owners[operand]))
        return {node: owner for node, owner in owners.items() if owner not in sharing}

    def _postpone(self, node: Node, weights: list[Tensor], gradients: tuple[Any, ...]) -> None:
        if gradients[0] is not None:
            self._waiting.append(([GradientEdge(node, 0)], [gradients[0]], weights))

    def _run(
        self,
        roots: list[Any],
        seeds: list[Tensor],
        leaves: list[Tensor],
        retain_graph: bool = False,
    ) -> None:
        if roots and leaves:
            found = torch.autograd.grad(roots, leaves, seeds, retain_graph, allow_unused=True)
            self._found.update(zip(map(id, leaves), found, strict=True))

    def _take(self, leaves: list[Any]) -> list[Tensor | None]:
        """The caller may write to a gradient, so one that is in use elsewhere is copied."""
        found = [self._found.pop(id(leaf), None) for leaf in leaves]
        held = [*self._found.values(), *(g for _, given, _ in self._waiting for g in given)]
        in_use = {g.untyped_storage() for g in held if _is_dense(g)}
        for i, gradient in enumerate(found):
            if not _is_dense(gradient):
                continue
            if gradient.untyped_storage() in in_use or 0 in gradient.stride():
                found[i] = gradient.clone()
            in_use.add(gradient.untyped_storage())
        return found


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_leaf(node: Node) -> bool:
    return bool(node.name() == "torch::autograd::AccumulateGrad")


def _operands(node: Node) -> list[Node]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _operands_first(roots: list[Node]) -> list[Node]:
    order, seen = [], set()
    stack = [(root, False) for root in roots]
    while stack:
        node, is_done = stack.pop()
        if is_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(_operands(node))]
    return order


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_SAVED)]


def _saved_by(node: Node) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        saved = getattr(node, name)
        yield from saved if isinstance(saved, tuple) else (saved,)


def _is_recomputed(node: Node) -> bool:
    """A checkpoint runs its forward again for each pass through one of its nodes."""
    homes = (getattr(saved.unpack_hook, "__module__", None) for saved in _saved_by(node))
    return "torch.utils.checkpoint" in homes


def _free(nodes: Iterator[Node]) -> None:
    """A hook packs a saved tensor at once, and these pack it into nothing."""
    for node in nodes:
        for saved in _saved_by(node):
            if isinstance(saved.data, Tensor) and saved.unpack_hook is None:
                saved.register_hooks(lambda _: None, _refuse)


def _refuse(_packed: None) -> Tensor:
    raise RuntimeError("backward: split's backward_input has freed what this graph saved.")
