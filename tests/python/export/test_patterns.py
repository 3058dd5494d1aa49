"""Nested loops that read and write in random patterns agree with their exported modules."""

import itertools
import random

import pytest
import torch

from .agreement import export_and_compare, randn
from .programs import Spike


def subscript(rng, shape, depth):
    """Source text: in each dimension an index that moves with the loops, in one of several ways."""
    loops = "ijk"[:depth]
    parts = []
    for size in shape[:-1]:
        line = " + ".join(f"{rng.choice([-2, -1, 0, 0, 1, 1, 2, 3])} * {name}" for name in loops)
        line += f" + {rng.randrange(size)}"
        wrapped, name = f"({line}) % {size}", rng.choice(loops)
        clamped, chosen = f"min(max({line}, 0), {size - 1})", f"at[{name}] % {size}"
        parts.append(
            rng.choice([wrapped, clamped, chosen, f"{name} % {size}", f"{name}**2 % {size}"])
        )
    return ", ".join([*parts, rng.choice(["1:4", "::2", "2:"])])


def program(seed):
    rng = random.Random(seed)
    counts = [rng.randint(2, 7) for _ in range(rng.randint(1, 3))]
    shapes = [(*(rng.randint(2, 24) for _ in range(rng.randint(1, 2))), 5) for _ in range(2)]

    def at(name, shape):
        return f"{name}[{subscript(rng, shape, len(counts))}]"

    second = rng.choice([at("x", shapes[0]), at("y", shapes[1]), at("out", shapes[1]) + ".tanh()"])
    value = rng.choice(["{} * {}", "{} * {}.sum()", "{} @ {}", "Spike.apply({}) + {}"])
    names = {"itertools": itertools, "Spike": Spike, "ranges": list(map(range, counts))}
    source = f"""
def loops(x, y, at):
    out = y * 2
    for {", ".join("ijk"[: len(counts)])}, in itertools.product(*ranges):
        {at("out", shapes[1])} {rng.choice(["=", "+="])} {value.format(at("x", shapes[0]), second)}
    return out
"""
    exec(source, names)

    def make_args(draw):
        picks = torch.randint(99, (7,), generator=torch.Generator().manual_seed(draw))
        return randn(*shapes[0], seed=draw), randn(*shapes[1], seed=draw + 5), picks

    return names["loops"], make_args


@pytest.mark.parametrize("seed", range(60))
def test_a_random_pattern_agrees_with_its_loop(seed):
    export_and_compare(*program(seed))
