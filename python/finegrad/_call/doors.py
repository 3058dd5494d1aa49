"""What is swapped while a body runs. `python/native/call/doors.cpp` reads it by name.

Each list holds the (owner, name) of the entries that one native handler replaces.
"""

from __future__ import annotations

import builtins
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._functorch.apis
import torch._functorch.eager_transforms
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import Function
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from finegrad._call.pytorch import LEGACY_DTYPES, empty

_torch: Any = torch
_C: Any = torch._C
_module = _torch.nn.modules.module
_transforms = _torch._functorch.eager_transforms


def _if_present(owner: Any, name: str) -> list[tuple[Any, str]]:
    """For a name that some versions of PyTorch lack, where no result can then be wrong."""
    return [(owner, name)] if hasattr(owner, name) else []


ISINSTANCE = [(builtins, "isinstance")]
MODULE_LOADER = [(sys.modules["_frozen_importlib"], "_find_and_load")]
THREAD_STARTS = [(threading.Thread, "start"), (ThreadPoolExecutor, "submit")]
WRAPPER_CHECKS = [(_torch._functorch.utils, "unwrap_dead_wrappers")]
SETUP_CHECKS = _if_present(torch.autograd.function, "_is_setup_context_defined")
TORCH_FUNCTION_HANDLERS = [
    (owner, "handle_torch_function")
    for owner in (torch.nn.functional, torch.functional, _torch._tensor, torch.autograd)
]
_contexts = (
    torch.inference_mode,
    torch.autograd.forward_ad.dual_level,
    torch.autograd.graph.saved_tensors_hooks,
    TorchFunctionMode,
    TorchDispatchMode,
    DeviceContext,
)
MODE_ENTRIES = [(context, "__enter__") for context in _contexts]
MODE_CHANGES = [
    *((context, "__exit__") for context in _contexts),
    (_C, "_set_default_dtype"),
    (_C, "_set_default_tensor_type"),
    (torch, "set_autocast_enabled"),
    (torch, "set_anomaly_enabled"),
]
PYTORCH_ONLY = [
    (_C.ScriptFunction, "__call__"),
    (_C.ScriptMethod, "__call__"),
    (sys.modules["torch.autograd.gradcheck"], "_gradcheck_helper"),
    (_torch._functorch.apis, "vmap_impl"),
    (_transforms, "grad_and_value_impl"),
    (_transforms, "_vjp_with_argnums"),
    (_transforms, "_jvp_with_argnums"),
    *_if_present(torch.utils.checkpoint, "_make_saved_tensor"),
]

# These are Python over other ops, so their own code runs on native tensors. A GPU machine's older
# PyTorch may lack the means, and they are then fallbacks.
redispatch = getattr(torch.overrides, "redispatch_function", None)
COMPOSITES = (
    (torch.nn.functional.gaussian_nll_loss, torch.nn.functional.multi_head_attention_forward)
    if redispatch
    else ()
)

CONTROL_FLOW = _if_present(sys.modules["torch._higher_order_ops.utils"], "_hop_compile_and_call")
COMPILER_CHOICE = ("torch._dynamo.eval_frame", "_callback_from_stance")

# These are swapped from within.
module_call = Module._wrapped_call_impl
module_setattr = Module.__setattr__
new_parameter = Parameter.__new__
# Later versions of PyTorch have the C function here, without a class method around it.
function_apply = vars(Function)["apply"]
TENSOR_METHODS = [*vars(_C.TensorBase).values(), Tensor._make_subclass]

# What `isinstance` sees in place of a native tensor, in the order of finegrad's dtypes.
STAND_INS = tuple(empty((0,), (1,), dtype) for dtype in LEGACY_DTYPES.values())
GLOBAL_MODULE_HOOKS = (
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
)


def run_control_flow(wrapper: Any, args: Any, _kwargs: Any = None) -> Any:
    """What a higher-order op does, in plain Python."""
    if wrapper.__name__ == "_cond_op_wrapper":
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    if wrapper.__name__ == "_while_loop_op_wrapper":
        condition, step, carried, extra = args
        while condition(*carried, *extra):
            carried = step(*carried, *extra)
        return carried
    raise RuntimeError(
        f"{wrapper.__name__}: expected torch.cond or torch.while_loop, got another higher-order "
        "op, which needs PyTorch's compiler. Call it outside finegrad.jit, or write it as a loop."
    )


def copy_function(function: types.FunctionType) -> types.FunctionType:
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    return types.FunctionType(code, function.__globals__, None, defaults, closure)
