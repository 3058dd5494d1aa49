"""The submodules that an exported graph may call. They need only PyTorch.

Each is pickled with the text of this file, so it loads where this package is not installed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

SOURCE: str  # that text, which whoever runs it provides
MAKE = "exec(SOURCE, globals()) or object.__new__(globals()[kind])"


class _SelfContained(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind = type(self)
        names = {"__name__": kind.__module__, "SOURCE": SOURCE, "kind": kind.__name__}  # noqa: F821
        return eval, (MAKE, names), self.__getstate__()  # type: ignore[no-untyped-call]


class WithBackward(_SelfContained):
    """Gives values a history. There is a backward graph for each choice of them in `seeded`."""

    def __init__(self, seeded: Sequence[tuple[bool, ...]], graphs: Sequence[nn.Module]) -> None:
        super().__init__()
        self.seeded = list(seeded)
        self.graphs = nn.ModuleList(graphs)

    def forward(
        self, values: Sequence[Tensor], inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Any:
        return ExportedFunction.apply(self, values, saved, *inputs)  # type: ignore[no-untyped-call]


class ExportedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: WithBackward, values: Sequence[Tensor], saved: Sequence[Tensor], *_: Any
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.module = module
        ctx.kinds = [(value.shape, value.dtype, value.device) for value in values]
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "export: expected a backward pass without create_graph, since this module has a "
                "backward graph of its own. For higher derivatives, call the original function."
            )
        seeded = tuple(seed is not None for seed in seeds)
        if not any(seeded):
            return (None,) * len(ctx.needs_input_grad)
        choices = ctx.module.seeded
        graph = ctx.module.graphs[choices.index(seeded) if seeded in choices else 0]
        filled = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if seed is None else seed
            for seed, (shape, dtype, device) in zip(seeds, ctx.kinds, strict=True)
        ]
        return None, None, None, *graph(*filled, *ctx.saved_tensors)


class ForEachLane(_SelfContained):
    """Runs an op once on all its lanes, which are dimension 0 of the inputs that have any."""

    def __init__(self, op: nn.Module, in_dims: tuple[int | None, ...]) -> None:
        super().__init__()
        self.op, self.in_dims = op, in_dims

    def forward(self, *inputs: Tensor) -> Any:
        return torch.vmap(self.op, self.in_dims)(*inputs)


class GradientOf(_SelfContained):
    """From an op's inputs and then its seeds, the gradients of the inputs that are `wanted`."""

    def __init__(self, op: nn.Module, wanted: Sequence[int], seeded: Sequence[int]) -> None:
        super().__init__()
        self.op, self.wanted, self.seeded = op, list(wanted), list(seeded)

    def forward(self, *tensors: Tensor) -> Any:
        inputs, seeds = list(tensors[: -len(self.seeded)]), tensors[-len(self.seeded) :]

        def run(*wanted: Tensor) -> tuple[Tensor, ...]:
            for position, tensor in zip(self.wanted, wanted, strict=True):
                inputs[position] = tensor
            outputs = self.op(*inputs)
            return tuple(outputs[position] for position in self.seeded)

        return torch.func.vjp(run, *(inputs[position] for position in self.wanted))[1](seeds)


# No module has this name, and torch.compile would try to import one.
del globals()["__name__"]
