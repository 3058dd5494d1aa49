"""Calls the forward and backward passes in cpp/handwritten, with no autograd between them."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .step import Forward, Passes, Stepper, run_passes
from .workloads import Workload, neuron_dag

LIBRARY = Path(__file__).parent / "cpp/handwritten/libhandwritten.so"


def bind(name: str, tensors: int) -> Callable[..., None]:
    """A C function that takes a size, and then the data of some contiguous tensors."""
    function = ctypes.CDLL(str(LIBRARY))[name]
    function.argtypes = [ctypes.c_int64, *[ctypes.c_void_p] * tensors]
    function.restype = None
    return lambda size, *arguments: function(size, *map(Tensor.data_ptr, arguments))


def garch(_scale: int) -> Forward:
    run_forward, run_backward = bind("garch_forward", 4), bind("garch_backward", 5)

    def forward(returns: Tensor, raw: Tensor) -> Passes:
        days = returns.numel()
        variances, likelihood = torch.empty_like(returns), torch.empty(())
        run_forward(days, returns, raw, variances, likelihood)

        def backward(grad: Tensor) -> list[Tensor]:
            grad_raw = torch.empty_like(raw)
            run_backward(days, returns, raw, variances, grad, grad_raw)
            return [grad_raw]

        return likelihood, backward

    return forward


def neurons(scale: int) -> Forward:
    run_forward, run_backward = bind("neuron_dag_forward", 6), bind("neuron_dag_backward", 7)
    sources = torch.tensor(list(neuron_dag.wiring(scale).values()))

    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Passes:
        count, batch = bias.numel(), x.size(0)
        values, out = torch.empty(count, batch), torch.empty(batch, neuron_dag.OUTPUTS)
        run_forward(count, sources, x, weight, bias, values, out)

        def backward(grad: Tensor) -> list[Tensor]:
            gradients = [torch.empty_like(leaf) for leaf in (x, weight, bias)]
            run_backward(count, sources, weight, values, grad, *gradients)
            return gradients

        return out, backward

    return forward


def grid_cuts(_scale: int) -> Forward:
    run_forward = bind("lateral_planes_forward", 2)
    run_backward = bind("lateral_planes_backward", 3)

    def forward(x: Tensor) -> Passes:
        planes, out = x.size(0) * x.size(1), torch.empty_like(x)
        run_forward(planes, x, out)

        def backward(grad: Tensor) -> list[Tensor]:
            grad_x = torch.empty_like(x)
            run_backward(planes, out, grad, grad_x)
            return [grad_x]

        return out, backward

    return forward


PROGRAMS = {"garch_likelihood": garch, "lateral_planes": grid_cuts, "neuron_dag": neurons}


def stepper(name: str, workload: Workload, scale: int) -> Stepper:
    forward = PROGRAMS[name](scale)
    return lambda seed: run_passes(forward, workload.inputs(seed))
