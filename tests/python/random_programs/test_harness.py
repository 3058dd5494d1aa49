"""The comparison notices each kind of wrong answer, and the shrinker isolates a fault."""

import pytest

from .check import Reference
from .generate import generate
from .run import load, run
from .shrink import shrink

PROGRAM = """
import torch
ORDER = 1
def inputs(draw):
    x = draw.reals((3,), torch.float64, grad=True)
    unused = draw.reals((3,), torch.float64, grad=True)
    written = draw.reals((3,), torch.float64)
    return [x, unused, written]
def program(x, unused, written):
    y = x * 2
    written[0] = 1
    return [y, y[1:]]
"""


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("x * 2", "x * 2.000000001", "output: values"),
        ("x * 2", "(x * 2).float()", "output: shape or dtype"),
        ("x * 2", "x * 2 + float('nan')", "output: values"),
        ("x * 2", "x + x.detach()", "partial gradient: values"),
        ("x * 2", "x * 2 + 0 * unused", "gradient: None-ness"),
        ("x * 2", "x.detach() * 2", "requires_grad: values"),
        ("written[0]", "written[1]", "input afterwards: values"),
        ("y[1:]", "y[1:].clone()", "aliasing of: values"),
    ],
)
def test_a_wrong_answer_is_noticed(right, wrong, kind):
    changed = load(PROGRAM.replace(right, wrong))
    failure = Reference(PROGRAM).compare("changed", run(changed, changed.program))
    assert (failure.kind, failure.is_rounding) == (kind, False)


def test_an_amplified_rounding_fails_but_is_named_as_one():
    source = PROGRAM.replace("x * 2", "((x + 30).tanh() - 1) * 1e6")
    changed = load(source.replace(".tanh()", ".tanh().sub(2**-53)"))
    assert Reference(source).compare("changed", run(changed, changed.program)).is_rounding


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


def test_shrinking_keeps_only_what_a_failure_needs():
    source = PROGRAM.replace(
        "written[0] = 1",
        "for i in range(9):\n        written[i % 3] = torch.sin(y[0] + 1).cumsum(0) - unused[1]",
    )

    def fails(candidate):
        try:
            Reference(candidate)
        except Exception:
            return False
        return "cumsum" in candidate

    shrunk = shrink(source, fails)
    assert "cumsum" in shrunk
    assert not any(word in shrunk for word in ("for ", "sin", "unused", "grad=True"))
