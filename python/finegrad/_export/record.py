"""`finegrad.export`: records a function, and makes a module of PyTorch's own ops from its plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from finegrad._call.fallback import overlap
from finegrad._export.fallback import decoded, encoded
from finegrad._export.graph import add_listing
from finegrad._export.inputs import Inputs, stand_in, tensors_in
from finegrad._export.listing import Refusal
from finegrad._native import ExportedCall


def _original(tensor: Tensor) -> Tensor:
    """What the function saw, of which `tensor` may be an encoding."""
    original: Tensor = vars(tensor).get("_finegrad_original", tensor)
    return original


class _Input(NamedTuple):
    tensor: Tensor
    successor: Tensor  # in its place at the next call
    origin: str
    requires_grad: bool  # in the recording
    is_written: bool

    @property
    def original(self) -> Tensor:
        return _original(self.tensor)


def export(fn: Callable[..., Any], /, *args: Any) -> fx.GraphModule:
    """Return `fn` as a module of vectorised PyTorch ops, for arguments that look like `args`.

    The module is differentiable, runs on any device and does not need finegrad. It raises if its
    arguments do not fit. `fn` runs a few times, and must be one that `finegrad.jit` can replay.
    """
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"export: expected a function, a method or a module, got {fn!r}.")
    name = getattr(fn, "__name__", type(fn).__name__)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            return _build(fn, _record(fn, args))
    except Refusal as refusal:
        reason = str(refusal).removesuffix(".")
        raise RuntimeError(f"export: cannot export `{name}`, because {reason}.") from None


def _reads_requires_grad(call: ExportedCall) -> bool:
    return any("requires_grad" in code.co_names for code in call.user_code())


def _record_copies(function: Callable[..., Any], args: Any, all_require_grad: bool) -> ExportedCall:
    """Undoes what the runs write to tensors outside, such as running statistics."""
    backups: list[tuple[Tensor, Tensor, bool]] = []
    try:
        return ExportedCall(function, lambda: stand_in(args, all_require_grad), backups)
    finally:
        for tensor, values, required_grad in reversed(backups):
            if tensor.requires_grad and not required_grad and tensor._base is None:
                tensor.detach_()
            tensor.detach().copy_(values)


def _record(function: Callable[..., Any], args: tuple[Any, ...]) -> ExportedCall:
    """With a gradient for every argument, unless the backward pass would pay for them."""
    call = _record_copies(function, args, all_require_grad=False)
    inputs = [_Input(*fields) for fields in call.inputs()]
    has_gradients = any(each.requires_grad for each in inputs)
    if (
        not any(x.is_floating_point() and not x.requires_grad for x in tensors_in(args))
        or (has_gradients and not call.gradients_follow_values)
        or _reads_requires_grad(call)
        # A view could not be rid of the history that it would get.
        or any(each.is_written and each.tensor._base is not None for each in inputs)
    ):
        return call
    with contextlib.suppress(Exception):  # The function may object to those gradients.
        wider = _record_copies(function, args, all_require_grad=True)
        if wider.gradients_follow_values or not has_gradients:
            return wider
    return call


def _build(function: Callable[..., Any], call: ExportedCall) -> fx.GraphModule:
    listing = call.listing()
    inputs = [_Input(*fields) for fields in call.inputs()]
    draft = Inputs(function, call.arguments)
    used = {s.number: inputs[s.number] for s in listing.statements if s.kind == "input"}
    for each in inputs:
        if each.is_written and each.original is not each.tensor:
            raise Refusal(f"it writes to {each.origin}, which is {each.original.dtype}")

    reads_requires_grad = _reads_requires_grad(call)
    nodes = {i: _take(draft, each, reads_requires_grad) for i, each in used.items()}
    _require_apart(draft, used, nodes)
    outputs = list(add_listing(draft, listing, nodes.__getitem__))
    for i, each in used.items():
        if each.is_written and id(each.tensor) not in draft.arguments:
            _write_home(draft, each.tensor, nodes[i])
    for i, output in enumerate(outputs):
        if (model := call.model_of(i)) is not None:
            outputs[i] = decoded(draft, output, model.dtype)
    try:
        module = draft.finish(call.result(tuple(outputs)))
    except NotImplementedError as error:
        raise Refusal(f"a graph cannot return its result ({error})") from None
    for each in inputs:
        if (
            draft.has_attribute_for(each.original)
            and _original(each.successor) is not each.original
        ):
            raise Refusal(
                f"it keeps a tensor in {each.origin} for its next call. "
                "Take it as an argument, and return its new value."
            )
    return module


def _take(draft: Inputs, each: _Input, reads_requires_grad: bool) -> Any:
    tensor = each.original
    node = draft.tensor_for(tensor, each.origin)
    # A recording without its gradient shows neither custom backwards nor `detach` on its way.
    if tensor.is_floating_point() and (reads_requires_grad or not each.requires_grad):
        draft.require(
            draft.call(getattr, node, "requires_grad") == each.requires_grad,
            f"export: expected {draft.names[id(tensor)]} to have "
            f"requires_grad={each.requires_grad}, as it was exported. Export it again.",
        )
    return node if tensor is each.tensor else encoded(draft, node, tensor.dtype)


def _write_home(draft: Inputs, tensor: Tensor, moved: Any) -> None:
    """A buffer that is not on the arguments' device was changed only in its copy there."""
    pair = draft.home_of(tensor), moved
    draft.call("copy_", *(draft.call("detach", x) if tensor.requires_grad else x for x in pair))


def _require_apart(draft: Inputs, inputs: dict[int, _Input], nodes: dict[int, Any]) -> None:
    """The graph reads its inputs as they were before any of its writes."""
    storage = functools.cache(lambda i: draft.call("untyped_storage", nodes[i]))
    written = [i for i, each in inputs.items() if each.is_written]
    for i, j in sorted({(min(i, j), max(i, j)) for i in written for j in inputs if j != i}):
        a, b = inputs[i].original, inputs[j].original
        names = f"{draft.names[id(a)]} and {draft.names[id(b)]}"
        if id(a) in draft.arguments or id(b) in draft.arguments:
            message = f"export: expected {names} to share no storage, as one is written to"
            draft.require(storage(i) != storage(j), message)
        elif overlap(a, b):
            raise Refusal(f"{names} overlap, and it writes to one. Use only one of them.")
