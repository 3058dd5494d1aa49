"""`check=True` compares with PyTorch, and has no effect of its own."""

import random
from types import SimpleNamespace

import pytest
import torch
from replay_helpers import leaf, warmed, wave

from finegrad import jit


def is_plain(x):
    """The one thing that a body can see of finegrad."""
    return type(x * 1) is torch.Tensor


def test_a_right_function_passes_in_each_mode():
    net = torch.nn.Linear(4, 4)
    warmed(jit(lambda x: {"y": wave(net(x)), "n": len(x)}, check=True))
    assert net.weight.grad is None


def test_effects_and_draws_happen_once(capfd):
    log, count, x = [], torch.zeros(()), leaf()
    x.register_hook(log.append)

    @jit(check=True)
    def f(x):
        print("called", flush=True)
        log.append(count.add_(1).item())
        return x * torch.rand(4) * random.random() * count

    torch.manual_seed(0)
    f(x)
    after = torch.rand(1)
    torch.manual_seed(0)
    assert after == (torch.rand(4), torch.rand(1))[1]
    assert (log, capfd.readouterr().out) == ([1.0], "called\n")


def test_a_wrong_value_raises():
    with pytest.raises(RuntimeError, match=r"result\[1\] differs in eager mode"):
        jit(lambda x: (x, x + is_plain(x)), check=True)(leaf())


def test_a_wrong_value_in_a_record_raises():
    def f(x):
        record = SimpleNamespace(loss=x + is_plain(x))
        record.itself = record
        return record

    with pytest.raises(RuntimeError, match=r"result\['loss'\] differs"):
        jit(f, check=True)(leaf())


def test_a_wrong_write_to_an_argument_raises():
    with pytest.raises(RuntimeError, match=r"args\[0\] differs"):
        jit(lambda x: x.add_(is_plain(x)).shape, check=True)(torch.ones(2))


def test_a_wrong_gradient_of_a_captured_tensor_raises():
    w = leaf(7)
    f = jit(lambda x: x.sum() * (w + (w - w.detach()) * is_plain(x)), check=True)
    with pytest.raises(RuntimeError, match=r"the gradient of the leaf of shape \(7,\)"):
        f(torch.ones(2))


def test_an_error_in_the_body_is_the_one_raised():
    with pytest.raises(IndexError):
        jit(lambda x: x[9], check=True)(leaf())
