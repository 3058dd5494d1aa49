"""Which torch tensors the tape can hold, as they are or in a wider dtype."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

_MAX_RANK = 8
_NATIVE = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}
WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
}


def _is_strided(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
    )


def can_hold(tensor: Tensor) -> bool:
    is_plain = _is_strided(tensor) and tensor.is_cpu
    return is_plain and tensor.dtype in _NATIVE and tensor.dim() <= _MAX_RANK


def _may_overlap(tensor: Tensor) -> bool:
    covered = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < covered:
            return True
        covered += (size - 1) * step
    return False


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With the same strides if it can have them, so that both have the same views."""
    if tensor.dtype == dtype or tensor.is_contiguous() or _may_overlap(tensor):
        return tensor.to(dtype)
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype).copy_(tensor)


def encode(tensor: Tensor) -> Tensor:
    """The same values in a dtype of finegrad's, if there is one; a view for complex numbers."""
    if tensor.dtype in _NATIVE or not _is_strided(tensor):
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return _convert(tensor, WIDER[tensor.dtype]) if tensor.dtype in WIDER else tensor


def decode(encoding: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_complex:
        return _convert(encoding, dtype)
    steps = (*encoding.stride()[:-1], encoding.storage_offset())
    is_paired = encoding.stride(-1) == 1 and not any(step % 2 for step in steps)
    if not is_paired or encoding.data_ptr() % dtype.itemsize:
        encoding = encoding.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(encoding)


class Sparse(NamedTuple):
    """A sparse tensor as the dense ones that it is made of."""

    layout: torch.layout
    size: torch.Size
    is_coalesced: bool
    parts: tuple[Tensor, ...]

    def build(self) -> Tensor:
        if self.layout is torch.sparse_csr:
            rows, columns, values = self.parts
            return torch.sparse_csr_tensor(rows, columns, values, self.size, check_invariants=False)
        indices, values = self.parts
        return torch.sparse_coo_tensor(
            indices, values, self.size, check_invariants=False, is_coalesced=self.is_coalesced
        )


def _take_apart(tensor: Tensor) -> Sparse | None:
    if type(tensor) not in (Tensor, Parameter) or tensor.requires_grad or not tensor.is_cpu:
        return None
    parts: tuple[Tensor, ...]
    if tensor.layout is torch.sparse_coo:
        parts, is_coalesced = (tensor._indices(), tensor._values()), tensor.is_coalesced()
    elif tensor.layout is torch.sparse_csr:
        parts, is_coalesced = (tensor.crow_indices(), tensor.col_indices(), tensor.values()), True
    else:
        return None
    return Sparse(tensor.layout, tensor.shape, is_coalesced, parts)


def _encode_input(tensor: Tensor) -> Tensor | None:
    if not _is_strided(tensor) or not tensor.is_cpu or _may_overlap(tensor):
        return None
    with torch.enable_grad():
        encoding = encode(tensor)
    if encoding is tensor or not can_hold(encoding):
        return None
    vars(encoding)["_finegrad_original"] = tensor
    return encoding


class EncodedInputs:
    """The tensors from outside that a plan takes in another form, during one call."""

    def __init__(self) -> None:
        self._forms: dict[int, tuple[Tensor, Any, Any]] = {}

    def add(self, tensor: Tensor) -> Any:
        """What a guard compares and takes as inputs; None if the tensor has no other form."""
        if id(tensor) not in self._forms:
            form = _take_apart(tensor) or _encode_input(tensor)
            parts = tuple(form) if isinstance(form, Sparse) else (tensor.dtype, form)
            self._forms[id(tensor)] = tensor, form, None if form is None else parts
        return self._forms[id(tensor)][2]

    def encoding_of(self, tensor: Tensor) -> Tensor | None:
        form = self._form_of(tensor)
        return None if isinstance(form, Sparse) else form

    def taken_apart(self, value: Any) -> Any:
        form = self._form_of(value)
        return form if isinstance(form, Sparse) else value

    def _form_of(self, value: Any) -> Any:
        return self._forms[id(value)][1] if id(value) in self._forms else None
