"""A function of a few large ops that only PyTorch has is left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from finegrad import explain, jit


def filter_then_loop(image, kernel, steps):
    state = F.conv2d(image, kernel).mean()
    for _ in range(steps):
        state = state.sin()
    return state


def ran_natively(f, steps, calls, side=128):
    arguments = [torch.randn(s, requires_grad=True) for s in ((4, side, side), (4, 4, 3, 3))]
    want = filter_then_loop(*arguments, steps)
    expected = torch.autograd.grad(want, arguments)
    seen = []
    for _ in range(calls):
        got = f(*arguments, steps)
        torch.testing.assert_close((got, torch.autograd.grad(got, arguments)), (want, expected))
        seen.append(explain(f).native)
    return seen


@pytest.mark.parametrize("replay", [None, False])
def test_after_one_call_pytorch_runs_all_but_ever_rarer_trials(replay):
    f = jit(filter_then_loop, replay=replay)
    seen = ran_natively(f, steps=2, calls=50)
    assert [call for call, native in enumerate(seen) if native] == [0, 16, 48]
    assert "a few large ops" in explain(f).reason


@pytest.mark.parametrize(
    ("steps", "side", "replay"), [(300, 128, None), (2, 60, None), (2, 128, True)]
)
def test_a_loop_a_small_op_or_insistence_keeps_it_in_finegrad(steps, side, replay):
    f = jit(filter_then_loop, replay=replay)
    assert all(ran_natively(f, steps, calls=4, side=side))
    assert explain(f).mode == "replay"


def test_a_function_that_turns_out_to_loop_comes_back_for_good():
    f = jit(filter_then_loop)
    assert ran_natively(f, steps=2, calls=16)[-1] is False
    assert all(ran_natively(f, steps=300, calls=2) + ran_natively(f, steps=2, calls=3))
