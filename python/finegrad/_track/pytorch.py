"""How the tracker gets into PyTorch, private names included. The native module reads it by name.

Ops reach the tracker through a dispatch key below autograd. A `TorchDispatchMode` would do, but
under any mode PyTorch picks other formulas for some gradients, and `torch.compile` gives up.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegrad import _native
from finegrad._track import lines, storage_access

_torch: Any = torch
_C: Any = torch._C
_autograd = _C._autograd

Hook = Callable[[Any], Any]

Device = torch.device
AccumulateGrad = _C._functions.AccumulateGrad
nodes_made = _autograd._get_sequence_nr
running_node = _C._current_autograd_node
is_compiling = functools.partial(getattr, _torch._guards._TLS, "compile_context", None)

_KEY_NAME = "Fake"  # PyTorch reserves it, and registers nothing for it
_KEY = _C._dispatch_key_parse(_KEY_NAME)
is_watching = functools.partial(_C._dispatch_tls_is_dispatch_key_included, _KEY)
set_watching = functools.partial(_C._dispatch_tls_set_dispatch_key_included, _KEY)

# A subclass is made from the result of one of the first three, which must not have met Python
# before. The others are half of all ops, and tell nothing of tensors or of loops.
_UNWATCHED = {
    *("alias", "detach", "lift_fresh"),
    *("view", "_unsafe_view", "_reshape_alias", "expand", "t", "transpose.int", "permute"),
    *("unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"),
}

_push_hooks = _autograd._push_saved_tensors_default_hooks
_pop_hooks = _autograd._pop_saved_tensors_default_hooks
_top_hooks = functools.partial(_autograd._top_saved_tensors_default_hooks, True)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of it, which would else take it for a part of a compiled model."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


role_of = _uncompiled(lines.role_of)
describe_line = _uncompiled(lines.describe_line)
storage_address = _C._storage_address
use_count = _C._storage_Use_Count


# Ops.

_PLAIN, _VIEW, _SCALAR_READ, _ZERO_FILL = range(4)  # as `track::Trait`
_TRAITS = {
    **dict.fromkeys(("_local_scalar_dense", "item", "is_nonzero", "equal"), _SCALAR_READ),
    **dict.fromkeys(("select_backward", "slice_backward", "diagonal_backward"), _ZERO_FILL),
    **dict.fromkeys(("unfold_backward", "embedding_dense_backward", "new_zeros"), _ZERO_FILL),
}
# In training these update their running statistics, although their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}


def _is_composite(name: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"))


class Operator(NamedTuple):
    kernel: Callable[..., Any]
    name: str
    trait: int
    written: set[int | str]  # the positions and keywords of arguments
    unread: set[int | str]
    writes_if: int = -1  # the position of a flag


@_uncompiled
def describe_operator(op: Any) -> Operator:
    """Of an overload, or of its name in the dispatcher."""
    if isinstance(op, str):
        op = _torch._library.utils.lookup_op(op)
    schema = op._schema
    name = schema.name.removeprefix("aten::")
    aliases = [result.alias_info for result in schema.returns]
    gives_views = aliases and all(alias is not None and not alias.is_write for alias in aliases)
    becomes_view = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    # An op that PyTorch can take apart, such as `reshape`, may copy whatever its schema says.
    if (gives_views or becomes_view) and not _is_composite(op.name()):
        return Operator(op._op, name, _VIEW, set(), set())
    if name in _BATCH_NORMS and not op._overloadname.startswith("out"):
        return Operator(op._op, name, _PLAIN, {3, 4}, set(), writes_if=5)
    written: set[int | str] = set()
    unread: set[int | str] = set()
    for position, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.add(argument.name if argument.kwarg_only else position)
        if argument.is_out:
            unread.add(argument.name)
    if name in _OVERWRITES or name.startswith(("new_", "resize")) or name.endswith("_like"):
        unread.add(0)
    return Operator(op._op, name, _TRAITS.get(name, _PLAIN), written, unread)


@_uncompiled
def off_host(device: torch.device) -> torch.device | None:
    return None if device.type == "cpu" else device


# Tensors.

_BY_ROWS = ("values", "crow_indices", "col_indices")
_BY_COLUMNS = ("values", "ccol_indices", "row_indices")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROWS),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMNS),
}


@_uncompiled
def parts_of(tensor: Any) -> list[Tensor]:
    """The tensors with a storage of their own that it is made of. None if its memory is hidden."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in parts_of(each)]
    if torch.nn.parameter.is_lazy(tensor) or isinstance(tensor, _torch._subclasses.FakeTensor):
        return []
    if tensor.layout in _SPARSE_PARTS:
        with _C._SetExcludeDispatchKeyGuard(_KEY, True):
            return [getattr(tensor.detach(), name)() for name in _SPARSE_PARTS[tensor.layout]]
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return list(parts_of(_C._functorch.get_unwrapped(tensor)))
    return [tensor] if _C._has_storage(tensor) else []


