"""PyTorch's modes: the one that a body runs under, and those that finegrad stands back for."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

_torch: Any = torch
_C: Any = torch._C

push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack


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
