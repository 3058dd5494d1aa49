"""Calls a program several times, forward and backward, and collects all that a user could see."""

import functools
import linecache
import math
import types

import torch

from .draw import ODD_CALL, Draw

# The calls of one group all run forward before any runs backward. The first ones warm a plan up.
CALL_GROUPS = [[0], [1], [2], [3], [4, 5], [ODD_CALL]]
LAST_CALLS = [[5], [ODD_CALL]]
FILE = "<random program>"


def load(source):
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    module = types.ModuleType("random_program")
    exec(compile(source, FILE, "exec"), vars(module))
    return module


def with_saved_copies(function):
    """Makes PyTorch copy what it saves for backward, so that it accepts later writes to that."""

    def call(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return function(*arguments)

    return call


@functools.lru_cache(maxsize=256)
def weights(shape, dtype, phase):
    return torch.cos(torch.arange(math.prod(shape), dtype=dtype) * 2.4 + phase).view(shape)


def loss_of(tensors, squared=False):
    """None if no tensor has a history."""
    terms = [
        ((x * x if squared else x) * weights(x.shape, x.dtype, phase).to(x.device)).sum()
        for phase, x in enumerate(tensors)
        if x is not None and x.requires_grad
    ]
    return sum(terms[1:], terms[0]) if terms else None


def gradients(loss, leaves, **options):
    if loss is None or not leaves:
        return [None] * len(leaves)
    return list(torch.autograd.grad(loss, leaves, allow_unused=True, **options))


def backward(draw, outputs, order):
    """Named gradients: of one output for half the leaves, then of everything for all of them."""
    last = outputs[-1].sum() if outputs and outputs[-1].requires_grad else None
    found = {"partial gradient": gradients(last, draw.leaves[::2], retain_graph=True)}
    loss = loss_of([*outputs, *(x for x in draw.memory if not x.is_leaf)], squared=order == 2)
    found["gradient"] = gradients(loss, draw.leaves, create_graph=order == 2)
    if order == 2:
        # Whether a zero second derivative is None depends on how a formula happens to be written.
        second = gradients(loss_of(found["gradient"]), draw.leaves)
        found["second gradient"] = [
            torch.zeros_like(leaf) if grad is None else grad
            for grad, leaf in zip(second, draw.leaves)
        ]
    return found


def snapshot(tensors):
    return [None if x is None else x.detach().cpu().numpy().copy() for x in tensors]


def observe(draw, outputs, order):
    seen = {"output": snapshot(outputs), "input afterwards": snapshot(draw.memory)}
    seen["requires_grad"] = snapshot([torch.tensor(x.requires_grad) for x in outputs + draw.memory])
    seen |= {kind: snapshot(found) for kind, found in backward(draw, outputs, order).items()}
    # Which tensors share memory shows in where a write to each output appears.
    for i, output in enumerate(outputs):
        if output.numel():
            output.detach()[(-1,) * output.dim()] += i + 1
    seen["aliasing of"] = snapshot(outputs + draw.memory)
    return seen


def run(module, function, after_call=lambda: None, groups=CALL_GROUPS, **drawing):
    """Maps (call, kind of result, position) to an array, or to None for a missing gradient."""
    results = {}
    for group in groups:
        pending = []
        for call in group:
            draw = Draw(call, **drawing)
            pending.append((draw, function(*module.inputs(draw))))
            after_call()
        for draw, outputs in pending:
            for kind, arrays in observe(draw, outputs, module.ORDER).items():
                results |= {(draw.call, kind, i): array for i, array in enumerate(arrays)}
    return results
