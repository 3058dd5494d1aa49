"""A region's gradients are those of the arms that were taken, and of no others."""

import pytest
import torch
from region_helpers import Shrink, agreed, each_row, rows

from finegrad import explain, jit


def test_an_arm_that_is_not_taken_neither_raises_nor_reaches_a_gradient():
    table = torch.randn(4, requires_grad=True)

    def guarded(v):
        k = (v[1] * 4).long()
        if (k >= 0) & (k < 4):
            if v[0] > 0:
                return v[0].log() * table[k] + v[0].sqrt()
        return v[0] * table[0]

    assert agreed(each_row(guarded), params=[table]).mode == "replay"


def test_an_operand_that_an_arm_ignores_gets_no_gradient():
    def build(decorate):
        @decorate
        def pick(v, root):
            return root * 2 if v > 0.5 else v * 2

        return lambda x: torch.stack([pick(row[0], row[0].sqrt()) for row in x])

    positive_at_first = lambda seed: (
        rows(seed).abs() * (rows(seed + 1).sign() if seed > 6 else 1)
    ).detach()
    assert agreed(build).mode == "replay"
    agreed(build, lambda seed: positive_at_first(seed).requires_grad_())


def test_a_parameter_that_no_call_uses_gets_none():
    rare = torch.ones(3, requires_grad=True)

    def gated(v):
        return v * rare if v[0] > 2 else v * 2

    make = lambda seed: rows(seed) if seed < 6 else (rows(seed) * 0.1).detach().requires_grad_()
    agreed(each_row(gated), make, [rare])


def test_arms_with_weights_of_their_own_share_a_backward_plan():
    first, second = (torch.randn(3, 3, requires_grad=True) for _ in range(2))

    def routed(v):
        return (first @ v).tanh() if v[0] > 0 else (second @ v).sin()

    def make(seed):
        x = rows(seed).detach()
        return (x.abs() if seed == 8 else x).requires_grad_()

    explanation = agreed(each_row(routed), make, [first, second])
    assert explanation.mode == "replay"
    assert 0 < explanation.backward_steps < 20


def test_a_custom_backward_never_runs_for_an_arm_that_was_not_taken():
    class Ones(torch.autograd.Function):
        forward = staticmethod(lambda ctx, v: v * 1)
        backward = staticmethod(lambda ctx, grad: torch.ones_like(grad))

    def build(decorate):
        @decorate
        def pick(v, other):
            return other * 2 if v[0] > 0 else v * 2

        return lambda x: torch.stack([pick(row, Ones.apply(row)) for row in x])

    assert agreed(build).mode == "replay"


def test_one_output_of_several_may_go_unused():
    def build(decorate):
        @decorate
        def both(v):
            if v[0] > 0:
                return v * 2, (v * 0).sqrt(), v.argmax()
            return v * 3, v.exp(), v.argmin()

        return lambda x: torch.stack([first[k] for first, _, k in map(both, x)])

    assert agreed(build).mode == "replay"


def test_a_gradient_between_two_outputs_is_seen():
    def build(decorate):
        @decorate
        def pair(v):
            h = v * 2 if v[0] > 0 else v * 3
            return h, h.sin().sum()

        def slope(row):
            h, y = pair(row)
            return torch.autograd.grad(y, h, create_graph=True)[0]

        return lambda x: torch.stack([slope(row) for row in x])

    agreed(build)


@pytest.mark.parametrize("change", [lambda x: x.add_(1), lambda x: x.data.add_(1)])
def test_an_input_that_no_derivative_saves_may_change_before_the_backward(change):
    mean, weight = torch.zeros(3), torch.ones(3, requires_grad=True)

    def centred(v):
        h = (v - mean) * weight
        return h.sin() if h[0] > 0 else h.cos()

    plain, f = each_row(centred)(lambda g: g), jit(each_row(centred)(jit))
    for seed in range(6):
        losses = [g(rows(seed)).sum() for g in (f, plain)]
        change(mean)
        torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))
        mean *= 0.1
    assert explain(f).mode == "replay"


def test_an_input_that_only_a_condition_reads_is_no_part_of_the_graph():
    limit = torch.zeros((), requires_grad=True).sin()
    limit.backward()
    f = jit(each_row(lambda v: v * 2 if v[0] > limit else v * 3)(jit))
    for seed in range(6):
        x = rows(seed)
        f(x).sum().backward()
        assert torch.equal(x.grad[:, 0], torch.where(x[:, 0] > 0, 2.0, 3.0))
    assert explain(f).mode == "replay"


def test_a_custom_backward_inside_a_nested_call_still_runs():
    def wrapped(v):
        return Shrink.apply(v) if v[0] > 0 else v * 2

    agreed(each_row(wrapped))
