"""Transfers for a call whose tensors are not on the CPU. The native module reads them by name."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from finegrad._call import modes, pytorch
from finegrad._call.templates import map_leaves
from finegrad._call.traits import traits_of

Device = torch.device
DType = torch.dtype
CPU = torch.device("cpu")
move = Tensor.to
cuda = Tensor.cuda
OutOfMemoryError = torch.OutOfMemoryError

_cuda: Any = torch.cuda

# Past this many bytes, joining the pieces of a transfer costs more than it saves.
_LARGEST_JOINED = 1 << 24
_MAKE_NO_TENSORS = frozenset(("_parse_to", "is_pinned", "pin_memory"))
_NEED_THE_DEVICE = frozenset(
    """__array__ __cuda_array_interface__ __dlpack__ __dlpack_device__ data_ptr get_device numpy
    pin_memory record_stream""".split()  # noqa: SIM905
)


def _module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`; None for a device without memory, or one that is not there."""
    module: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") and module.is_available() else None


def resolve(name: Any) -> torch.device:
    """The device, with its index, on which PyTorch would put a tensor. Meta if it would refuse."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        return torch.device("meta")
    if device.type == "cpu":
        return CPU
    module = _module_of(device)
    if device.index is not None or module is None:
        return device
    return torch.device(device.type, getattr(module, "current_device", int)())


def will_do(device: torch.device) -> bool:
    """Whether a call can have it. No transfer may be part of the user's own CUDA graph."""
    if device.type == "cuda" and _cuda.is_initialized():
        return not _cuda.is_current_stream_capturing()
    return _module_of(device) is not None


def default_device() -> torch.device | None:
    """The default device, if a call can have it and no other mode is active."""
    mode = modes.only_device_mode()
    device = None if mode is None else resolve(mode.device)
    if device is None or not will_do(device):
        return None
    modes.FOLLOWED_MODES.add(mode)
    return device


def suit_a_plan(tensors: Sequence[Any]) -> bool:
    """Whether all are plain tensors of one dtype of finegrad's, on one device that will do."""
    if not all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_cpu for x in tensors):
        return False
    (dtype, device), *others = {(x.dtype, x.device) for x in tensors}
    return not others and dtype in (torch.float32, torch.float64) and will_do(device)


def makes_tensors(function: Any) -> bool:
    return traits_of(function).name not in _MAKE_NO_TENSORS


def needs_the_device(function: Any) -> bool:
    return traits_of(function).name in _NEED_THE_DEVICE


def tolerance(has_float32: bool, convolves: bool) -> float:
    """How far a device's result may lie from the host's, relative to its norm."""
    if not has_float32:
        return 1e-9
    backends: Any = torch.backends
    kinds = [backends.cuda.matmul, backends.cudnn.conv] if convolves else [backends.cuda.matmul]
    return 2e-2 if any(kind.fp32_precision == "tf32" for kind in kinds) else 2e-4


def flat(tensor: Tensor) -> Tensor:
    """The memory from its first element to its last."""
    if tensor.is_contiguous():
        return tensor.as_strided((tensor.numel(),), (1,))
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided((1 + sum((size - 1) * step for size, step in steps),), (1,))


