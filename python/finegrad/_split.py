"""Forward, the inputs' gradients and the weights' gradients as separate passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegrad import _split_values as values
from finegrad._jit import Jitted, undecorated
from finegrad._native import Capture, Tape, stamps_of
from finegrad._split_graph import Graph
from finegrad._split_names import Names

Gradients = tuple[Any, ...]


class SavedTensor(NamedTuple):
    """Memory that is kept for a backward pass."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Saved:
    """What one forward pass keeps for its backward. Many may be alive, and be used in any order."""

    __slots__ = ("_arguments", "_halves", "_names", "_next", "_outputs", "_stamps", "_structure")
    _halves: Tape | Graph | None
    _next: str | None
    _arguments: values.Structure
    _structure: values.Structure
    _outputs: list[values.Kind]
    _names: list[str]
    _stamps: list[int]

    @property
    def tensors(self) -> list[SavedTensor]:
        """What the passes to come will read, apart from the module's own tensors."""
        return [SavedTensor(*found) for found in self._halves.tensors()] if self._halves else []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __repr__(self) -> str:
        counts = Counter(self.tensors)
        lines = [f"Saved: {sum(t.nbytes * n for t, n in counts.items()):,} bytes"]
        for (name, shape, dtype, nbytes), count in counts.items():
            kind = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
            times = f", {count} times" if count > 1 else ""
            lines.append(f"  {name}: {kind}, {nbytes:,} bytes{times}")
        return "\n".join(lines) if self._halves else "Saved: spent"

    def _by_name(self, gradients: list[Any]) -> dict[str, Tensor]:
        return {name: g for name, g in zip(self._names, gradients, strict=True) if g is not None}


class Passes:
    """The passes of one module or function. Print it for their programs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._jitted = Jitted(function, replay=False, check=False)
        self._names = Names(function)
        self._programs: object = None

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """The result, which has no autograd graph, and what its backward needs."""
        if torch.is_inference_mode_enabled():
            raise RuntimeError(
                "forward: inference mode keeps no gradients. Call the module itself."
            )
        saved = Saved()
        arguments, saved._arguments, args, kwargs = values.cut(args, kwargs)
        capture = Capture(self._programs is None)
        runner = self._jitted._finegrad_runner
        if runner is None:
            with torch.enable_grad():
                result = self._function(*args, **kwargs)
        else:
            result = capture.call(runner, self._function, args, kwargs)

        outputs, saved._structure = values.flatten(result)
        halves = (
            Tape(capture, outputs, arguments) if capture.is_taken else Graph(outputs, arguments)
        )
        saved._halves, saved._next = halves, None
        saved._outputs = [
            (out.shape, out.dtype, out.device) if isinstance(out, Tensor) else None
            for out in outputs
        ]
        saved._names = self._names.of(halves.weights, args, kwargs)
        saved._stamps = stamps_of(halves.weights)
        if self._programs is None:
            self._programs = self._describe(capture, halves, outputs, arguments, args, kwargs)
        if halves.is_fine_grained and self._jitted._finegrad_replay is False:
            self._jitted = Jitted(self._function, replay=None, check=False)
        return values.without_history(result, outputs, saved._structure), saved

    def backward_input(self, saved: Saved, /, *grad_out: Any) -> Gradients:
        """The gradient of each argument of `forward`, or None. `grad_out` is like its result."""
        halves = _halves_for("backward_input", saved)
        seeds = values.seeds_for("backward_input", grad_out, saved._structure, saved._outputs)
        saved._halves = None
        gradients, _ = halves.backward_input(seeds)
        saved._halves, saved._next = halves, "backward_weight"
        return values.by_argument(gradients, saved._arguments)

    def backward_weight(self, saved: Saved, /) -> dict[str, Tensor]:
        """The gradient of each weight that one reaches, at any time after `backward_input`."""
        halves = _halves_for("backward_weight", saved)
        saved._halves = None
        return saved._by_name(halves.backward_weight()[1])

    def backward(self, saved: Saved, /, *grad_out: Any) -> tuple[Gradients, dict[str, Tensor]]:
        """Both halves at once."""
        halves = _halves_for("backward", saved)
        seeds = values.seeds_for("backward", grad_out, saved._structure, saved._outputs)
        saved._halves = None
        gradients, of_weights = halves.backward(seeds)
        return values.by_argument(gradients, saved._arguments), saved._by_name(of_weights)

    def __repr__(self) -> str:
        if self._programs is None:
            return "forward, backward_input and backward_weight: forward has not run yet"
        return str(self._programs).rstrip()

    def _describe(
        self,
        capture: Capture,
        halves: Tape | Graph,
        outputs: list[Any],
        arguments: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> object:
        names = values.argument_names(self._function, args, kwargs)
        if isinstance(halves, Graph):
            return halves.describe(names, self._names.of(halves.weights, args, kwargs))
        passed = {id(argument) for argument in arguments}
        others = [tensor for tensor in capture.used() if id(tensor) not in passed]
        names += Names(self._function).of(others, args, kwargs)
        return capture.programs(outputs, arguments + others, names, len(arguments))


def split(function: Callable[..., Any], /) -> Passes:
    """Separate passes for a module or a function, for callers who schedule them themselves.

    A module's weights are its parameters. A function's are the tensors that it uses, that require
    a gradient and that are not arguments.
    """
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"split: expected a function, a method or a module, got {function!r}.")
    return Passes(undecorated(function))


def _halves_for(step: str, saved: Saved) -> Tape | Graph:
    if not isinstance(saved, Saved):
        raise TypeError(f"{step}: expected the `saved` of forward, got {type(saved).__name__}.")
    halves = saved._halves
    if halves is None:
        raise RuntimeError(
            f"{step}: this `saved` is spent: a backward pass has freed it. Run forward again."
        )
    if saved._next not in (None, step):
        raise RuntimeError(
            f"{step}: backward_input has already used this `saved`. Only backward_weight is left."
        )
    if saved._next is None and step == "backward_weight":
        raise RuntimeError(
            f"{step}: expected a `saved` that backward_input has seen. Run that first."
        )
    if (stamps := stamps_of(halves.weights)) != saved._stamps:
        name = next(
            n for n, a, b in zip(saved._names, stamps, saved._stamps, strict=True) if a != b
        )
        raise RuntimeError(
            f"{step}: the weight {name!r} has changed since this `saved` was made. "
            "Finish its backward passes before the optimizer's step."
        )
    halves.require_unchanged(step)
    return halves
