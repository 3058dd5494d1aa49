"""Makes optimizers' state follow a DagNet's edits.

The optimizer that an edit is given follows at once. Any other cannot, because its owner may be
about to move the state by hand. It follows at its next step, where the state is still as it was.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, Rprop
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Lag(NamedTuple):
    """A copy of a tensor of the state, and where its entries belong by now."""

    before: Tensor
    origins: Tensor


# For each optimizer that has stepped, by parameter and then by the state's key.
_lags: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, dict[str, Lag]]]
_lags = weakref.WeakKeyDictionary()


def moved(old: Tensor, origins: Tensor, new: Tensor | float = 0) -> Tensor:
    origins = origins.to(old.device)
    result = torch.cat([old.detach(), old.new_zeros(1)])[origins]
    result[origins < 0] = new
    return result


@functools.cache
def watch() -> None:
    """From now on, learn of each optimizer when it steps."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _lags.setdefault(optimizer, {}):
        catch_up(optimizer)


def _group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    return next((g for g in optimizer.param_groups if any(p is parameter for p in g["params"])), {})


def _is_as_it_was(value: Any, before: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != before.shape:
        return False
    return torch.allclose(value, before.to(value), rtol=0, atol=0, equal_nan=True)


def note_edit(parameter: Tensor, origins: Tensor, given: Optimizer | None) -> None:
    """`parameter` is about to be rearranged by `origins`."""
    if given is not None:
        _lags.setdefault(given, {})
    for optimizer, lags in list(_lags.items()):
        if isinstance(optimizer, LBFGS) and _group_of(optimizer, parameter):
            _forget_history(optimizer)
        earlier, now = lags.pop(parameter, {}), {}
        for key, value in optimizer.state.get(parameter, {}).items():
            if key in earlier and _is_as_it_was(value, earlier[key].before):
                now[key] = Lag(earlier[key].before, moved(earlier[key].origins, origins, -1))
            elif isinstance(value, Tensor) and value.shape == parameter.shape:
                now[key] = Lag(value.clone(), origins.clone())
        if now:
            lags[parameter] = now


def forget_edits(parameter: Tensor) -> None:
    """A wiring that is loaded does not descend from the edited one."""
    for lags in list(_lags.values()):
        lags.pop(parameter, None)


@torch.inference_mode(False)
def catch_up(optimizer: Optimizer) -> None:
    """New entries start as the optimizer would start them."""
    lags = _lags[optimizer]
    while lags:
        parameter, by_key = lags.popitem()
        group, state = _group_of(optimizer, parameter), optimizer.state.get(parameter, {})
        first = {"sum": group.get("initial_accumulator_value", 0.0)}
        if isinstance(optimizer, Rprop):
            first["step_size"] = group.get("lr")
        for key, lag in by_key.items():
            if _is_as_it_was(state.get(key), lag.before):
                state[key] = moved(state[key], lag.origins, first.get(key, 0.0))


def _forget_history(optimizer: Any) -> None:
    """L-BFGS keeps vectors over all parameters, and their length."""
    optimizer.state.clear()
    optimizer._numel_cache = None