def window(start: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A tensor on the memory that follows `start`. It is no view, and has its own version."""
    if 0 in sizes:
        return start.new_empty_strided(sizes, strides)
    return start.as_strided(sizes, strides, start.storage_offset() + offset).data


def upload(values: Tensor, device: torch.device) -> Tensor:
    """CUDA takes pageable memory before it returns, so only there need nothing wait."""
    return values.to(device, non_blocking=device.type == "cuda" and not values.is_pinned())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write the memory that a tensor spans, without advancing its version."""
    flat(tensor.data).copy_(upload(values, tensor.device))


def _transfer(pieces: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    sizes = [len(piece) for piece in pieces]
    if len(pieces) > 1 and sum(sizes) <= _LARGEST_JOINED:
        pieces = torch.split(torch.cat(list(pieces)).cpu(), sizes)
    for piece, target in zip(pieces, targets, strict=True):
        target.copy_(piece)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat copies of the memory that each spans."""
    pieces = [flat(tensor) for tensor in tensors]
    copies = [torch.empty_like(piece, device=CPU) for piece in pieces]
    _transfer(*([x.view(torch.uint8) for x in side if len(x)] for side in (pieces, copies)))
    return copies


class _Shadow:
    """Room on the host for one storage. Only the pages of what is fetched are ever touched."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self.remote = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.local = torch.from_numpy(np.empty(storage.nbytes(), np.uint8))
        self._edges: list[int] = []  # where the fetched ranges begin and end, in turn

    def claim(self, begin: int, end: int) -> list[slice]:
        """The parts of this range that were not yet fetched."""
        i, j = bisect.bisect_left(self._edges, begin), bisect.bisect_right(self._edges, end)
        first, last = [begin][i % 2 :], [end][j % 2 :]
        gaps = first + self._edges[i:j] + last
        self._edges[i:j] = first + last
        return [slice(a, b) for a, b in zip(gaps[::2], gaps[1::2], strict=True) if a < b]


class HostCopies:
    """The copies of one call's tensors, which overlap as those do.

    `expected` lists what the function's last body fetched while it ran, such as its parameters.
    That joins this call's first transfer.
    """

    def __init__(self, device: torch.device, expected: list[Any] | None) -> None:
        self._device = device
        self._expected = [] if expected is None else expected
        self._shadows: dict[int, _Shadow] = {}

    def of(self, tensors: Sequence[Tensor], in_body: bool) -> list[Tensor]:
        """A flat copy of the memory that each spans."""
        ranges = []
        for tensor in tensors:
            begin = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
            ranges.append((tensor.untyped_storage(), begin, begin + flat(tensor).nbytes))
        self._fetch(ranges if self._shadows else ranges + self._take_expected())
        if in_body:
            self._expected += [(weakref.ref(storage), *rest) for storage, *rest in ranges]
        return [
            self._shadows[id(storage)].local[begin:end].view(tensor.dtype)
            if begin < end
            else torch.empty(0, dtype=tensor.dtype, device=CPU)
            for tensor, (storage, begin, end) in zip(tensors, ranges, strict=True)
        ]

    def _take_expected(self) -> list[Any]:
        ranges = [(reference(), *rest) for reference, *rest in self._expected]
        self._expected.clear()
        return [
            (storage, begin, end)
            for storage, begin, end in ranges
            if storage is not None and storage.device == self._device and end <= storage.nbytes()
        ]

    def _fetch(self, ranges: Sequence[tuple[UntypedStorage, int, int]]) -> None:
        pieces, targets = [], []
        for storage, begin, end in ranges:
            if id(storage) not in self._shadows:
                self._shadows[id(storage)] = _Shadow(storage)
            shadow = self._shadows[id(storage)]
            for part in shadow.claim(begin, end):
                pieces.append(shadow.remote[part])
                targets.append(shadow.local[part])
        _transfer(pieces, targets)


class DeviceGenerator:
    """A device's default generator, as far as its state goes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, _module_of(device)
        self._size = len(self._module.get_rng_state(device))

    def get_state(self) -> Tensor:
        """Padded to whole words, as a plan saves it."""
        state = self._module.get_rng_state(self._device)
        return torch.cat([state, state.new_zeros(-self._size % 8)])

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state[: self._size].clone(), self._device)


def on_device(function: Callable[..., Any], device: torch.device) -> Any:
    """`function` for host copies, run on the device so that it draws what PyTorch would."""

    def run(*args: Any, **kwargs: Any) -> Any:
        pairs: list[tuple[Tensor, Tensor]] = []

        def send(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            pairs.append((value, value.to(device)))
            return pairs[-1][1]

        def bring_back(value: Any) -> Any:
            for original, sent in pairs:
                if value is sent:
                    return original.copy_(sent) if sent._version else original
            return value.cpu() if isinstance(value, Tensor) else value

        args, kwargs = map_leaves((args, kwargs), send)
        if not pairs or kwargs.get("device") is not None:
            kwargs["device"] = device
        return map_leaves(function(*args, **kwargs), bring_back)

    return run


def module_runner(module: Any, device: torch.device) -> Callable[[Sequence[Tensor]], Any]:
    """Runs an exported program. Gives its arena and its outputs, or None if a check fails."""
    forward = module.to(device).forward
    anchor = torch.empty(0, device=device)
    constants = {_identity(buffer) for buffer in module.buffers()}

    def run(inputs: Sequence[Tensor]) -> Any:
        with pytorch.DisableAutocast():
            arena, *outputs, is_sound = forward(anchor, *map(flat, inputs))
        if is_sound is not None and not is_sound.item():
            return None
        results = [arena.view(torch.bool)]
        taken = constants.union(map(_identity, [arena, *inputs]))
        for output in outputs:
            is_own = _identity(output) not in taken and output.is_contiguous()
            results.append(
                output if is_own else output.clone(memory_format=torch.contiguous_format)
            )
            taken.add(_identity(output))
        return results

    return run


def _identity(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def flat_gradient(size: int, seeds: Sequence[tuple[Tensor, Any, Any, int]]) -> Tensor:
    """The gradient of a whole root, from those of views of it and where each lies."""
    first = seeds[0][0]
    if len(seeds) == 1 and first.numel() == size:
        total = first.new_empty(size)
        total.as_strided(*seeds[0][1:]).copy_(first)
        return total
    total = first.new_zeros(size)
    for seed, sizes, strides, offset in seeds:
        total.as_strided(sizes, strides, offset).add_(seed)
    return total
