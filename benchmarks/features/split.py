"""Split passes beside PyTorch's autograd."""

import statistics
from collections.abc import Callable, Iterator

import torch
from torch import nn

import finegrad

from ..results import Row
from ..tables import times
from .instruments import at_least, duration, seconds

ROUNDS, ROUND_SECONDS = 15, 0.02
SIZES = (16, 64, 256, 1024, 2048)


def cases() -> Iterator[tuple[str, nn.Module, tuple[int, int], float]]:
    """Each with the shape of its input, and the speed-up that it is to reach."""
    for size in SIZES:
        for batch in sorted({1, 32, min(size, 1024)}):
            yield f"Linear {size} x {size}, batch {batch}", nn.Linear(size, size), (batch, size), 1
    mlp = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
    yield "MLP 16-64-2, batch 256", mlp, (256, 16), 2


def steps(module: nn.Module, shape: tuple[int, int]) -> list[Callable[[], list[torch.Tensor]]]:
    """Autograd, `backward`, and the two halves. Each gives all gradients."""
    x = torch.randn(shape, requires_grad=True)
    seed = torch.randn_like(module(x))
    leaves = [x, *module.parameters()]
    passes = finegrad.split(module)

    def at_once() -> list[torch.Tensor]:
        of_inputs, of_weights = passes.backward(passes.forward(x)[1], seed)
        return [*of_inputs, *of_weights.values()]

    def in_halves() -> list[torch.Tensor]:
        _, saved = passes.forward(x)
        return [*passes.backward_input(saved, seed), *passes.backward_weight(saved).values()]

    return [lambda: list(torch.autograd.grad(module(x), leaves, seed)), at_once, in_halves]


def measure() -> Iterator[Row]:
    for name, module, shape, target in cases():
        contenders = steps(module, shape)
        for step in contenders:
            torch.testing.assert_close(step(), contenders[0](), rtol=1e-3, atol=1e-3)
        count = max(1, round(ROUND_SECONDS / seconds(contenders[0], 3)))
        rounds = [[seconds(step, count) for step in contenders] for _ in range(ROUNDS)]
        at_once, in_halves = (statistics.median(r[0] / r[i] for r in rounds) for i in (1, 2))
        yield {
            "Module": name,
            "Autograd": duration(statistics.median(r[0] for r in rounds)),
            "Speed-up of `backward`": times(at_once),
            "Speed-up in halves": times(in_halves),
            "Target": at_least(target, min(at_once, in_halves)),
        }
