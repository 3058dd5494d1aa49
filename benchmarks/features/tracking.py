"""A training step under tracking, beside torch.profiler and TorchLens."""

import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import finegrad

from ..results import Row
from ..tables import times
from .instruments import at_most, duration, seconds

ROUNDS = 9

Tool = Callable[[nn.Module, Tensor], object]
"""Runs a forward and a backward pass, and gives its finished record of them."""


def untracked(model: nn.Module, x: Tensor) -> None:
    model(x).sum().backward()


def tracked(model: nn.Module, x: Tensor) -> object:
    with finegrad.track(model) as log:
        untracked(model, x)
    return log.tensors


def profiled(model: nn.Module, x: Tensor) -> object:
    """With the options under which it sees shapes, memory and modules."""
    with torch.profiler.profile(
        record_shapes=True, profile_memory=True, with_stack=True
    ) as profile:
        untracked(model, x)
    return profile.events()


def lensed(model: nn.Module, x: Tensor) -> object:
    import torchlens

    trace = torchlens.trace(model, x, capture=torchlens.options.CaptureOptions(backward_ready=True))
    return trace.log_backward(trace[trace.output_layers[0]].out.sum())


# TorchLens comes last, since it leaves its wrappers on PyTorch's functions.
TOOLS = {"`finegrad.track`": tracked, "`torch.profiler`": profiled, "TorchLens": lensed}


def compare(name: str, model: nn.Module, x: Tensor, rounds: int) -> Row:
    """Each step is set against the untracked ones on both sides of it."""

    def step(tool: Tool) -> float:
        model.zero_grad()
        return seconds(lambda: tool(model, x))

    tool = TOOLS[name]
    step(tool)
    plain, ratios = [step(untracked)], []
    for _ in range(rounds):
        watched = step(tool)
        plain.append(step(untracked))
        ratios.append(watched / statistics.mean(plain[-2:]))
    ratio = statistics.median(ratios)
    return {
        "Tool": name,
        "Untracked step": duration(statistics.median(plain)),
        "Time with the tool": times(ratio),
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Target": at_most(1.1 if tool is tracked else None, ratio),
    }


def transformer(layers: int = 6) -> tuple[nn.Module, Tensor]:
    """And its input."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return model, torch.randn(8, 128, 512)


def measure() -> Iterator[Row]:
    model, x = transformer()
    for name in TOOLS:
        yield compare(name, model, x, ROUNDS)