@_uncompiled
def storage_users(tensor: Tensor) -> int:
    storages = [part.untyped_storage() for part in parts_of(tensor)]
    return sum(use_count(storage._cdata) for storage in storages)


@_uncompiled
def can_follow(tensor: Tensor) -> bool:
    """Whether a change of its `.data` can be seen. A compiler's sizes must not be compared."""
    return not is_compiling() and storage_access.is_plain(tensor)


@_uncompiled
def summary_of(tensor: Any) -> str:
    return f"[{tensor.type()} {'nested' if tensor.is_nested else list(tensor.shape)}]"


# Saved-tensor hooks that a decorated function may ignore.


def as_bystander(pack: Hook) -> Hook:
    """`pack`, marked as a hook that changes no result, under which `jit` still runs natively."""
    marked = functools.partial(pack)
    vars(marked)["is_bystander"] = True
    return marked


def is_bystander(hooks: object) -> bool:
    return isinstance(hooks, tuple) and hasattr(hooks[0], "is_bystander")


@contextlib.contextmanager
def bystanders_present() -> Iterator[None]:
    """Only in such a block does `jit` look for them, so that they cost nothing otherwise."""
    _native.count_bystanders(1)
    try:
        yield
    finally:
        _native.count_bystanders(-1)


def _take_bystanders() -> list[tuple[Hook, Hook]]:
    taken = []
    while is_bystander(hooks := _top_hooks()):
        taken.append(hooks)
        _pop_hooks()
    return taken


def _put_back(taken: list[tuple[Hook, Hook]]) -> None:
    for hooks in reversed(taken):
        _push_hooks(*hooks)


def step_aside() -> tuple[bool, list[tuple[Hook, Hook]]]:
    state = is_watching(), _take_bystanders()
    set_watching(False)
    return state


def come_back(state: tuple[bool, list[tuple[Hook, Hook]]]) -> None:
    set_watching(state[0])
    _put_back(state[1])


# Installing the tracker.


@functools.cache
def claim_key() -> object:
    """Leads the dispatch key to the tracker, for the rest of the process."""
    if _C._dispatch_has_backend_fallback(_KEY):
        raise RuntimeError(
            f"track: expected the dispatch key {_KEY_NAME} to be free, but this version of PyTorch "
            "or a library uses it. Install the version that finegrad's README names."
        )
    libraries = functools.cache(lambda namespace: _torch.library.Library(namespace, "IMPL"))
    # The fallback serves ops that are defined later. It cannot serve all, since PyTorch fails to
    # find it for a tensor subclass that runs its own kernels, as those of `torch.compile` do.
    libraries("_").fallback(_native.watch_op, _KEY_NAME)
    for name in _C._dispatch_get_all_op_names():
        watch = functools.partial(_native.watch_op, name)
        is_unwatched = name.removeprefix("aten::") in _UNWATCHED
        kernel = torch.library.fallthrough_kernel if is_unwatched else watch
        libraries(name.partition("::")[0]).m.impl(name, _KEY_NAME, kernel, False)
    # These dispatch in Python. The ops inside them are seen.
    _torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in _torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)
    os.register_at_fork(after_in_child=functools.partial(set_watching, False))
    return libraries


