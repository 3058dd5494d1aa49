"""A DagNet in PyTorch's own ops, a few for each level: for any device, dtype and transform."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from finegrad._native import Wiring

_jit: Any = torch.jit  # PyTorch declares no types for it

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "silu": F.silu,
    "softplus": F.softplus,
    "sin": torch.sin,
    "exp": torch.exp,
    "abs": torch.abs,
    "square": torch.square,
    "cube": lambda z: z**3,
    "clamped": lambda z: z.clamp(-1, 1),
    "hat": lambda z: torch.relu(1 - z.abs()),
    "inv": lambda z: torch.where(z == 0, 0, 1 / torch.where(z == 0, 1, z)),
    "neat_sigmoid": lambda z: torch.sigmoid((5 * z).clamp(-60, 60)),
    "neat_tanh": lambda z: torch.tanh(2.5 * z),
    "neat_sin": lambda z: torch.sin((5 * z).clamp(-60, 60)),
    "neat_gauss": lambda z: torch.exp(-5 * z.clamp(-3.4, 3.4) ** 2),
    "neat_lelu": lambda z: F.leaky_relu(z, 0.005),
    "neat_softplus": lambda z: 0.2 * F.softplus((5 * z).clamp(-60, 60), threshold=40),
    "neat_exp": lambda z: torch.exp(z.clamp(-60, 60)),
    "neat_log": lambda z: torch.log(z.clamp(min=1e-7)),
}


def _pick(terms: Tensor, places: Tensor) -> Tensor:
    return terms.gather(1, places.unsqueeze(1)).squeeze(1)


def _median(terms: Tensor) -> Tensor:
    count = terms.shape[1]
    middle = terms.sort(dim=1, stable=True).values[:, (count - 1) // 2 : count // 2 + 1]
    return torch.where(terms.isnan().any(1), torch.nan, middle.mean(1))


# Each takes [rows, degree, batch].
AGGREGATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda terms: terms.sum(1),
    "product": lambda terms: terms.prod(1),
    "max": lambda terms: _pick(terms, terms.argmax(1)),
    "min": lambda terms: _pick(terms, terms.argmin(1)),
    "maxabs": lambda terms: _pick(terms, terms.abs().argmax(1)),
    "median": _median,
}


class Levels(NamedTuple):
    """The units in the order of evaluation, as rows. `src/finegrad/dag/levels.h` has the scheme."""

    # Rows, links, activation, aggregation, degree or -1 if it varies, and whether it has gains.
    steps: list[tuple[int, int, str, str, int, bool]]
    sources: Tensor  # by link: the row that it reads
    edges: Tensor  # by link
    readers: Tensor  # by link: the place of its own row within its step
    units: Tensor  # by row after the inputs
    results: Tensor  # their rows
    gains: Tensor  # by row after the inputs


_on_devices: weakref.WeakKeyDictionary[Wiring, dict[object, Levels]] = weakref.WeakKeyDictionary()


def _levels(wiring: Wiring, all_units: bool, like: Tensor) -> Levels:
    known = {} if _jit.is_tracing() else _on_devices.setdefault(wiring, {})
    key = all_units, like.device, like.dtype
    if key in known:
        return known[key]
    with torch.inference_mode(False):
        steps, *indices, gains = wiring.levels(all_units)
        tables = [
            *(table.to(like.device) for table in indices),
            gains.to(like.dtype).to(like.device),
        ]
    levels = Levels(steps, *tables)
    # What a transform or a tracer made belongs to it.
    if all(type(t) is Tensor and torch.func.debug_unwrap(t) is t for t in tables):
        known[key] = levels
    return levels


def evaluate(wiring: Wiring, x: Tensor, weight: Tensor, bias: Tensor, all_units: bool) -> Tensor:
    """The operands have been checked. A backward pass keeps a value for each edge and sample."""
    levels = _levels(wiring, all_units, x)
    row_counts = [step[0] for step in levels.steps]
    link_counts = [step[1] for step in levels.steps]
    values = x.unsqueeze(0).flatten(0, -2).t()
    for step, sources, readers, weights, biases, gains in zip(
        levels.steps,
        torch.split(levels.sources, link_counts),
        torch.split(levels.readers, link_counts),
        torch.split(weight.index_select(0, levels.edges).unsqueeze(1), link_counts),
        torch.split(bias.index_select(0, levels.units).unsqueeze(1), row_counts),
        torch.split(levels.gains, row_counts),
        strict=True,
    ):
        count, _, activation, aggregation, degree, has_gains = step
        terms = values.index_select(0, sources) * weights
        if degree >= 0:
            total = AGGREGATIONS[aggregation](terms.reshape(count, degree, terms.shape[1]))
        else:
            total = terms.new_zeros(count, terms.shape[1]).index_add(0, readers, terms)
        total = (total * gains if has_gains else total) + biases
        values = torch.cat([values, ACTIVATIONS[activation](total)])
    results = values.index_select(0, levels.results).t().contiguous()
    return results.reshape(*x.shape[:-1], results.shape[1])
