"""What `explain` and `replay=True` tell the author of a function."""

import inspect
import math
import random

import pytest
import torch
from replay_helpers import leaf, modes, warmed, wave

from finegrad import explain, jit


def place(function, offset):
    return f"{__file__}:{inspect.unwrap(function).__code__.co_firstlineno + offset}"


def test_a_function_that_was_never_called_says_so():
    assert (explain(jit(wave)).mode, explain(jit(wave)).reason) == (
        "eager",
        "it has not been called",
    )


def test_a_replay_reports_ops_recorded_against_steps_run():
    f = warmed(jit(wave), lambda: (leaf(100),))
    for _ in range(2):
        f(leaf(100)).backward()
    account = explain(f)
    assert (account.mode, account.reason, account.fallbacks) == ("replay", None, {})
    assert account.ops >= 200 > 10 > account.steps > 0
    assert account.backward_ops > account.backward_steps > 0
    assert f"forward: {account.ops} ops recorded, {account.steps} steps run" in str(account)
    assert "replayed: 3 of 5 calls" in str(account)


def test_the_line_that_prevents_replay_is_named_with_a_remedy():
    def noisy(x):
        y = wave(x)
        return y * random.random()

    f = jit(lambda x: noisy(x) + 1)
    modes(f, [(leaf(),)] * 4)
    assert f"`random.random` at {place(noisy, 2)}" in explain(f).reason
    assert explain(f).remedy in str(explain(f))


def test_the_state_that_keeps_missing_is_named():
    class Model:
        def __init__(self):
            self.schedule = {"rate": 1.0}

        @jit
        def step(self, x):
            return x * self.schedule["rate"]

    model = Model()
    for _ in range(5):
        model.schedule["rate"] *= 0.9
        model.step(leaf())
    assert f"`self.schedule['rate']` at {place(Model.step, 2)}" in explain(model.step).reason


def test_the_argument_that_keeps_changing_is_named():
    f = jit(lambda x, rate: x * rate)
    for step in range(4):
        f(leaf(), rate=0.9**step)
    assert "`rate` has a shape, dtype or value that has not been seen" in explain(f).reason


def test_fallbacks_are_counted_in_both_modes():
    f = jit(lambda x: sum(torch.special.bessel_j0(v) for v in x))
    for mode in ("eager", "eager", "replay"):
        f(torch.randn(3))
        ((name, count),) = explain(f).fallbacks.items()
        assert (explain(f).mode, "bessel_j0" in name, count) == (mode, True, 3)
        assert f"{name} x3" in str(explain(f))


def test_the_line_that_did_not_batch_is_named():
    def chain(x, weight):
        for _ in range(200):
            x = torch.softmax(weight @ x, 0)
        return x

    f = warmed(jit(chain), lambda: (leaf(), torch.randn(4, 4)))
    assert explain(f).unbatched[0].place == place(chain, 2)
    assert place(chain, 2) in str(explain(f))


def test_a_backward_with_an_effect_is_named():
    log = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            log.append(None)
            return grad

    f = jit(lambda x: Logged.apply(x).sum())
    for _ in range(6):
        f(leaf()).backward()
    assert "a custom backward changes `log`" in explain(f).backward_reason


def test_replay_true_replays_a_pure_function():
    assert modes(jit(wave, replay=True), [(leaf(),)] * 3 + [(leaf(5),)] * 3) == "eereer"


@pytest.mark.parametrize(
    ("body", "cause"),
    [(lambda x: x * random.random(), "random"), (lambda x: x * math.exp(x[0].item()), "value")],
)
def test_replay_true_raises_where_it_cannot_replay(body, cause):
    f = jit(body, replay=True)
    with pytest.raises(RuntimeError, match=f"replay=True.*cannot replay.*{cause}"):
        modes(f, [(leaf(),) for _ in range(8)])


def test_replay_true_raises_under_a_mode_that_needs_the_plain_function():
    with pytest.raises(RuntimeError, match="inference mode"), torch.inference_mode():
        jit(wave, replay=True)(torch.ones(2))
