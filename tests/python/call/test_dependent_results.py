"""A result that went into another gets the gradient that comes through it."""

import functools
import weakref

import pytest
import torch
from torch import nn

import finegrad

from . import scenario as scenarios
from .scenario import ROUNDS, attempt, grads, like_pytorch

leaf = functools.partial(scenarios.leaf, dtype=torch.float64)


def features_and_loss(x):
    shared = x * 2
    hidden = shared.sin()
    return hidden, (hidden * shared).square().sum()


def states_of_a_cell(x):
    h, c, states = x.tanh(), x * 0.5, []
    for t in range(5):
        c = c * h.sigmoid() + x[t % 4]
        h = c.tanh() * h
        states.append(h)
    return *states, torch.stack(states).sum() * c.sum()


def views_and_their_base(x):
    y = x.exp().view(2, 2)
    row = y[1]
    corner = row[1:]
    return y, row, corner, (corner * row * y).sum() + y[1].sum()


def views_of_the_argument(x):
    head, tail = x[:3], x[1:]
    return head, head[1:], tail, (head.sin() * x[1:]).sum() + tail[0]


def a_grid(x):
    rows, columns = torch.meshgrid(x * 2, x[:3], indexing="ij")
    line = rows[:, 1]
    return rows, columns, line, (rows * columns.sin()).sum() + line.square().sum()


def a_buffer_that_was_filled(x):
    table = x.new_zeros(4)
    for i in range(1, 4):
        table[i] = table[i - 1].clone().sin() + x[i]
    return table, (table * x).sum()


def other_dtypes(x):
    low, turned = (x * 2).bfloat16(), torch.complex(x, x * 3)
    return low, turned, (low.double() * turned.abs()).sum()


BODIES = [
    features_and_loss,
    states_of_a_cell,
    views_and_their_base,
    views_of_the_argument,
    a_grid,
    a_buffer_that_was_filled,
    other_dtypes,
]


def with_each_body(scenario):
    @pytest.mark.parametrize("body", BODIES)
    @pytest.mark.parametrize("replay", [False, None], ids=["eager", "replay"])
    def test(body, replay):
        def rounds(jit):
            f = jit(body)
            for _ in range(ROUNDS):
                x = leaf()
                *earlier, loss = f(x)
                yield from scenario(x, earlier, loss)
            assert f is body or replay is False or finegrad.explain(f).mode == "replay"

        like_pytorch(rounds)(replay)

    return test


def total(tensors):
    return sum(t.abs().double().sum() for t in tensors)


@with_each_body
def test_grad_of_each_and_of_all(x, earlier, loss):
    for result in earlier:
        yield torch.autograd.grad(loss, result, retain_graph=True, allow_unused=True)
    yield torch.autograd.grad(loss + total(earlier), [x, *earlier])


@with_each_body
def test_retained_gradients(x, earlier, loss):
    for result in earlier[::2]:
        result.retain_grad()
    (loss + total(earlier[-1:])).backward()
    yield x.grad, [result.grad for result in earlier[::2]]


@with_each_body
def test_a_hook_that_outlives_its_tensor_changes_the_gradient(x, earlier, loss):
    seen = []
    earlier[0].register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    earlier.clear()
    loss.backward()
    yield x.grad, seen


@with_each_body
def test_nobody_watches(x, earlier, loss):
    yield grads(total(earlier[:1]), x, retain_graph=True), grads(loss + total(earlier), x)


@pytest.mark.parametrize("body", BODIES[:-1])
@pytest.mark.parametrize("replay", [False, None], ids=["eager", "replay"])
def test_second_order_and_batched_seeds(body, replay):
    def scenario(jit):
        f = jit(body)
        for _ in range(ROUNDS):
            x = leaf()
            first, *_, loss = f(x)
            seeds = torch.randn(3).double()
            yield torch.autograd.grad(loss, [first, x], seeds, True, is_grads_batched=True)
            slopes = torch.autograd.grad(loss, [first, x], create_graph=True)
            yield grads(sum(slope.square().sum() for slope in slopes), first, x)

    like_pytorch(scenario)(replay)


