"""Which torch tensors the tape can hold, as they are or in a wider dtype."""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_RANK = 8
_NATIVE = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
}


def _is_strided(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
    )


def can_hold(tensor: Tensor) -> bool:
    return _is_strided(tensor) and tensor.dtype in _NATIVE and tensor.dim() <= _MAX_RANK


def encode(tensor: Tensor) -> Tensor:
    """The same values in a dtype of finegrad's, if there is one; a view for complex numbers."""
    if tensor.dtype in _NATIVE or not _is_strided(tensor):
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def decode(encoding: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_complex:
        return encoding.to(dtype)
    steps = (*encoding.stride()[:-1], encoding.storage_offset())
    is_paired = encoding.stride(-1) == 1 and not any(step % 2 for step in steps)
    if not is_paired or encoding.data_ptr() % dtype.itemsize:
        encoding = encoding.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(encoding)
