"""A signal's handler runs in the middle of native work, and may stop it."""

import signal

import pytest
import torch

import finegrad


@pytest.fixture
def interrupt_soon():
    """Starts a timer whose signal raises KeyboardInterrupt, as Ctrl-C does."""
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def chain(x, weight):
    for _ in range(1500):
        x = torch.tanh(x @ weight)
    return x


def test_a_replay_stops_before_its_writes(interrupt_soon):
    f = finegrad.jit(lambda total, x, weight: total.add_(chain(x, weight)))
    total, x, weight = torch.zeros(128, 128), torch.randn(128, 128), torch.randn(128, 128)
    for _ in range(3):
        f(total, x, weight)
    assert finegrad.explain(f).mode == "replay"
    total.zero_()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        f(total, x, weight)
    assert not total.any()


def test_a_backward_pass_stops_before_its_end(interrupt_soon):
    x = torch.randn(128, 128, requires_grad=True)
    loss = finegrad.jit(chain)(x, torch.randn(128, 128).requires_grad_() / 11).sum()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        loss.backward()
    assert x.grad is None
