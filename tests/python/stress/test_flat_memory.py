"""Memory does not grow with the number of steps, of shapes, or of ops without gradients."""

import pytest
import torch

import finegrad

from .processes import memory, run_alone

MIB = 1 << 20


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def loop(x, w):
    out = torch.zeros(len(x))
    for i in range(3):
        out[i] = torch.tanh(x[i] * w[0]) + w[1]
    return Square.apply(out).sum()


def growth(step, count):
    """Over the last four fifths of the steps."""
    for i in range(count):
        if i == count // 5:
            before = memory()
        step(i)
    return memory() - before


def train(replay):
    function, w = finegrad.jit(loop, replay=replay), torch.ones(2, requires_grad=True)

    def step(_):
        function(torch.rand(4), w).backward()
        with torch.no_grad():
            w.sub_(w.grad, alpha=1e-3)
        w.grad = None

    print(growth(step, 100_000))
    assert finegrad.explain(function).mode == ("eager" if replay is False else "replay")


def meet_shapes():
    function, w = finegrad.jit(loop), torch.ones(2, requires_grad=True)
    # The table of layouts fills once, up to its fixed size.
    finegrad.jit(lambda x: [x.expand(i).dim() for i in range(200_000)], replay=False)(w[:1])

    def step(i):
        for _ in range(3):
            function(torch.rand(4 + i % 100, 1 + i // 100)[:, 0], w).backward()

    print(growth(step, 10_000))


def run_without_gradients():
    w = torch.rand(8, requires_grad=True)

    @finegrad.jit
    def settle(state):
        def step(_):
            state[0] = torch.tanh(state[0] * w + 0.1)

        return growth(step, 2_000_000)

    with torch.no_grad():
        print(max(settle([torch.zeros(8)]) for _ in range(3)))


@pytest.mark.parametrize("replay", [False, None])
def test_100_000_training_steps(replay):
    assert int(run_alone(train, replay)) < MIB


def test_10_000_shapes():
    assert int(run_alone(meet_shapes)) < MIB


def test_a_long_loop_without_gradients():
    assert int(run_alone(run_without_gradients)) < MIB
