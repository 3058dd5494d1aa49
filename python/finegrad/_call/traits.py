"""What a PyTorch function does to its operands, as far as its name and its schema tell."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

_FUNCTION_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
    type,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These depend on shapes, strides and dtypes, never on values.
_QUERIES = _names(
    """__get__ __len__ __dlpack_device__ _parse_to dense_dim dim dim_order element_size get_device
    is_coalesced is_complex is_conj is_contiguous is_distributed is_floating_point is_neg
    is_same_size is_signed ndimension nelement numel result_type size sparse_dim stride"""
)
# These read or change which tensor an operand is, or its storage beyond its own elements.
_BY_IDENTITY = _names(
    """__deepcopy__ __delete__ __reduce_ex__ __set__ __setstate__ _backward_hooks _base _cdata _grad
    _grad_fn _is_view _post_accumulate_grad_hooks _typed_storage _version as_strided as_strided_
    as_strided_copy as_strided_scatter as_subclass detach_ grad_dtype is_inference is_pinned
    is_set_to is_shared output_nr register_post_accumulate_grad_hook set_ share_memory_ storage
    storage_offset untyped_storage"""
)
_IN_PLACE = _names(
    """__iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__
    __irshift__ __isub__ __itruediv__ __ixor__ __setitem__"""
)
_WRITE_SEVERAL = ("_amp_", "_fused_", "fused_", "module_load", "rrelu_with_noise")
# These update their running statistics without advancing a version.
NORMS = _names("batch_norm instance_norm native_batch_norm")
# Whether these draw random numbers depends on the values that they are given.
SOMETIMES_RANDOM = ("rrelu", "poisson", "binomial")


def _is_pytorchs(function: Any) -> bool:
    """Any other function may use tensors and state beyond its arguments."""
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops"):
        return module == "torch._ops.aten"
    return isinstance(function, _FUNCTION_TYPES) and module.partition(".")[0] == "torch"


def _writes_elsewhere(function: Any, name: str) -> bool:
    """Whether it may write to more than its first argument and `out`."""
    schemas = [function._schema] if hasattr(function, "_schema") else []
    schemas += getattr(function, "_schemas", {}).values()
    arguments = [argument for schema in schemas for argument in schema.arguments]
    return (
        ("batch_norm" in name and name not in NORMS)
        or name.startswith(_WRITE_SEVERAL)
        or any(a.is_write and not a.is_out for a in arguments)
    )


class Traits(NamedTuple):
    name: str
    is_query: bool
    in_place: bool  # on its first argument
    is_opaque: bool  # it must be given PyTorch's own tensors, and may change any


def traits_of(function: Any) -> Traits:
    kind = str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    is_property = kind in ("__get__", "__set__", "__delete__")
    name = getattr(function.__self__, "__name__", kind) if is_property else kind
    if not _is_pytorchs(function):
        return Traits(name, False, False, True)
    return _pytorch_traits(function, kind, name)


@functools.lru_cache(maxsize=1024)
def _pytorch_traits(function: Any, kind: str, name: str) -> Traits:
    is_opaque = not _BY_IDENTITY.isdisjoint((kind, name)) or _writes_elsewhere(function, kind)
    in_place = kind in _IN_PLACE or (kind.endswith("_") and not kind.endswith("__"))
    return Traits(name, kind in _QUERIES and not is_opaque, in_place, is_opaque)
