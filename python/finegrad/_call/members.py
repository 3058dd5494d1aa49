"""PyTorch's side of the members of a tensor that concern its history, its hooks and its memory."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from finegrad._call.functions import base_apply

_C: Any = torch._C
_Tensor: Any = Tensor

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


def move_attributes(attributes: dict[str, Any], real: Tensor, node: int) -> None:
    """Give `real` what was set on the native tensor that it replaces."""
    for handle in attributes.pop("_finegrad_hooks", ()):
        handle.move_to(real, node)
    vars(real).update(attributes)


class Native(Function):
    """The `grad_fn` that a native tensor shows when it is printed."""

    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        return values.detach()


def look_alike(values: Tensor, requires_grad: bool, has_history: bool) -> Any:
    values.requires_grad_(requires_grad)
    with torch.enable_grad():
        return base_apply(Native, values) if has_history else values
