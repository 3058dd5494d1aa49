"""PyTorch's engine: starting a backward pass, and what can be known of the one that is running."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.pyfunctorch
from torch import Tensor
from torch.autograd import Variable

_torch: Any = torch
_C: Any = torch._C
_engine: Any = Variable._execution_engine

keeps_graph = _C._autograd._get_current_graph_task_keep_graph
# True in a backward pass that was given no inputs to stop at.
runs_every_node = _engine.is_checkpoint_valid
run_backward = _engine.run_backward
outside_transforms = _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
current_pass = _C._current_graph_task_id
will_run = _C._will_engine_execute_node
_RUN_BACKWARD = _torch.autograd.graph._engine_run_backward.__code__


def differentiate(
    outputs: tuple[Tensor, ...], inputs: Sequence[Tensor], seeds: tuple[Tensor, ...], create: bool
) -> Any:
    """`torch.autograd.grad` with `allow_unused`, less its checks, which cost more than most ops."""
    return run_backward(outputs, seeds, create, create, tuple(inputs), True, False)


def steer_gradient(view: Tensor, size: int, place: Any, base_place: Any) -> None:
    """Both places are a geometry in `size` elements, in which those of the base do not overlap."""

    def steer(_spread: object, gradients: Any) -> Any:
        if gradients[0] is None:
            return None
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            dense = gradients[0].new_zeros(size).requires_grad_()
            (total,) = differentiate((dense.as_strided(*place),), [dense], gradients, create_graph)
        return (total.as_strided(*base_place),)

    if view.grad_fn is not None:
        view.grad_fn.register_hook(steer)


def inputs_of_pass() -> set[int] | None:
    """The identities of the tensors whose gradients it returns; None if they are not known.

    The engine does not tell, so they are read from the frame that called it.
    """
    if runs_every_node():
        return set()
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "apply":
        frame = frame.f_back
    if frame is None:
        return None
    # A device's thread runs the passes of all threads, and the inputs of any may be this one's.
    callers = [frame.f_back] if frame.f_back else _frames_of_all_threads()
    given = [caller.f_locals["args"][3:4] for caller in callers if caller.f_code is _RUN_BACKWARD]
    if not given or not all(given):
        return None
    inputs = [item for (items,) in given for item in items]
    return set(map(id, inputs)) if all(isinstance(item, Tensor) for item in inputs) else None


def _frames_of_all_threads() -> list[types.FrameType]:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return [frame for stack in stacks for frame, _ in stack]


def is_batched(seed: Tensor) -> bool:
    return bool(_C._functorch.is_legacy_batchedtensor(seed) or _C._functorch.is_batchedtensor(seed))


def batch_converters(model: Tensor) -> tuple[Callable[[Tensor], Any], Callable[[Tensor], Any]]:
    """Functions that move the batch dimension of tensors like `model` to the front, and back."""
    functorch = _C._functorch
    if functorch.is_batchedtensor(model):
        level = functorch.maybe_get_level(model)
        return (
            lambda t: functorch.get_unwrapped(t).unbind(functorch.maybe_get_bdim(t)),
            lambda t: functorch._add_batch_dim(t, 0, level),
        )
    _C._vmapmode_increment_nesting()
    # A device's thread does not know the level. At any other, the batch comes out empty.
    levels = (n for n in range(63, 0, -1) if len(_torch._remove_batch_dim(model, n, 0, 0)))
    level = _C._vmapmode_decrement_nesting() or next(levels, 1)
    return (
        lambda t: _torch._remove_batch_dim(t, level, 0, 0).unbind(),
        lambda t: _torch._add_batch_dim(t, 0, level),
    )


def will_use(node: Any, position: int) -> bool:
    """Whether the running backward pass wants the gradient of one input of `node`."""
    try:
        return bool(_C._will_engine_execute_node(node.next_functions[position][0]))
    except RuntimeError:  # raised for a leaf that `autograd.grad` was asked about
        return True


def grad_by_rows(outputs: Any, inputs: Any, grad_outputs: Any, **options: Any) -> Any:
    """`torch.autograd.grad` with `is_grads_batched`, one row of the seeds at a time."""
    options.update(is_grads_batched=False, retain_graph=True)
    seeds = grad_outputs if isinstance(grad_outputs, Sequence) else [grad_outputs]
    rows = [
        torch.autograd.grad(outputs, inputs, row, **options) for row in zip(*seeds, strict=True)
    ]
    return tuple(None if g[0] is None else torch.stack(g) for g in zip(*rows, strict=True))
