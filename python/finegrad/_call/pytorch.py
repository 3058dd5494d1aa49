"""What every part of a call needs of PyTorch's tensors. The native module reads it by name.

PyTorch's other private names are in `doors`, `engine`, `functions`, `members` and `modes`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.nn import Module, Parameter

from finegrad._call.encoding import EncodedInputs, decode, encode

__all__ = ["EncodedInputs", "Module", "Parameter", "Tensor", "Variable", "decode", "encode"]

# PyTorch declares no types for most of what is under these.
_torch: Any = torch
_C: Any = torch._C
_Tensor: Any = Tensor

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
# Besides numbers, what the arguments of a plain fallback may be made of.
PLAIN_CONSTANTS = (
    *(tuple, list, bool, type(None), str),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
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


def empty(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")


def plain_gradient(gradient: Tensor) -> Tensor:
    return gradient.to_dense().resolve_neg().as_subclass(Tensor).to(torch.float64, copy=True)
