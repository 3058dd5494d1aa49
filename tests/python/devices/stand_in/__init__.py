"""A device and a driver that stand in for a GPU. Kernels are compiled for the host and run there.

PyTorch cannot forget a device, and cannot fork once it has one, so `install` is for a process of
its own.
"""

import contextlib
import ctypes
import hashlib
import inspect
import re
import subprocess
import threading
import types
from pathlib import Path

import torch

from finegrad import _cuda

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
BUILD = ROOT / "build" / "stand_in"
NAME = "standin"
_optimisation = []


@contextlib.contextmanager
def optimised():
    """For kernels that take longer to run than to compile."""
    _optimisation.append("-O1")
    try:
        yield
    finally:
        _optimisation.pop()


def build(source, *options):
    """The path of a shared library, which is compiled only once."""
    options = [str(option) for option in options]
    headers = [(HERE / "host.h").read_text(), (ROOT / "src/finegrad/cuda/api.h").read_text()]
    key = repr([source, options, headers, torch.__version__])
    library = BUILD / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{threading.get_native_id()}")
        command = ["g++", "-shared", "-fPIC", "-o", partial, "-x", "c++", "-", *options]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(library)
    return str(library)


class Counters:
    """The global integers of a library, as attributes."""

    def __init__(self, path, prefix):
        self.library, self.prefix = ctypes.CDLL(path), prefix

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self.library, self.prefix + name).value


class StandIn:
    """What `torch.cuda` is to CUDA, and what the tests can see of the driver."""

    def __init__(self):
        folder = Path(torch.__file__).parent
        nvidias = Path(_cuda.find_nvrtc()).parents[1] / "include"
        device = build(
            (HERE / "device.cpp").read_text(),
            *("-std=c++20", "-isystem", folder / "include", f"-L{folder / 'lib'}"),
            *("-lc10", "-ltorch_cpu"),
        )
        self.driver_path = build(
            (HERE / "driver.cpp").read_text(), "-std=c++17", "-I", nvidias, "-I", ROOT / "src"
        )
        self.counts = Counters(device, "stand_in_")
        self.driver = Counters(self.driver_path, "driver_")
        self.stream = 0
        self.sources = []
        """Of each plan that was compiled."""

    def compile_for_host(self, _nvrtc, source, _architecture):
        self.sources.append(source)
        entries = "".join(f"ENTRY({name})\n" for name in re.findall(r"void (finegrad_\d+)", source))
        options = "-std=c++17", *_optimisation, "-ffp-contract=off", "-fno-strict-aliasing"
        # A GPU faults at a misaligned address, which the host would accept.
        strict = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
        return build(source + entries, *options, *strict, "-include", HERE / "host.h").encode()

    def fail_in(self, call):
        (ctypes.c_char * 64).in_dll(
            self.driver.library, "driver_failing_call"
        ).value = call.encode()

    def current_stream(self, _device=None):
        return types.SimpleNamespace(cuda_stream=self.stream)

    @contextlib.contextmanager
    def _generator(self):
        self.counts.library.stand_in_swap_generators()
        try:
            yield torch.default_generator
        finally:
            self.counts.library.stand_in_swap_generators()

    def get_rng_state(self, _device=None):
        with self._generator() as generator:
            return generator.get_state()

    def set_rng_state(self, state, _device=None):
        with self._generator() as generator:
            generator.set_state(state)

    def manual_seed_all(self, seed):
        with self._generator() as generator:
            generator.manual_seed(seed + 1)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def is_available(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def synchronize(self, _device=None):
        """Its work is done by the time that it is asked for."""


def _gru_cell(input_gates, hidden_gates, state, input_bias=None, hidden_bias=None):
    """PyTorch takes this op for granted on any device but the CPU."""
    outer, inner = (input_gates + input_bias).chunk(3, 1), (hidden_gates + hidden_bias).chunk(3, 1)
    reset, update = ((outer[i] + inner[i]).sigmoid() for i in (0, 1))
    return (outer[2] + reset * inner[2]).tanh().lerp(state, update), state


def _narrowed(op):
    def run(*operands):
        with torch.autocast(NAME, enabled=False):
            return op(*(x.bfloat16() for x in operands))

    return run


def install():
    torch.utils.rename_privateuse1_backend(NAME)
    stand_in = StandIn()
    # A census takes these for a part of PyTorch, as it does those of `torch.cuda`.
    for function in map(inspect.unwrap, vars(StandIn).values()):
        if inspect.isfunction(function):
            function.__code__ = function.__code__.replace(co_filename=torch.__file__)
    torch._register_device_module(NAME, stand_in)
    torch.library.impl("aten::_thnn_fused_gru_cell", "AutogradPrivateUse1", _gru_cell)
    stand_in.fallbacks = torch.library.Library("_", "IMPL")
    stand_in.fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.library.impl("aten::matmul", "AutocastPrivateUse1", _narrowed(torch.matmul))
    _cuda.libraries = lambda _device: (stand_in.driver_path, _cuda.find_nvrtc())
    _cuda.compile_cached = stand_in.compile_for_host
    return stand_in
