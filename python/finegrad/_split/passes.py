"""Forward, the inputs' gradients and the weights' gradients as separate passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegrad import _native
from finegrad._jit.decorator import Jitted, undecorated
from finegrad._native import Saved
from finegrad._split.graph import Graph
from finegrad._split.names import Found, find_names
from finegrad._split.values import argument_names

Gradients = tuple[Any, ...]

_LEFT_OUT: Any = ...
_FORMAT = 1  # of a pickle


class Passes:
    """The passes of one module or function. Print it for their programs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._start(function)

    def _start(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._jitted = Jitted(function, replay=False, check=False)
        self._known = Found([], [], [], [])
        self._programs: object = None

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """The result, which has no autograd graph, and what its backward needs."""
        if torch.is_inference_mode_enabled():
            raise RuntimeError("forward: inference mode keeps no gradients. Call the module.")
        return _native.split_forward(self, args, kwargs)

    def backward_input(self, saved: Saved, grad_out: Any = _LEFT_OUT, *more: Any) -> Gradients:
        """The gradient of each argument of `forward`, or None. `grad_out` is like its result."""
        given = () if grad_out is _LEFT_OUT else (grad_out, *more)
        return _native.split_backward_input(saved, given)[0]

    def backward_weight(self, saved: Saved) -> dict[str, Tensor]:
        """The gradient of each weight that one reaches, at any time after `backward_input`."""
        return _native.split_backward_weight(saved, ())[1]

    def backward(
        self, saved: Saved, grad_out: Any = _LEFT_OUT, *more: Any
    ) -> tuple[Gradients, dict[str, Tensor]]:
        """Both halves at once."""
        return _native.split_backward(saved, () if grad_out is _LEFT_OUT else (grad_out, *more))

    # A copy starts afresh, as that of a decorated function does.

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "function": self._function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(
                f"split: expected a pickle of format {_FORMAT}, got format {state['format']}. "
                "Load it with the newer finegrad that saved it."
            )
        self._start(state["function"])

    def __repr__(self) -> str:
        if self._programs is None:
            return "forward, backward_input and backward_weight: forward has not run yet"
        return str(self._programs).rstrip()

    # The native forward calls the methods below.

    def _use_plans(self) -> None:
        if self._jitted._finegrad_replay is False:
            self._jitted = Jitted(self._function, replay=None, check=False)

    def _suit_device(self, has_loop: bool) -> None:
        """Without a loop PyTorch's own graph is as fast there, and can be halved op by op."""
        if has_loop:
            self._use_plans()
        elif self._jitted._finegrad_replay is False:
            self._jitted._finegrad_runner = None

    def _name_weights(self, weights: list[Tensor], *call: Any) -> Found:
        self._known = found = find_names(self._function, weights, *call)
        return found

    def _name_sources(
        self, arguments: list[Any], used: list[Tensor], structures: Any, *call: Any
    ) -> tuple[list[Any], list[str]]:
        passed = {id(argument) for argument in arguments}
        others = [tensor for tensor in used if id(tensor) not in passed]
        names = find_names(self._function, others, *call).names
        return arguments + others, argument_names(self._function, structures, *call) + names

    def _describe_graph(self, graph: Graph, structures: Any, *call: Any) -> str:
        names = find_names(self._function, graph.weights, *call).names
        return graph.describe(argument_names(self._function, structures, *call), names)


def split(function: Callable[..., Any], /) -> Passes:
    """Separate passes for a module or a function, for callers who schedule them themselves.

    A module's weights are its parameters. A function's are the tensors that it uses, that require
    a gradient and that are not arguments.
    """
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"split: expected a function, a method or a module, got {function!r}.")
    return Passes(undecorated(function))
