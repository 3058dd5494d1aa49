"""Times a training step under tracking, beside torch.profiler and TorchLens:
python -m benchmarks.tracking"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import finegrad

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


def seconds(tool: Tool, model: nn.Module, x: Tensor) -> float:
    model.zero_grad()
    start = time.perf_counter()
    tool(model, x)
    return time.perf_counter() - start


def compare(name: str, tool: Tool, model: nn.Module, x: Tensor, rounds: int) -> None:
    """Each step is set against the untracked ones on both sides of it."""
    seconds(tool, model, x)
    plain, ratios = [seconds(untracked, model, x)], []
    for _ in range(rounds):
        watched = seconds(tool, model, x)
        plain.append(seconds(untracked, model, x))
        ratios.append(watched / statistics.mean(plain[-2:]))
    step, ratio = statistics.median(plain), statistics.median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {step * 1e3:,.0f} | {ratio:.2f}x | {spread} |", flush=True)


def main() -> None:
    # TorchLens comes last, since it leaves its wrappers on PyTorch's functions.
    tools = {"finegrad.track": tracked, "torch.profiler": profiled, "TorchLens": lensed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=tools)
    options = parser.parse_args()
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6), torch.randn(8, 128, 512)
    print("| Tool | Untracked step, ms | With the tool | Range |")
    print("| --- | --- | --- | --- |")
    for name, tool in tools.items():
        if options.only in (None, name):
            compare(name, tool, model, x, options.rounds)


if __name__ == "__main__":
    main()