def _push_watched(pack: Hook | None, unpack: Hook | None) -> None:
    if not is_watching() or getattr(pack, "func", None) is _native.pack_tracked:
        _push_hooks(pack, unpack)
        return
    watched = functools.partial(_native.pack_tracked, pack, unpack)
    if pack is None or hasattr(pack, "is_bystander"):
        vars(watched)["is_bystander"] = True
    _push_hooks(watched, _native.unpack_tracked)


@contextlib.contextmanager
def _disable_hooks(original: Callable[[str], Any], message: str) -> Iterator[None]:
    """`torch.func` refuses to run under any saved-tensor hooks."""
    taken = _take_bystanders()
    try:
        with original(message):
            yield
    finally:
        _put_back(taken)


def _register_hooks(original: Callable[..., None], saved: Any, pack: Hook, unpack: Hook) -> None:
    """PyTorch lets one saved tensor have only one pair of hooks."""
    if not (isinstance(saved.data, _native.Packed) and saved.data.add_hooks(pack, unpack)):
        original(saved, pack, unpack)


_replacing = threading.RLock()
_replacements: dict[tuple[object, str], list[Any]] = {}  # the original, once for each open block


@contextlib.contextmanager
def replaced(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a block, calls of an attribute go to `wrapper`, with the original first.

    Blocks may overlap, as those of threads do, and then share the wrapper until the last ends.
    """
    with _replacing:
        blocks = _replacements.setdefault((owner, name), [])
        original = blocks[0] if blocks else getattr(owner, name)
        blocks.append(original)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        with _replacing:
            blocks.pop()
            if not blocks:
                setattr(owner, name, original)


def has_user_hooks() -> bool:
    hooks = _top_hooks()
    return hooks is not None and not is_bystander(hooks)


watched = functools.partial(_C._SetExcludeDispatchKeyGuard, _KEY, False)


def unwatched(hook: Hook) -> Hook:
    """`hook`, whose ops then reach no tracker, no `__torch_function__` and no compiler."""

    @_uncompiled
    def call(argument: Any) -> Any:
        with _C.DisableTorchFunction(), _C._SetExcludeDispatchKeyGuard(_KEY, True):
            return hook(argument)

    return call


could_leave = unwatched(storage_access.could_leave)


@contextlib.contextmanager
def bystanding(pack: Hook, unpack: Hook) -> Iterator[None]:
    """Sets saved-tensor hooks that change no result, and that `jit` and `torch.func` ignore."""
    hooks = torch.autograd.graph.saved_tensors_hooks(
        as_bystander(unwatched(pack)), unwatched(unpack)
    )
    disabling = replaced(torch.autograd.graph, "disable_saved_tensors_hooks", _disable_hooks)
    with bystanders_present(), disabling, hooks:
        yield


@contextlib.contextmanager
def watching(
    around_step: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[Callable[[], bool]]:
    """Leads this thread's ops and saves to whichever tracker is recording.

    `around_step` is entered for each backward that leaves gradients on the leaves. The block is
    given a query, which tells whether its saved-tensor hooks are still the innermost.
    """

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_step = (
            kwargs.get("accumulate_grad") and is_watching() and _C._current_graph_task_id() < 0
        )
        with around_step() if is_step else contextlib.nullcontext():
            return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (_autograd, "_push_saved_tensors_default_hooks", lambda _, *pair: _push_watched(*pair)),
            (torch.autograd.graph, "disable_saved_tensors_hooks", _disable_hooks),
            (_autograd.SavedTensor, "register_hooks", _register_hooks),
            (torch.autograd, "_engine_run_backward", run_backward),
        ):
            stack.enter_context(replaced(owner, name, wrapper))
        stack.enter_context(bystanders_present())
        set_watching(True)
        stack.callback(set_watching, False)
        if _autograd._saved_tensors_hooks_is_enabled():
            _push_watched(*(_top_hooks() or (None, None)))
            stack.callback(_pop_hooks)
        own = _top_hooks()
        yield lambda: bool(_top_hooks() == own)
