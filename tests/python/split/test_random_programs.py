"""On random programs the two halves give the gradients of one sweep, eagerly and replayed."""

import pytest
import torch

import finegrad
from tests.python.random_programs.draw import Draw
from tests.python.random_programs.generate import generate
from tests.python.random_programs.run import load

from .checks import expected_of, in_halves, planned


def own(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def copy(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def replays_in_halves(seed):
    """Every other argument of the program that has a gradient becomes a weight."""
    module = load(generate(seed).replace("float32", "float64"))
    program, weights = module.program, {}

    def function(*args):
        given = [weights.get(f"w{i}", value) for i, value in enumerate(args)]
        results = program(*map(copy, given))
        return sum(((x.double() + i).sin().sum() for i, x in enumerate(results)), torch.zeros(()))

    ways = [finegrad.split(function), planned(function)]
    for call in (0, 1, 2, 3, 4, 5):
        args = [own(value) for value in module.inputs(Draw(call))]
        for i in [i for i, x in enumerate(args) if getattr(x, "requires_grad", False)][::2]:
            weights[f"w{i}"], args[i] = args[i], None
        named = {f"weights.{name}": weight for name, weight in weights.items()}
        try:
            out, grad_out, expected = expected_of(finegrad.jit(function, replay=False), named, args)
        except (RuntimeError, TypeError, ValueError):
            return False  # It has no gradient, or needs arguments that share memory.
        for passes in ways:
            got, saved = passes.forward(*args)
            torch.testing.assert_close(
                (got, in_halves(passes, saved, grad_out)), (out, expected), equal_nan=True
            )
    assert all("backward_weight" in str(passes) for passes in ways)
    return finegrad.explain(ways[1]).mode == "replay"


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_the_halves_agree_with_one_sweep(first):
    assert sum(replays_in_halves(seed) for seed in range(first, first + 40)) >= 20
