"""The ops that finegrad left to PyTorch, as calls in an fx graph."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from finegrad._call.encoding import WIDER, Sparse
from finegrad._call.fallback import Gradient, Operation
from finegrad._call.templates import Hole, fill, map_leaves
from finegrad._export.listing import Refusal
from finegrad._export.module import Draft, runtime

Kind = tuple[tuple[int, ...], torch.dtype]


def encoded(draft: Draft, tensor: Any, dtype: torch.dtype) -> Any:
    """As `finegrad._call.encoding.encode`, for a tensor of `dtype`."""
    if dtype.is_complex:
        return draft.call(torch.view_as_real, draft.call("resolve_conj", tensor))
    return draft.call("to", tensor, WIDER[dtype]) if dtype in WIDER else tensor


def decoded(draft: Draft, encoding: Any, dtype: torch.dtype) -> Any:
    if not dtype.is_complex:
        return draft.call("to", encoding, dtype)
    pairs = draft.call("clone", encoding, memory_format=torch.contiguous_format)
    return draft.call(torch.view_as_complex, pairs)


def _call(draft: Draft, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return draft.call(getattr, args[0], function.__self__.__name__)
    is_method = getattr(Tensor, name, None) is function and isinstance(args[0], fx.Proxy)
    return draft.call(name if is_method else function, *args, **kwargs)


def _take_apart(draft: Draft, name: str, result: Any, template: Any, found: dict[int, Any]) -> None:
    """Finds the tensors of a result, and checks its other values."""
    if type(template) is Hole:
        found[template.position] = result
    elif isinstance(template, (tuple, list)):
        for i, item in enumerate(template):
            _take_apart(draft, name, result[i], item, found)
    elif template is not None:
        draft.require(result == template, f"export: expected {name} to give {template!r}")


def _add_once(draft: Draft, operation: Operation | Gradient, inputs: Sequence[Any]) -> list[Any]:
    if isinstance(operation, Gradient):
        base: Any = operation.base
        if base.state_count:
            raise Refusal(f"its own backward would need the random numbers of `{base.name}`")
        op = _as_module(base, base.input_count)
        module = runtime()["GradientOf"](op, operation.reached, operation.seeded)
        gradients = draft.call_module("gradient", module, *inputs)
        return [gradients[i] for i in range(len(operation.reached))]

    def portable(item: Any) -> Any:
        if isinstance(item, torch.Generator):
            raise Refusal(f"`{operation.name}` takes a generator. Use PyTorch's default one.")
        return draft.device if isinstance(item, torch.device) else item

    operands = [
        draft.call("clone", tensor) if i in operation.written else tensor
        for i, tensor in enumerate(inputs)
    ]
    dtypes = dict(operation.encoded)
    for i, dtype in dtypes.items():
        operands[i] = decoded(draft, operands[i], dtype)
    args, kwargs = fill(map_leaves(operation.arguments, portable), operands)
    if any(type(item) is Sparse for item in args):
        raise Refusal(f"`{operation.name}` takes a sparse tensor. Use its indices and values.")
    if not inputs or "device" in kwargs:
        kwargs["device"] = draft.device
    results: dict[int, Any] = {}
    result = _call(draft, operation.function, args, kwargs)
    _take_apart(draft, operation.name, result, operation.template, results)
    for k, dtype in enumerate(operation.result_dtypes):
        results[k] = encoded(draft, results[k], dtype) if k in operation.fresh else None
    written = [encoded(draft, operands[i], dtypes.get(i, torch.bool)) for i in operation.written]
    return written + [results[k] for k in operation.fresh]


def _as_module(operation: Operation | Gradient, count: int) -> fx.GraphModule:
    draft = Draft()
    inputs = [draft.argument(f"input_{i}") for i in range(count)]
    if inputs:
        draft.anchor = lambda: inputs[0]
    return draft.finish(tuple(_add_once(draft, operation, inputs)))


def _needs_no_values(module: nn.Module, kinds: Sequence[Kind]) -> bool:
    """Whether it runs on `meta`. `vmap` warns where it would only loop."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        try:
            module(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds))
        except Exception:
            return False
    return True


def _is_pointwise(operation: Operation | Gradient) -> bool:
    overloads = getattr(torch.ops.aten, operation.name, None)
    return isinstance(operation, Operation) and any(
        torch.Tag.pointwise in getattr(overloads, name).tags
        for name in (overloads.overloads() if overloads else ())
    )


def _shares_ties(operation: Operation | Gradient) -> bool:
    """Whether equal elements share its gradient, all of which `vmap` would give to one of them."""
    base: Any = operation.base if isinstance(operation, Gradient) else operation
    picks_one = base.name in ("max", "min", "median", "nanmedian")
    return picks_one and base.input_count == 1 and type(base.template) is Hole


def add_operation(
    draft: Draft,
    operation: Operation | Gradient,
    lanes: int,
    inputs: Sequence[Any],
    input_kinds: Sequence[Kind],
    output_kinds: Sequence[Kind],
    has_lanes: Sequence[bool],
) -> list[Any]:
    """As `translate_routine` describes it."""
    op = _as_module(operation, len(inputs))
    if any(has_lanes) and not operation.has_effects and not _shares_ties(operation):
        if _is_pointwise(operation) and len(set(input_kinds)) == 1 and all(has_lanes):
            return _add_once(draft, operation, inputs)
        mapped = runtime()["ForEachLane"](op, tuple(0 if has else None for has in has_lanes))
        kinds = zip(input_kinds, has_lanes, strict=True)
        if _needs_no_values(
            mapped, [((lanes,) * has + size, dtype) for (size, dtype), has in kinds]
        ):
            outputs = draft.call_module(operation.name.replace(" ", "_"), mapped, *inputs)
            return [outputs[i] for i in range(len(output_kinds))]

    is_checked = bool(inputs) and not _needs_no_values(op, input_kinds)
    rows = [draft.call("unbind", x) if has else x for x, has in zip(inputs, has_lanes, strict=True)]
    calls = []
    for lane in range(lanes):
        operands = [x[lane] if has else x for x, has in zip(rows, has_lanes, strict=True)]
        calls.append(_add_once(draft, operation, operands))
        for output, kind in zip(calls[-1], output_kinds if is_checked else (), strict=False):
            draft.require_kind(output, f"the result of `{operation.name}`", *kind)
    if lanes == 1:
        return calls[0]
    return [draft.call(torch.stack, outputs) for outputs in zip(*calls, strict=True)]
