"""The values that split passes take and give, as flat lists and as their callers see them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegrad._call import pytorch, trees
from finegrad._call.trees import LEAF, Substitution, Tree

# None for the usual ones, which need no tree: one tensor as a result, and flat arguments.
Structure = Tree | None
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
    return structure.filled(detached)


def by_argument(gradients: list[Any], structures: list[Tree]) -> list[Any]:
    rest = iter(gradients)
    return [structure.filled(rest) for structure in structures]


def after_hooks(weight: Tensor, gradient: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.grad(weight.view_as(weight), weight, gradient)[0]


def _new_leaf(value: Any) -> Any:
    if not has_history(value):
        return value
    leaf = value.detach().requires_grad_()
    vars(leaf).update(vars(value) | vars(leaf))
    return leaf


def flatten(result: Any) -> tuple[list[Any], Tree, list[Kind]]:
    outputs: list[Any] = []
    structure = trees.flatten(result, outputs)
    kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in outputs]
    return outputs, structure, kinds


def cut(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], list[Tree], tuple[Any, ...], dict[str, Any], Substitution]:
    """The call's leaves, their structures, and the call with new ones where a gradient ends."""
    leaves, structures, values = [], [], []
    substitution = Substitution()
    for value in (*args, *kwargs.values()):
        old: list[Any] = []
        structure = trees.flatten(value, old)
        new = [_new_leaf(leaf) for leaf in old]
        leaves += new
        structures.append(structure)
        values.append(substitution.apply(value, structure, iter(new)))
    named = dict(zip(kwargs, values[len(args) :], strict=True))
    return leaves, structures, tuple(values[: len(args)]), named, substitution


def argument_names(
    function: Callable[..., Any],
    structures: list[Tree] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[str]:
    """One for each leaf of the call."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # PyTorch's own functions have no signature
        known = []
    names = [*known, *(f"x{i}" for i in range(len(known), len(args)))][: len(args)] + list(kwargs)
    pairs = zip(names, structures or [LEAF] * len(names), strict=True)
    return [name + path for name, structure in pairs for path in structure.paths()]


def seeds_for(
    step: str, grad_out: tuple[Any, ...], structure: Structure, kinds: list[Kind]
) -> list[Tensor | None]:
    """A gradient or None for each output."""
    only = kinds[0] if len(kinds) == 1 else None
    given = grad_out[0] if len(grad_out) == 1 else grad_out or None
    if given is None and only is not None and only[0].numel() == 1:
        return [torch.ones(only[0], dtype=only[1], device=only[2])]
    if not grad_out:
        raise TypeError(f"{step}: expected a gradient, as the result is not one number.")
    seeds = _up_to(step, structure or LEAF, given)
    return [_fitted(step, i, seed, kinds[i]) for i, seed in enumerate(seeds)]


def _up_to(step: str, structure: Tree, given: Any) -> list[Any]:
    """The leaves of `given`, in which None may stand for any part, and a list for any container."""
    if given is None:
        return [None] * structure.size
    is_sequence = isinstance(given, (tuple, list))
    if structure is LEAF:
        return list(given) if type(given) in (tuple, list) and len(given) == 1 else [given]
    children = structure.children
    held = trees.members(given)
    if is_sequence and len(given) == len(children):
        parts = list(given)
    elif not is_sequence and held is not None and held.keys() <= children.keys():
        parts = [held.get(key) for key in children]
    elif len(children) == 1 and isinstance(given, Tensor):
        parts = [given]
    else:
        shown = ", ".join(f"out{path}" for path in structure.paths())
        raise ValueError(f"{step}: expected gradients like the result ({shown}), or None for some.")
    pairs = zip(children.values(), parts, strict=True)
    return [leaf for pair in pairs for leaf in _up_to(step, *pair)]


def _is_plain(value: Any) -> bool:
    """Whether it cannot be meant as a gradient."""
    held = trees.members(value)
    if held is None:
        return value is None or isinstance(value, (int, float, str))
    return all(map(_is_plain, held.values()))


def _fitted(step: str, position: int, seed: Any, kind: Kind) -> Tensor | None:
    if seed is None or (kind is None and _is_plain(seed)):
        return None
    if kind is None:
        raise TypeError(
            f"{step}: output {position} is not a tensor, so its gradient must be None. "
            "Return tensors in tuples, lists, dictionaries or dataclasses."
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
    return pytorch.plain_gradient(seed).to(dtype)
