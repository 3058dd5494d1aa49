"""What kernels need of PyTorch on a CUDA device: NVRTC, memory, the stream, and large products."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finegrad._call.pytorch import DisableAutocast
from finegrad._call.transfers import flat
from finegrad._native import CudaDriver, Nvrtc

Step = Callable[[Sequence[Tensor]], None]
"""Work between two graphs, given the bases of a run. The last of those is its scratch."""


def find_nvrtc() -> str:
    """The library that came with PyTorch, or else its name for the system's loader."""
    major = (torch.version.cuda or "*").partition(".")[0]
    name = f"libnvrtc.so.{major}"
    folders = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    found = (path for folder in folders for path in sorted(folder.glob(f"nvidia/*/lib/{name}")))
    return str(next(found, name))


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "finegrad", "kernels")


def compile_cached(compiler: Nvrtc, source: str, architecture: int) -> bytes:
    """An entry starts with the digest of its code. A cache that cannot be used is left alone."""
    key = f"{compiler.identity()} {architecture}\n{source}"
    path = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()
    try:
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    except OSError:
        pass
    code = compiler.compile(source, architecture)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    except OSError:
        pass
    return code


class Gpu:
    """One device. `python/native/cuda/kernel_executor.cpp` reads these members by name."""

    def __init__(self, device: torch.device, driver: str, nvrtc: str) -> None:
        self.device = device
        self.driver = CudaDriver(driver, device.index)
        self.compile = functools.partial(compile_cached, Nvrtc(nvrtc))
        self.must_repeat = torch.are_deterministic_algorithms_enabled
        self._module = torch.get_device_module(device)

    def current_stream(self) -> int:
        return int(self._module.current_stream(self.device).cuda_stream)

    def allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def upload(self, data: bytes) -> Tensor:
        return torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8).to(self.device)


def libraries(device: torch.device) -> tuple[str, str] | None:
    """The driver and the compiler for a device; None if it is not one of NVIDIA's."""
    is_nvidias = device.type == "cuda" and torch.version.cuda is not None
    return ("libcuda.so.1", find_nvrtc()) if is_nvidias else None


@functools.cache
def gpu_for(device: torch.device) -> Gpu:
    found = libraries(device)
    assert found is not None
    return Gpu(device, *found)


def _at(base: Tensor, dtype: torch.dtype, start: int, sizes: Any, strides: Any) -> Tensor:
    """The elements from `start` bytes after the first of a base, which may have any dtype."""
    typed = base if base.dtype == dtype else flat(base).view(dtype)
    return typed.as_strided(sizes, strides, typed.storage_offset() + start // dtype.itemsize)


def product_step(dtype: torch.dtype, adds: bool, *matrices: tuple[Any, ...]) -> Step:
    def run(bases: Sequence[Tensor]) -> None:
        out, a, b = (_at(bases[base], dtype, *place) for base, *place in matrices)
        if len(out) == 1:
            out[0].addmm_(a[0], b[0], beta=int(adds))
        else:
            out.baddbmm_(a, b, beta=int(adds))

    return run


def routine_step(module: Any, places: Sequence[Any], outputs: int, failure: int) -> Step:
    """`places` are the dtype, start and size in the scratch of each output, then of each input."""

    def run(bases: Sequence[Tensor]) -> None:
        scratch = bases[-1]
        arguments = [_at(scratch, dtype, start, (size,), (1,)) for dtype, start, size in places]
        with DisableAutocast():
            _, *results, is_sound = module(scratch, *arguments[outputs:])
        for target, result in zip(arguments[:outputs], results, strict=True):
            target.copy_(result)
        if is_sound is not None:
            scratch[0].masked_fill_(~is_sound & (scratch[0] == 0), failure)

    return run
