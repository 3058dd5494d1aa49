"""When a plan misses on a value, `explain` says what to write in place of that line."""

import pytest
import torch

import finegrad


def masked(x):
    return x[x > 0].sum()


def largest(x):
    return sum(max(value, x[0]) for value in x)


def best(x):
    return max(x, key=abs)


def halved(x):
    while x.norm() > 1:
        x = x / 2
    return x


def repeated(x):
    for _ in range(x.argmax()):
        x = x.sin()
    return x


def signed(x):
    total = x.sum()
    for value in x:
        if value > max(0, -1):
            total = total * value
    return total


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (masked, "torch.where(mask, x, 0).sum()"),
        (largest, "torch.maximum"),
        (best, "argmax"),
        (halved, "ends at a different turn"),
        (repeated, "number of turns follows"),
        (signed, "for an `if`"),
    ],
)
def test_the_remedy_fits_the_line(function, words):
    decorated = finegrad.jit(function)
    torch.manual_seed(0)
    for call in range(3):
        decorated(torch.randn(100) * 4**call)
    assert words in finegrad.explain(decorated).remedy
