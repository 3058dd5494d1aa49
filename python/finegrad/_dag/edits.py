"""Makes a DagNet's parameters, and moves them to another wiring."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version
from torch.optim import Optimizer

from finegrad._dag import optimizers
from finegrad._dag.optimizers import moved
from finegrad._native import Wiring

if TYPE_CHECKING:
    from finegrad._dag.module import DagNet

Values = Tensor | Sequence[float] | float
WIRING_KEYS = ("wiring_sizes", "wiring_edges", "wiring_functions", "wiring_response")


class Origins(NamedTuple):
    """For each edge and each unit after an edit, its position before; -1 if it is new."""

    edges: Tensor
    units: Tensor


def whole(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: expected an integer for {name}, got {value!r}.")
    if abs(number := operator.index(value)) >> 62:
        raise ValueError(f"{op}: {name} is out of range, at {number}.")
    return number


def plain(given: Any) -> Any:
    """A tensor in place of an array of numbers."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        dtype = np.int64 if given.dtype.kind in "iu" else given.dtype.type
        return torch.tensor(given.astype(dtype), device="cpu")
    return given


def listed(given: Any) -> Any:
    return given.tolist() if isinstance(given, Tensor | np.ndarray) else given


def _values(op: str, name: str, given: Values, count: int, like: Tensor) -> Tensor:
    try:
        values = torch.as_tensor(plain(given), dtype=like.dtype, device=like.device).detach()
    except (TypeError, ValueError):
        raise TypeError(
            f"{op}: expected a number, a sequence of numbers or a tensor for {name}, "
            f"got {given!r:.60}."
        ) from None
    if values.shape not in ((), (count,)):
        raise ValueError(f"{op}: expected one {name} or {count}, got shape {list(values.shape)}.")
    return values.expand(count).clone()


def draw_weights(wiring: Wiring, like: Tensor) -> Tensor:
    spreads = wiring.initial_spreads().to(like.dtype).to(like.device)
    return torch.randn_like(spreads) * spreads


def parameters(
    wiring: Wiring,
    weight: Values | None,
    bias: Values | None,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """A tensor given as `weight` supplies the dtype and the device that are not."""
    if isinstance(weight, Tensor):
        device = weight.device if device is None else device
        dtype = weight.dtype if dtype is None and weight.is_floating_point() else dtype
    like = torch.empty(0, device=device, dtype=dtype)
    if not like.is_floating_point():
        raise TypeError(f"DagNet: expected a floating-point dtype, got {dtype}.")
    weight = draw_weights(wiring, like) if weight is None else weight
    return (
        nn.Parameter(_values("DagNet", "weight", weight, wiring.n_edges, like)),
        nn.Parameter(
            _values("DagNet", "bias", 0.0 if bias is None else bias, wiring.n_units, like)
        ),
    )


def _as_mask(op: str, given: Any, count: int) -> Tensor | None:
    if (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(v, bool | np.bool_) for v in given)
    ):
        given = torch.tensor([bool(flag) for flag in given], device="cpu")
    if not isinstance(given, Tensor) or given.dtype != torch.bool:
        return None
    if given.shape != (count,):
        raise ValueError(f"{op}: expected a mask of shape [{count}], got {list(given.shape)}.")
    return given.cpu()


def chosen_edges(wiring: Wiring, edges: Any) -> Any:
    mask = _as_mask("remove_edges", edges := plain(edges), wiring.n_edges)
    if mask is not None:
        return wiring.edges()[mask]
    if _is_flat(edges):
        raise ValueError(
            "remove_edges: expected a bool mask, or [E, 2] edges of two integers each, got a flat "
            "sequence. Pass [(source, target)] for one edge, or net.edges[positions]."
        )
    return edges


def _is_flat(given: Any) -> bool:
    if isinstance(given, Tensor):
        return given.dim() == 1 and len(given) > 0
    return isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Integral)


def chosen_units(wiring: Wiring, units: Any) -> list[int]:
    mask = _as_mask("remove_units", units := plain(units), wiring.n_units)
    units = listed(units if mask is None else mask.nonzero()[:, 0])
    units = units if isinstance(units, Iterable) else [units]
    return [whole("remove_units", "a unit", unit) for unit in units]


