"""What a call needs of PyTorch, private names included. The native module reads it by name."""

from __future__ import annotations

import builtins
import collections
import functools
import os
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._functorch.apis
import torch._functorch.eager_transforms
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import Function, Variable
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from finegrad._call.encoding import EncodedInputs, decode, encode

__all__ = ["EncodedInputs", "Module", "Parameter", "Tensor", "Variable", "decode", "encode"]

# PyTorch declares no types for most of what is under these.
_torch: Any = torch
_C: Any = torch._C
_Tensor: Any = Tensor
_engine: Any = Variable._execution_engine

FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

exchange_api = _Tensor.__dlpack_c_exchange_api__
tensor = torch.tensor
zeros = torch.zeros
is_grad_enabled = torch.is_grad_enabled
get_default_dtype = torch.get_default_dtype
set_grad_enabled = _C._set_grad_enabled
increment_version = _C._increment_version
DisableTorchFunction = _C.DisableTorchFunction
DisableAutocast = _C._DisableAutocast
push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
# True in a backward pass that was given no inputs to stop at.
runs_every_node = _engine.is_checkpoint_valid
run_backward = _engine.run_backward
# Besides numbers, what the arguments of a plain fallback may be made of.
PLAIN_CONSTANTS = (
    *(tuple, list, bool, type(None), str),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def empty(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")


def differentiate(
    outputs: tuple[Tensor, ...], inputs: Sequence[Tensor], seeds: tuple[Tensor, ...], create: bool
) -> Any:
    """`torch.autograd.grad` with `allow_unused`, less its checks, which cost more than most ops."""
    return run_backward(outputs, seeds, create, create, tuple(inputs), True, False)


def plain_gradient(gradient: Tensor) -> Tensor:
    return gradient.to_dense().resolve_neg().as_subclass(Tensor).to(torch.float64, copy=True)


def make_room(resize: Callable[..., Tensor]) -> Callable[..., None]:
    def prepare(real: Tensor, /, *args: Any, **kwargs: Any) -> None:
        wanted = resize(torch.empty(0, device="meta"), *args, **kwargs).numel()
        storage: Any = real.untyped_storage()
        if not storage.resizable() and (real.storage_offset() + wanted) * real.itemsize > len(
            storage
        ):
            real.data = torch.empty(0, dtype=real.dtype).set_(
                storage.clone(), real.storage_offset(), real.shape, real.stride()
            )

    return prepare


# The doors. Each list holds the (owner, name) of entries that one native handler replaces.

_module = _torch.nn.modules.module
_transforms = _torch._functorch.eager_transforms
_function = _torch.autograd.function


def _if_present(owner: Any, name: str) -> list[tuple[Any, str]]:
    """For a name that a GPU machine's older PyTorch lacks, where no result can then be wrong."""
    return [(owner, name)] if hasattr(owner, name) else []


ISINSTANCE = [(builtins, "isinstance")]
MODULE_LOADER = [(sys.modules["_frozen_importlib"], "_find_and_load")]
THREAD_STARTS = [(threading.Thread, "start"), (ThreadPoolExecutor, "submit")]
WRAPPER_CHECKS = [(_torch._functorch.utils, "unwrap_dead_wrappers")]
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
function_apply = vars(Function)["apply"]
TENSOR_METHODS = [*vars(_C.TensorBase).values(), Tensor._make_subclass]

LEGACY_DTYPES = {
    kind: kind.dtype
    for kind in (
        _torch.BoolTensor,
        _torch.IntTensor,
        _torch.LongTensor,
        _torch.FloatTensor,
        _torch.DoubleTensor,
    )
}
# What `isinstance` sees in place of a native tensor, in the order of finegrad's dtypes.
STAND_INS = tuple(empty((0,), (1,), dtype) for dtype in LEGACY_DTYPES.values())
GLOBAL_MODULE_HOOKS = (
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
)
MEMBERS = {
    "resize_": Tensor.resize_,
    "resize_as_": Tensor.resize_as_,
    "repr": Tensor.__repr__,
    "format": Tensor.__format__,
    "grad": _Tensor.grad.__get__,
    "grad=": _Tensor.grad.__set__,
    "grad_fn": _Tensor.grad_fn.__get__,
    "is_leaf": _Tensor.is_leaf.__get__,
    "data": _Tensor.data.__get__,
    "requires_grad_": Tensor.requires_grad_,
    "requires_grad=": _Tensor.requires_grad.__set__,
    "register_hook": Tensor.register_hook,
    "retain_grad": Tensor.retain_grad,
    "retains_grad": _Tensor.retains_grad.__get__,
    "backward": Tensor.backward,
    "autograd.backward": torch.autograd.backward,
    "autograd.grad": torch.autograd.grad,
}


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


class _Mode(TorchFunctionMode):
    """Leads the ops of a body to finegrad, whichever tensors they are given."""


def make_mode(handler: Callable[..., Any]) -> TorchFunctionMode:
    _Mode.__torch_function__ = handler  # type: ignore[method-assign]
    return _Mode()


FORWARD_LEVEL = (torch.autograd.forward_ad, "_current_level")


function_mode_count = _C._len_torch_function_stack
# The modes that have given a call its default device.
FOLLOWED_MODES: weakref.WeakSet[TorchFunctionMode] = weakref.WeakSet()


def only_device_mode() -> Any:
    """The mode that sets the default device, unless there is none or another is active too."""
    modes = _torch.overrides._get_current_function_mode_stack()
    return modes[0] if len(modes) == 1 and type(modes[0]) is DeviceContext else None


def unfollowed_modes() -> list[tuple[Callable[[], object], str]]:
    """The modes under which the plain function runs, each with a query that is true in it."""
    saved_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
    return [
        (_C._are_functorch_transforms_active, "a torch.func transform"),
        (_C._dynamo.eval_frame.get_eval_frame_callback, "torch.compile"),
        (_C._is_tracing, "torch.jit.trace"),
        (_C.is_anomaly_enabled, "anomaly mode"),
        (_C._is_any_autocast_enabled, "autocast"),
        (_C.is_inference_mode_enabled, "inference mode"),
        (_C._len_torch_dispatch_stack, "a TorchDispatchMode"),
        (function_mode_count, "a TorchFunctionMode or a default device"),
        (_C._is_torch_function_all_disabled, "DisableTorchFunction"),
        (saved_hooks, "a saved-tensor hook"),
    ]


def needs_pytorch() -> bool:
    """Whether a body has entered a mode that finegrad's ops know nothing of."""
    modes = _torch.overrides._get_current_function_mode_stack()
    return bool(
        any(type(mode) is not _Mode and mode not in FOLLOWED_MODES for mode in modes)
        or _C._len_torch_dispatch_stack()
        or _C._autograd._top_saved_tensors_default_hooks(True)
        or _C._is_any_autocast_enabled()
        or torch.is_inference_mode_enabled()
        or torch.is_anomaly_enabled()
        or getattr(*FORWARD_LEVEL) >= 0
    )


def outside_modes(work: Callable[[], None]) -> None:
    """Run `work` without the modes that would change the tensors that it makes."""
    with _C._InferenceMode(False), _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        work()


# Custom functions.

DEFAULT_SETUP = Function.setup_context
DEFAULT_BACKWARD = Function.backward
ONCE_DIFFERENTIABLE = _function.once_differentiable(empty).__code__
# These work on PyTorch's graph itself.
PYTORCH_ONLY_FUNCTIONS = (
    torch.utils.checkpoint.CheckpointFunction,
    _torch.nn.modules._functions.BackwardHookFunction,
)
base_apply = vars(_C._FunctionBase)["apply"]


class Context(torch.autograd.function.FunctionCtx):
    """The `ctx` of a custom function that runs on native tensors."""

    materialize_grads = True
    saved_tensors: tuple[Any, ...] = ()

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors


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


# Hooks on native tensors.


class HookHandle:
    """Of a hook on a native tensor, and then on the torch tensor that replaces it."""

    def __init__(self, owner: Any, hook: Any, node: int, remove: Callable[[], None]) -> None:
        self._hook, self._node, self._remove = hook, node, remove
        vars(owner).setdefault("_finegrad_hooks", []).append(self)

    def remove(self) -> None:
        self._hook = None
        self._remove()

    def move_to(self, real: Tensor, node: int) -> None:
        """A hook from before a write to its tensor stays on the tape."""
        if self._hook is not None and self._node == node:
            self._remove()
            follow_hooks(real)
            self._remove = _Tensor.register_hook(real, self._hook).remove

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *_error: object) -> None:
        self.remove()


class SkippingHooks(collections.OrderedDict[int, Callable[..., Any]]):
    """PyTorch runs the hooks of all outputs of a node, also of those that no gradient reached."""

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        def if_reached(gradient: Tensor | None) -> Any:
            return None if gradient is None else hook(gradient)

        super().__setitem__(key, functools.wraps(hook)(if_reached))


def adopt_hooks(node: Any, result: Any) -> object:
    """Give a computed tensor a dictionary for its hooks, which may outlive it."""
    result._backward_hooks = SkippingHooks()
    base = _C._FunctionBase if isinstance(node, _C._FunctionBase) else type(node)
    base._register_hook_dict(node, result)
    return result._backward_hooks


def follow_hooks(result: Any) -> object:
    node = result.grad_fn  # This first: a view whose base was written then drops its hooks.
    return adopt_hooks(node, result) if result._backward_hooks is None else result._backward_hooks


def define_function(function: Any, forward: Any, apply: Any, on_first_hook: Any) -> Any:
    """Its `apply`, less the Python that PyTorch puts around both directions."""
    function.forward = staticmethod(forward)
    node = function._backward_cls
    node.apply, node._register_hook_dict, node.level = apply, on_first_hook, 0
    return base_apply.__get__(None, function)


def move_attributes(attributes: dict[str, Any], real: Tensor, node: int) -> None:
    """Give `real` what was set on the native tensor that it replaces."""
    for handle in attributes.pop("_finegrad_hooks", ()):
        handle.move_to(real, node)
    vars(real).update(attributes)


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


class Native(Function):
    """The `grad_fn` that a native tensor shows when it is printed."""

    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        return values.detach()


def look_alike(values: Tensor, requires_grad: bool, has_history: bool) -> Any:
    values.requires_grad_(requires_grad)
    with torch.enable_grad():
        return base_apply(Native, values) if has_history else values


# The backward pass that is running.

outside_transforms = _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
current_pass = _C._current_graph_task_id
will_run = _C._will_engine_execute_node
_RUN_BACKWARD = _torch.autograd.graph._engine_run_backward.__code__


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
