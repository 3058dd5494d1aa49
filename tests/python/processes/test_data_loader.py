"""Decorated functions and DagNets work in a DataLoader's workers, whatever the parent has done."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import finegrad

from .train import Recurrent, dag_net

# A worker that hangs fails the test after this long.
SECONDS = 120


def features(m):
    """Large enough for threads in a product, in a fused step and in an eager op."""
    rows = torch.stack([(row * row).tanh() for row in m])
    return (rows @ m.T).exp().log1p().mean(0)


class Samples(Dataset):
    def __init__(self, decorate):
        torch.manual_seed(0)
        self.decorated = decorate is finegrad.jit
        self.features, self.model, self.net = decorate(features), decorate(Recurrent()), dag_net()

    def __len__(self):
        return 8

    def __getitem__(self, i):
        generator = torch.Generator().manual_seed(i)
        m = (torch.randn(600, 600, generator=generator) / 9).requires_grad_()
        self.model.calls = torch.zeros(())  # spawned workers would share one
        y = self.features(m)
        total = self.model(y.view(-1, 3)[:4]).sum() + self.net(m.view(-1, 3)).mean()
        (gradient,) = torch.autograd.grad(total, m)
        replays = not self.decorated or finegrad.explain(self.features).mode == "replay"
        return y.detach(), gradient[:2], replays


@pytest.fixture(scope="module")
def expected():
    plain = Samples(lambda function: function)
    return [plain[i][:2] for i in range(len(plain))]


def check_workers(samples, expected, context="fork"):
    """Returns whether the last sample was a replay."""
    options = {"num_workers": 2, "timeout": SECONDS, "multiprocessing_context": context}
    got = list(DataLoader(samples, batch_size=None, **options))
    torch.testing.assert_close([sample[:2] for sample in got], expected)
    return got[-1][2]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_record_their_own_plans(expected, context):
    assert check_workers(Samples(finegrad.jit), expected, context)


def test_workers_replay_the_plans_of_a_parent_that_used_threads(expected, two_threads):
    samples = Samples(finegrad.jit)
    assert [samples[i][2] for i in range(4)][-1]
    assert check_workers(samples, expected)
    torch.testing.assert_close(samples[0][:2], expected[0])


def test_workers_forked_while_another_thread_is_inside_a_call(expected):
    entered, done = threading.Event(), threading.Event()

    @finegrad.jit
    def waits(x):
        y = x * 2
        entered.set()
        done.wait(SECONDS)
        return y + 1

    thread = threading.Thread(target=waits, args=[torch.ones(3)])
    thread.start()
    entered.wait(SECONDS)
    try:
        assert check_workers(Samples(finegrad.jit), expected)
    finally:
        done.set()
        thread.join()


def test_workers_forked_inside_a_call_are_part_of_it(expected):
    @finegrad.jit
    def epoch(x):
        assert not check_workers(samples, expected)
        return x * 2

    samples = Samples(finegrad.jit)
    assert epoch(torch.ones(1)).item() == 2