def _refuse_gradient(_: Any) -> None:
    raise RuntimeError(
        "DagNet: its wiring was changed between a forward pass and this backward pass, so the "
        "gradient would go to the wrong edges or units. Edit it after backward()."
    )


def _renew_accumulator(parameter: Tensor) -> None:
    """A live graph keeps the node that accumulates gradients in the old order."""
    if parameter.requires_grad and not parameter.is_inference():
        get_gradient_edge(parameter).node.register_prehook(_refuse_gradient)
    # PyTorch makes another only when the dtype changes.
    other = torch.float16 if parameter.dtype == torch.float32 else torch.float32
    parameter.data = parameter.new_empty(0, dtype=other)


def _replace(parameter: Tensor, values: Tensor, grad: Tensor | None) -> None:
    """It stays the same object, which optimizers hold, and an inference tensor only if it was."""
    with torch.inference_mode(parameter.is_inference()):
        values = values.clone()
        parameter.grad = None
        if values.shape != parameter.shape:
            _renew_accumulator(parameter)
        parameter.data = values
        parameter.grad = grad
        increment_version(parameter)


def _own_parameters(op: str, net: DagNet) -> tuple[Tensor, Tensor]:
    if not isinstance(net.weight, nn.Parameter) or not isinstance(net.bias, nn.Parameter):
        raise TypeError(
            f"{op}: expected weight and bias to be parameters, but one is computed. "
            "Remove its parametrization or pruning first."
        )
    return net.weight, net.bias


@torch.inference_mode(False)
def apply(
    op: str,
    net: DagNet,
    edit: tuple[Wiring, Tensor, Tensor],
    optimizer: Optimizer | None,
    weight: Values = 0.0,
    bias: Values = 0.0,
) -> Origins:
    """All that can fail comes before the first change."""
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"{op}: expected a torch.optim optimizer, got {type(optimizer).__name__}.")
    wiring, *both = edit
    changes = []
    for name, parameter, origins, given in zip(
        ("weight", "bias"), _own_parameters(op, net), both, (weight, bias), strict=True
    ):
        new = _values(op, name, given, int((origins < 0).sum()), parameter)
        grad = None if parameter.grad is None else moved(parameter.grad, origins)
        changes.append((parameter, origins, moved(parameter, origins, new), grad))
    for parameter, origins, values, grad in changes:
        optimizers.note_edit(parameter, origins, optimizer)
        _replace(parameter, values, grad)
    if optimizer is not None:
        optimizers.catch_up(optimizer)
    if net.labels is not None:
        net.labels = tuple(None if old < 0 else net.labels[old] for old in both[1].tolist())
    net._wiring = wiring
    return Origins(*both)


def wiring_entry(key: str) -> property:
    """`functional_call` sets each entry of a state_dict as an attribute, and cannot rewire."""

    def get(net: DagNet) -> Tensor:
        return net._wiring.state()[key]

    def check(net: DagNet, value: Tensor) -> None:
        if not torch.equal(value.cpu(), get(net)):
            raise ValueError(f"DagNet: expected its own {key}. Use load_state_dict to rewire it.")

    return property(get, check)


def load_wiring(
    net: DagNet, state: dict[str, Any], prefix: str, missing: list[str]
) -> dict[str, Any]:
    """Give `net` the wiring in `state`, and parameters of its sizes. Returns the other entries."""
    own = {key: state[prefix + key] for key in WIRING_KEYS if prefix + key in state}
    rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in own}
    if not own:
        missing += [prefix + key for key in WIRING_KEYS]
        return rest
    wiring = net._wiring.load(own)
    if wiring is net._wiring:
        return rest
    sizes = {"weight": wiring.n_edges, "bias": wiring.n_units}
    for name, size in sizes.items():
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or value.shape != (size,):
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no such tensor"
            raise ValueError(
                f"load_state_dict: expected a {name} of shape [{size}] with this wiring, got {got}."
            )
    for parameter, size in zip(
        _own_parameters("load_state_dict", net), sizes.values(), strict=True
    ):
        optimizers.forget_edits(parameter)
        _replace(parameter, parameter.new_zeros(size), None)
    net._wiring, net.labels = wiring, None
    return rest
