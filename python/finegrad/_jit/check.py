"""`check=True`: compares a call's values and gradients with those of the plain function.

The plain function and both backward passes run in forked copies of the process. So their writes,
random draws, hooks and changes to Python state never reach the program that is being checked.
"""

from __future__ import annotations

import gc
import os
import pickle
import random
import select
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from finegrad._call.trees import members
from finegrad._native import Runner

Observations = dict[str, Any]

# Relative to a tensor's norm, since batching reorders sums.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4}
LOW_PRECISION_TOLERANCE = 2e-2
# A fork has no other threads, so a body that waits for an existing pool would never return.
PATIENCE_SECONDS = 120.0


def checked_call(
    runner: Runner, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result of the call. Raises RuntimeError if the plain function gives another."""
    if not runner.runs_natively(args, kwargs):
        return runner.call(function, args, kwargs)
    arguments = dict(_leaves("args", args)) | dict(_leaves("kwargs", kwargs))
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    if not all(tensor.is_cpu for tensor in tensors.values()):
        warnings.warn(
            "jit(check=True): a forked process cannot use a device, so the plain function ran. "
            "Check the function on the CPU.",
            stacklevel=3,
        )
        return function(*args, **kwargs)
    sources = _gradient_sources(tensors)

    def observe(result: Any) -> Observations:
        return _observe(dict(_leaves("result", result)) | tensors, sources)

    start = time.monotonic()
    with _in_fork(lambda: observe(function(*args, **kwargs))) as reference:
        result = runner.call(function, args, kwargs)
        patience = PATIENCE_SECONDS + 1000 * (time.monotonic() - start)
        with _in_fork(lambda: observe(result)) as ours:
            _compare(ours(patience), reference(patience), runner.report()["mode"])
    return result


def _leaves(name: str, value: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in nested containers and records, each with its path."""
    if torch.is_tensor(value) or type(value) in (bool, int, float, str, type(None)):
        yield name, value
    elif id(value) not in outer:
        held = value if isinstance(value, Mapping) else members(value) or {}
        for key, item in held.items():
            yield from _leaves(f"{name}[{key!r}]", item, (*outer, id(value)))


def _gradient_sources(arguments: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The arguments that need a gradient, and every leaf that the body might reach otherwise."""
    sources = {name: tensor for name, tensor in arguments.items() if tensor.requires_grad}
    for item in gc.get_objects():
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.requires_grad and item.is_leaf:
            sources[f"the leaf of shape {tuple(item.shape)} at {id(item):#x}"] = item
    return sources


def _observe(values: Observations, sources: dict[str, torch.Tensor]) -> Observations:
    seen = {name: _portable(value) for name, value in values.items()}
    outputs = {
        name: value
        for name, value in values.items()
        if torch.is_tensor(value) and value.requires_grad and not value.is_leaf
    }
    seen["the set of results with a history"] = sorted(outputs)
    if not outputs or not sources:
        return seen
    # Unequal weights make misplaced elements show.
    seeds = [
        torch.linspace(0.5, 1.5, y.numel()).view(y.shape).to(y.dtype) for y in outputs.values()
    ]
    try:
        grads = torch.autograd.grad(
            list(outputs.values()), list(sources.values()), seeds, allow_unused=True
        )
    except RuntimeError:
        return seen | {"the backward pass": "raises"}
    for name, grad in zip(sources, grads, strict=True):
        if grad is not None:
            seen[f"the gradient of {name}"] = _portable(grad)
    return seen


def _portable(value: Any) -> Any:
    return value.detach().to_dense().clone() if torch.is_tensor(value) else value


@contextmanager
def _in_fork(work: Callable[[], Observations]) -> Iterator[Callable[[float], Observations]]:
    """Start `work` in a copy of this process, and give a function that waits for its result."""
    receiver, sender = os.pipe()
    python_random = random.getstate()  # A fork reseeds it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About the threads that it loses.
        child = os.fork()
    if child == 0:
        try:
            random.setstate(python_random)
            _serve(work, sender)
        finally:
            os._exit(0)
    os.close(sender)

    def wait(seconds: float) -> Observations:
        ready, _, _ = select.select([pipe], [], [], seconds)
        if not ready or not pipe.peek(1):
            raise RuntimeError(
                "jit(check=True): expected a result from a forked copy of the process, got none. "
                "A function that needs existing threads or a GPU cannot be checked."
            )
        observations: Observations = pickle.load(pipe)
        return observations

    with os.fdopen(receiver, "rb") as pipe:
        try:
            yield wait
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(work: Callable[[], Observations], sender: int) -> None:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork.
    try:
        with open(os.devnull, "w") as silence, redirect_stdout(silence), redirect_stderr(silence):
            observations = work()
    except Exception as error:
        observations = {"the call": f"raises {error!r}"}
    with os.fdopen(sender, "wb") as pipe:
        pickle.dump(observations, pipe)


def _compare(got: Observations, expected: Observations, mode: str) -> None:
    for name in expected | got:
        ours, theirs = got.get(name, "absent"), expected.get(name, "absent")
        if not _agree(ours, theirs):
            raise RuntimeError(
                f"jit(check=True): {name} differs in {mode} mode. PyTorch gives {theirs!r}, and "
                f"finegrad {ours!r}. Unless the function depends on rounding or on the world "
                "outside the process, this is a bug in finegrad: please report it."
            )


def _agree(got: Any, expected: Any) -> bool:
    if type(got) is not type(expected):
        return False
    if isinstance(expected, float):
        return _agree(torch.tensor(got), torch.tensor(expected))
    if not torch.is_tensor(expected):
        return bool(got == expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(got, expected)
    tolerance = TOLERANCE.get(expected.real.dtype, LOW_PRECISION_TOLERANCE)
    scale = float(expected[expected.isfinite()].abs().double().norm())
    margin = tolerance * (scale + 1e-3)
    return torch.allclose(got, expected, rtol=0.0, atol=margin, equal_nan=True)
