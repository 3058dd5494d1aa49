"""The values that split passes take and give, as flat lists and as their callers see them."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from finegrad import _torch

# None for the usual ones, which need no pytree: one tensor as a result, and flat arguments.
Structure = pytree.TreeSpec | None
# The shape, dtype and device of an output; None for one that is not a tensor.
Kind = tuple[torch.Size, torch.dtype, torch.device] | None


class SavedTensor(NamedTuple):
    """Memory that is kept for a backward pass."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


def saved_tensors(rows: list[Any]) -> list[SavedTensor]:
    return [SavedTensor(*row) for row in rows]


def total(tensors: list[SavedTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def table(tensors: list[SavedTensor]) -> str:
    lines = [f"Saved: {total(tensors):,} bytes"]
    for (name, shape, dtype, nbytes), count in Counter(tensors).items():
        kind = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
        times = f", {count} times" if count > 1 else ""
        lines.append(f"  {name}: {kind}, {nbytes:,} bytes{times}")
    return "\n".join(lines)


def has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def without_history(result: Any, outputs: list[Any], structure: Structure) -> Any:
    if structure is None:
        return result.detach()
    detached = [out.detach() if has_history(out) else out for out in outputs]
    return pytree.tree_unflatten(detached, structure)


def by_argument(gradients: list[Any], structure: pytree.TreeSpec) -> Any:
    return pytree.tree_unflatten(gradients, structure)


def _new_leaf(value: Any) -> Any:
    return value.detach().requires_grad_() if has_history(value) else value


def flatten(result: Any) -> tuple[list[Any], Structure, list[Kind]]:
    outputs, structure = pytree.tree_flatten(result)
    kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in outputs]
    return outputs, structure, kinds


def cut(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Structure, tuple[Any, ...], dict[str, Any]]:
    """The call's leaves, their structure, and the call with new ones where a gradient ends."""
    leaves, values = [], []
    for value in (*args, *kwargs.values()):
        old, structure = pytree.tree_flatten(value)
        new = [_new_leaf(leaf) for leaf in old]
        leaves += new
        is_same = all(a is b for a, b in zip(old, new, strict=True))
        values.append(value if is_same else pytree.tree_unflatten(new, structure))
    named = dict(zip(kwargs, values[len(args) :], strict=True))
    return leaves, pytree.tree_structure(values), tuple(values[: len(args)]), named


def argument_names(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    """One for each leaf of the call."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # PyTorch's own functions have no signature
        known = []
    names = itertools.chain(known, (f"x{i}" for i in itertools.count(len(known))))
    return [
        name + pytree.keystr(path)
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
        for path, _ in pytree.tree_leaves_with_path(value)
    ]


def seeds_for(
    step: str, grad_out: tuple[Any, ...], structure: Structure, kinds: list[Kind]
) -> list[Tensor | None]:
    """A gradient or None for each output."""
    if not grad_out:
        kind = kinds[0] if len(kinds) == 1 else None
        if kind is None or kind[0].numel() != 1:
            raise TypeError(f"{step}: expected a gradient, as the result is not one number.")
        return [torch.ones(kind[0], dtype=kind[1], device=kind[2])]
    given = grad_out[0] if len(grad_out) == 1 else grad_out
    seeds = _up_to(step, structure or pytree.tree_structure(0), given)
    return [_fitted(step, i, seed, kinds[i]) for i, seed in enumerate(seeds)]


def _up_to(step: str, structure: pytree.TreeSpec, given: Any) -> list[Any]:
    """The leaves of `given`, in which None may stand for any part, and a list for a tuple."""
    if given is None:
        return [None] * structure.num_leaves
    if structure.is_leaf():
        return list(given) if isinstance(given, (tuple, list)) and len(given) == 1 else [given]
    children = structure.children()
    model = pytree.tree_unflatten(range(structure.num_leaves), structure)
    if isinstance(model, dict) and isinstance(given, dict) and given.keys() <= model.keys():
        parts = [given.get(key) for key in model]
    elif isinstance(given, (tuple, list)) and len(given) == len(children):
        parts = list(given)
    elif len(children) == 1 and isinstance(given, Tensor):
        parts = [given]
    else:
        shown = pytree.tree_unflatten(["gradient"] * structure.num_leaves, structure)
        raise ValueError(f"{step}: expected gradients like the result, {shown}, or None for some.")
    return [leaf for pair in zip(children, parts, strict=True) for leaf in _up_to(step, *pair)]


def _fitted(step: str, position: int, seed: Any, kind: Kind) -> Tensor | None:
    if seed is None:
        return None
    if kind is None:
        raise TypeError(
            f"{step}: output {position} is not a tensor, so its gradient must be None. "
            "Return tensors in tuples, lists or dictionaries."
        )
    if not isinstance(seed, Tensor):
        raise TypeError(f"{step}: expected a tensor or None as a gradient, got {seed!r}.")
    shape, dtype, device = kind
    if seed.shape != shape or seed.device != device:
        raise ValueError(
            f"{step}: expected a gradient of shape {list(shape)} on {device} for output "
            f"{position}, got {list(seed.shape)} on {seed.device}."
        )
    if type(seed) is Tensor and seed.dtype is dtype and not (seed.is_sparse or seed.is_neg()):
        return seed
    return _torch.plain_gradient(seed).to(dtype)
