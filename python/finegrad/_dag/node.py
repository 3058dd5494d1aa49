"""A DagNet in PyTorch's autograd, with the private names that this takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from finegrad import _native
from finegrad._call import engine, functions, modes
from finegrad._dag import levels
from finegrad._native import Wiring

_C: Any = torch._C

# With this many saved values, a gradient costs more than asking whether the pass wants it.
MANY_VALUES = 1 << 17


def in_ops(wirings: Wiring | list[Wiring], all_units: bool, operands: Sequence[Any]) -> Tensor:
    """What `dag_call` declines. `operands` are x, and then each weight and bias."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"DagNet: expected a tensor, got {type(operand).__name__}.")
        if operand.layout != torch.strided:
            raise TypeError(f"DagNet: expected a dense tensor, got {operand.layout}. Use to_dense.")
    x, *parameters = operands
    # Batch sizes may be symbolic, and reading one would fix it.
    batch = [size if isinstance(size, int) else -1 for size in x.shape[:-1]]
    shapes = [[*batch[-4:], *x.shape[-1:]], *(p.shape for p in parameters)]
    _native.check_dag_shapes(wirings, all_units, [list(map(int, shape)) for shape in shapes])
    if x.dtype != parameters[0].dtype and _is_autocast(x):
        x = x.to(parameters[0].dtype)
        if (result := _native.dag_call(wirings, all_units, x, *parameters)) is not None:
            return result
    for parameter in parameters:
        if (parameter.dtype, parameter.device) != (x.dtype, x.device) or not x.is_floating_point():
            raise TypeError(
                "DagNet: expected x and the parameters in one floating-point dtype on one device, "
                f"got {x.dtype} x on {x.device} and {parameter.dtype} parameters on "
                f"{parameter.device}. Convert one of them."
            )
    return _by_levels(wirings, all_units, [x, *parameters])


def _is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return (
        torch.amp.autocast_mode.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
        and x.dtype == torch.get_autocast_dtype(kind)
    )


def _by_levels(wirings: Wiring | list[Wiring], all_units: bool, operands: list[Tensor]) -> Tensor:
    x, *parameters = operands
    members = [wirings] if isinstance(wirings, Wiring) else wirings
    results = [
        levels.evaluate(wiring, x, weight, bias, all_units)
        for wiring, weight, bias in zip(members, parameters[::2], parameters[1::2], strict=True)
    ]
    return results[0] if isinstance(wirings, Wiring) else torch.stack(results)


def _gradients_by_levels(node: Any, operands: Sequence[Tensor], grad: Tensor) -> Any:
    """Views stand for the operands, since one of those may have been computed from another."""
    needs, create_graph = node.needs_input_grad[1:], torch.is_grad_enabled()
    with torch.enable_grad():
        views = [operand.view_as(operand) for operand in operands]
        wirings, all_units = node.networks
        result = _by_levels(wirings, all_units, views)
    wanted = [view for view, is_needed in zip(views, needs, strict=True) if is_needed]
    found = iter(engine.differentiate((result,), wanted, (grad,), create_graph))
    return None, *(next(found) if is_needed else None for is_needed in needs)


class DagNet(Function):
    """Gives a result that is already computed its history."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *operands: Tensor) -> Any:
        ctx.networks, ctx.evaluation, values, result = done
        ctx.save_for_backward(values, *operands)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        if not torch.is_grad_enabled():
            if saved[0].numel() > MANY_VALUES and not engine.runs_every_node():
                needs = False, *(n and engine.will_use(ctx, i) for i, n in enumerate(needs[1:]))
            if (gradients := ctx.evaluation.backward(saved, grads[0], needs)) is not None:
                return gradients
        return _gradients_by_levels(ctx, saved[1:], grads[0])


_native.set_dag_node(
    functions.base_apply.__get__(None, DagNet),
    (_C._are_functorch_transforms_active, _C._is_tracing, _C._len_torch_dispatch_stack),
    modes.FORWARD_LEVEL,
)
