"""Times finegrad against `vectorised` on a GPU: `python -m benchmarks.cuda`."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import finegrad

from .step import TOLERANCE, Step, output_weights, relative_error
from .workloads import NAMES, load

# How many times faster than `vectorised` the kernels are to be, on an H100 at scale 10.
TARGETS = {"lateral_planes": 3.0, "neuron_dag": 3.0}
WARM_UP = 8
WAYS = {"default": "0", "kernels": "1"}


class OnDevice:
    """A workload whose tensors are on a device, with the values that they have on the CPU."""

    def __init__(self, name: str, device: torch.device, scale: int = 1) -> None:
        self.device, self.on_cpu = device, load(name, scale)
        self._weights: torch.Tensor | None = None
        with device:
            workload = load(name, scale)
        self.loops, self.vectorised, self.params = (
            workload.loops,
            workload.vectorised,
            workload.params,
        )
        for ours, theirs in zip(self.params, self.on_cpu.params, strict=True):
            ours.detach().copy_(theirs.detach())

    def _move(self, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._move, value)) if type(value) in (list, tuple) else value
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().to(self.device).requires_grad_(value.requires_grad)

    def step(self, function: Callable[..., torch.Tensor], seed: int) -> Step:
        """Times a forward and a backward pass, from an idle device until it is idle again."""
        arguments = self._move(self.on_cpu.inputs(seed))
        leaves = [x for x in (*arguments, *self.params) if torch.is_tensor(x) and x.requires_grad]
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        started = time.perf_counter()
        with self.device:
            output = function(*arguments)
        if self._weights is None or self._weights.shape != output.shape:
            self._weights = output_weights(output.shape, output.dtype).to(self.device)
        results = (
            output,
            *torch.autograd.grad(output, leaves, self._weights, materialize_grads=True),
        )
        synchronize()
        seconds = time.perf_counter() - started
        if any(x.device != self.device for x in results):
            raise RuntimeError("a result or a gradient has left the device")
        return Step(seconds, [x.detach().cpu().numpy() for x in results])


class Timing(NamedTuple):
    seconds: float
    error: float
    executor: str


def measure(workload: OnDevice, repeats: int) -> tuple[float, dict[str, Timing]]:
    """Medians for `vectorised` and for each way, which take turns on the same fresh inputs."""
    functions = {}
    for way, kernels in WAYS.items():
        os.environ["FINEGRAD_KERNELS"] = kernels
        functions[way] = finegrad.jit(workload.loops)
        for seed in range(WARM_UP):
            workload.step(functions[way], seed)
    workload.step(workload.vectorised, 0)
    baseline, seconds, errors = [], {way: [] for way in WAYS}, dict.fromkeys(WAYS, 0.0)
    for seed in range(WARM_UP, WARM_UP + repeats):
        expected = workload.step(workload.vectorised, seed)
        baseline.append(expected.seconds)
        for way, function in functions.items():
            os.environ["FINEGRAD_KERNELS"] = WAYS[way]
            step = workload.step(function, seed)
            seconds[way].append(step.seconds)
            errors[way] = max(errors[way], relative_error(step, expected))
    return statistics.median(baseline), {
        way: Timing(
            statistics.median(seconds[way]), errors[way], finegrad.explain(f).executor or "pytorch"
        )
        for way, f in functions.items()
    }


def report(device: torch.device, names: list[str], scale: int, repeats: int) -> bool:
    """Prints a row for each workload that has a `vectorised`. False if a result is wrong."""
    print(f"{'':18}{'vectorised':>12}" + "".join(f"{way:>18}" for way in WAYS) + "  target")
    is_right = True
    for name in names:
        workload = OnDevice(name, device, scale)
        if workload.vectorised is None:
            continue
        baseline, timings = measure(workload, repeats)
        cells = [f"{baseline / t.seconds:.2f}x {t.executor}" for t in timings.values()]
        target = TARGETS.get(name, 1.0)
        verdict = "met" if baseline / timings["kernels"].seconds >= target else "MISSED"
        if max(timing.error for timing in timings.values()) > TOLERANCE:
            is_right, verdict = False, "WRONG RESULT"
        row = f"{name:18}{baseline * 1e3:9.3f} ms" + "".join(f"{cell:>18}" for cell in cells)
        print(f"{row}  {target:.0f}x {verdict}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help="all by default")
    parser.add_argument("--scale", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"expected some of {', '.join(NAMES)}; got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        print("SKIPPED: the benchmarks need a CUDA device, and PyTorch sees none.")
        return
    print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}, scale {options.scale}")
    print("Speed-ups of a forward and backward pass over `vectorised`, and where each ran.")
    names = options.names or NAMES
    sys.exit(not report(torch.device("cuda", 0), names, options.scale, options.repeats))


if __name__ == "__main__":
    main()
