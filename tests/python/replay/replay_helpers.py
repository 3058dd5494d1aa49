"""What the tests of the decorator share."""

import torch

import finegrad


def wave(x):
    return sum(x[i].sin() * x[i - 1] for i in range(len(x)))


def leaf(size=4):
    return torch.randn(size, requires_grad=True)


def modes(f, calls):
    """The initial of the mode of each call: "eer" is eager twice, then replayed."""
    initials = ""
    for args in calls:
        f(*args)
        initials += finegrad.explain(f).mode[0]
    return initials


def warmed(f, make_args=lambda: (leaf(),)):
    """The decorated `f`, once it replays."""
    assert modes(f, [make_args() for _ in range(3)]) == "eer", finegrad.explain(f)
    return f


def assert_matches(f, plain, x):
    got, expected = f(x), plain(x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
