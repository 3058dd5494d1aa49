"""Threads share a decorated function, and the interpreter may end at any time."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import finegrad

from .processes import run_alone
from .test_flat_memory import loop

ALIVE = []


def recurrence(xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ w + x)
    return h.square().sum()


def value_and_gradients(function, seed):
    generator = torch.Generator().manual_seed(seed)
    xs = torch.randn(12 + seed % 2, 24, 64, generator=generator).double().requires_grad_()
    w = (torch.randn(64, 64, generator=generator).double() / 8).requires_grad_()
    loss = function(xs, w)
    return loss.detach(), *torch.autograd.grad(loss, (xs, w))


@pytest.mark.parametrize("replay", [False, None])
def test_eight_threads_all_get_right_answers(replay):
    function, interval = finegrad.jit(recurrence, replay=replay), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            got = list(pool.map(lambda seed: value_and_gradients(function, seed), range(160)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(got, [value_and_gradients(recurrence, seed) for seed in range(160)])
    assert (finegrad.explain(function).replays > 0) == (replay is None)


def leave_tapes_alive():
    w = torch.ones(2, requires_grad=True)
    function, passes = finegrad.jit(loop), finegrad.split(lambda x: loop(x, w))
    for _ in range(5):
        loss = function(torch.rand(4), w)
        ALIVE.extend([loss, torch.autograd.grad(loss, w, create_graph=True)])
        ALIVE.append(passes.forward(torch.rand(4, requires_grad=True)))
    passes.backward_input(ALIVE[-1][1])
    ALIVE.append(ALIVE)
    inside = threading.Event()

    @finegrad.jit
    def endless(x):
        kept = x * w
        inside.set()
        threading.Event().wait()
        return kept

    threading.Thread(target=endless, args=(w,), daemon=True).start()
    inside.wait()


def test_the_interpreter_exits_cleanly_with_tapes_alive():
    run_alone(leave_tapes_alive)