@like_pytorch
def test_a_gradient_penalty_reaches_the_only_result(jit):
    f = jit(torch.tanh)
    for _ in range(ROUNDS):
        x = leaf()
        y = f(x)
        _, (slope,) = grads(y, x, create_graph=True)
        yield grads(slope, y, x)


@like_pytorch
def test_a_hook_runs_only_if_a_gradient_reaches_its_result(jit):
    f = jit(lambda x: ((shared := x * 2).sin(), shared.cos()))
    for _ in range(ROUNDS):
        seen, x = [], leaf()
        used, unused = f(x)
        unused.register_hook(seen.append)
        yield grads(used, x), seen


@like_pytorch
def test_written_arguments_and_leaked_tensors(jit):
    class Cell(nn.Module):
        state = None

        def forward(self, total, x):
            total += x.sin()
            self.state = total * x
            return self.state.square().sum()

    cell = Cell()
    cell.state = torch.zeros(4)
    f = jit(cell)
    for is_view in [False] * ROUNDS + [True] * ROUNDS:
        x = leaf()
        base = torch.stack([x, x * 2]) if is_view else x * 3
        argument = base[1] if is_view else base
        loss = f(argument, x)
        yield grads(loss, base, retain_graph=True), grads(loss, argument, cell.state, x)


@like_pytorch
def test_a_pass_that_ends_at_a_result_leaves_what_is_behind_it(jit):
    f = jit(lambda x: (hidden := x.exp(), hidden.sin().sum()))
    for _ in range(ROUNDS):
        x = leaf()
        hidden, loss = f(x)
        yield grads(loss, hidden), grads(hidden, x), attempt(grads, hidden, x)


@like_pytorch
def test_a_hook_from_inside_comes_before_those_from_outside(jit):
    @jit
    def f(x):
        hidden = x.sin()
        hidden.register_hook(lambda gradient: gradient + 1)
        return hidden, (hidden * x).sum()

    x = leaf()
    hidden, loss = f(x)
    hidden.register_hook(lambda gradient: gradient * 2)
    yield grads(loss, hidden, x)


@like_pytorch
def test_a_long_chain_of_results(jit):
    @jit
    def f(x):
        states = [x * 1]
        for _ in range(300):
            states.append(states[-1].sin() + x)
        return states

    for is_watched in [False] * 3 + [True]:
        x = leaf()
        states = f(x)
        yield grads(torch.stack(states).mean(), x, *(states if is_watched else []))


def test_a_written_argument_that_overlaps_another_cannot_be_watched():
    def f(a, b):
        a += b.sin()
        return (a * b).sum()

    base = leaf() * 1
    a, b = base[:3], base[1:]
    loss = finegrad.jit(f)(a, b)
    with pytest.raises(RuntimeError, match="overlaps another"):
        torch.autograd.grad(loss, a)


def test_the_nodes_of_all_levels_are_freed_after_a_watched_pass():
    x = leaf()
    hidden, loss = finegrad.jit(features_and_loss)(x)
    torch.autograd.grad(loss, [hidden, x], retain_graph=True)
    references = [weakref.ref(item) for item in (x, hidden.grad_fn, loss.grad_fn)]
    del x, hidden, loss
    assert [reference() for reference in references] == [None] * 3


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def hooked(x):
    x.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return x


@like_pytorch
def test_a_gradient_penalty_clips_the_whole_gradient_once(jit):
    for clip in (Clip.apply, hooked):
        f = jit(lambda x: (clip(x * 2).sin() * x).square())
        for is_backward in [True, False] * 3:
            x, weights = leaf(), leaf()
            y = f(x)
            (slope,) = torch.autograd.grad(y, x, weights, create_graph=True)
            loss = (y + slope.square()).sum()
            if is_backward:
                loss.backward()
                yield x.grad, weights.grad
            else:
                _, (second, _) = grads(loss, x, weights, create_graph=True)
                yield grads(second + slope + y, x, weights)


@like_pytorch
def test_a_penalty_on_the_gradient_of_a_result_is_clipped_once(jit):
    f = jit(lambda x: (hidden := (clipped := Clip.apply(x * 2)).sin(), (hidden * clipped).sum()))
    for _ in range(ROUNDS):
        x = leaf()
        hidden, loss = f(x)
        (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
        yield grads(loss + slope.square().sum(), x)
