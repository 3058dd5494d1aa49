"""What offloading needs of PyTorch's tensors and storages, private names included."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

_C: Any = torch._C


def is_plain(tensor: Any) -> bool:
    """Whether it is no more than its storage, its dtype and a `View`."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or not _C._has_storage(tensor):
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())


def movable_storage(tensor: Any) -> UntypedStorage | None:
    """Its storage, unless it is a parameter's or `View` could not make the tensor again."""
    base = tensor if tensor._base is None else tensor._base
    if isinstance(base, Parameter) or (base.is_leaf and base.requires_grad):
        return None
    if not is_plain(tensor):
        return None
    return tensor.untyped_storage() if tensor.is_cpu or tensor.is_cuda else None


def can_leave(storage: Any, tensor: Tensor | None = None) -> bool:
    """Whether the memory is PyTorch's to free, and no other process or device may write it.

    A tensor on it tells sooner than the storage itself whether it is pinned.
    """
    if not storage.resizable() or len(storage) == 0:
        return False
    if storage.device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return not (storage.is_shared() or (storage if tensor is None else tensor).is_pinned())


def could_leave(tensor: Tensor) -> bool:
    storage = movable_storage(tensor)
    return storage is not None and can_leave(storage, tensor)


def is_only_holder(holder: Any) -> bool:
    """Whether no tensor, and no variable but `holder.storage`, leads to that storage."""
    users = _C._storage_Use_Count(holder.storage._cdata)
    return bool(users == 1) and sys.getrefcount(holder.storage) == 2  # the argument is the other


def hollow(tensor: Tensor) -> Tensor:
    """A tensor without memory that goes on counting the writes to `tensor`."""
    counter = tensor.detach()
    counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


class View(NamedTuple):
    """Where a tensor lies in its storage."""

    offset: Any
    shape: torch.Size
    strides: tuple[int, ...]
    is_conjugate: bool
    is_negative: bool

    @staticmethod
    def of(t: Tensor) -> View:
        return View(t.storage_offset(), t.shape, t.stride(), t.is_conj(), t.is_neg())

    def onto(self, storage: UntypedStorage, counter: Tensor) -> Tensor:
        """The tensor again, with `counter`'s count of writes."""
        values = torch.empty(0, dtype=counter.dtype, device=counter.device)
        values.set_(storage, self.offset, self.shape, self.strides)
        _C._set_conj(values, self.is_conjugate)
        _C._set_neg(values, self.is_negative)
        tensor = counter.detach()
        tensor.data = values
        return tensor
