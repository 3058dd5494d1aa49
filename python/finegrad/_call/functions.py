"""PyTorch's side of `torch.autograd.Function`, for the user's functions and for finegrad's own."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import Function

from finegrad._call.pytorch import empty

_torch: Any = torch
_C: Any = torch._C

# The C function in which every `apply` ends.
base_apply = vars(_C._FunctionBase)["apply"]
DEFAULT_SETUP = Function.setup_context
DEFAULT_BACKWARD = Function.backward
ONCE_DIFFERENTIABLE = _torch.autograd.function.once_differentiable(empty).__code__
# These work on PyTorch's graph itself.
PYTORCH_ONLY_FUNCTIONS = (
    torch.utils.checkpoint.CheckpointFunction,
    _torch.nn.modules._functions.BackwardHookFunction,
)


class Context(torch.autograd.function.FunctionCtx):
    """The `ctx` of a custom function that runs on native tensors."""

    materialize_grads = True
    output_grad_dtypes = None
    saved_tensors: tuple[Any, ...] = ()

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors


def bind_arguments(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The arguments and keywords of `apply`, with the defaults of a `forward` that takes no ctx."""
    bound = inspect.signature(function.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return (function, *bound.args), bound.kwargs


def record_function(call: Sequence[Any], attributes: dict[str, Any], result: Any) -> Any:
    """Give `result` the node of a custom function whose forward has already run."""
    function, *args = call
    pending = [(attributes, result)]

    def forward(ctx: Any, *_args: Any) -> Any:
        attributes, result = pending.pop()
        for name, value in attributes.items():
            if name != "needs_input_grad":
                setattr(ctx, name, value)
        return result

    members = {"forward": staticmethod(forward), "setup_context": staticmethod(DEFAULT_SETUP)}
    return base_apply(type(function.__name__, (function,), members), *args)


def define_function(function: Any, forward: Any, apply: Any, on_first_hook: Any) -> Any:
    """Its `apply`, less the Python that PyTorch puts around both directions."""
    function.forward = staticmethod(forward)
    node = function._backward_cls
    node.apply, node._register_hook_dict, node.level = apply, on_first_hook, 0
    return base_apply.__get__(None, function)
