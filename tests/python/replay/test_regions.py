"""Custom Functions and nested calls run from recorded paths, and give what their Python gives."""

import threading

import pytest
import torch
from region_helpers import CALLS, Shrink, agreed, applied, each_row, paths, results, rows, shrink
from torch import nn

from finegrad import explain, jit


def test_a_function_that_breaks_early_replays():
    explanation = agreed(applied(Shrink))
    assert explanation.mode == "replay"
    assert paths(explanation) == {"Shrink.forward": 4, "Shrink.backward": 2}
    assert explanation.steps < 10
    assert 0 < explanation.backward_steps < 10


@pytest.mark.parametrize("order", [1, 2])
def test_a_nested_call_that_breaks_early_replays(order):
    explanation = agreed(each_row(shrink), order=order)
    assert explanation.mode == "replay"
    assert paths(explanation)["shrink"] >= 4
    assert explanation.steps < 10


def test_a_path_that_comes_late_is_added():
    def make(seed):
        x = rows(seed).detach().clamp(-1, 1)
        x[3, 0] = 7 if seed >= 6 else 0
        return x.requires_grad_()

    def steps(v):
        if v[0] > 5:
            return v.cos()
        return v.exp() if v[0] > 0 else v.tanh()

    explanation = agreed(each_row(steps), make)
    assert (explanation.mode, paths(explanation)) == ("replay", {"steps": 3})


def test_a_module_with_a_branch_shares_its_weights_among_the_calls():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, v):
            for _ in range(3):
                v = self.layer(v).tanh()
                if v.sum() > 0:
                    break
            return v

    torch.manual_seed(0)
    gate = Gate()
    assert agreed(each_row(gate), params=list(gate.parameters())).mode == "replay"


def test_calls_that_feed_each_other_replay():
    def build(decorate):
        @decorate
        def step(h, v):
            h = h * 0.9 + v
            return h / h.norm() if h.norm() > 1 else h + 0

        def run(x):
            h = torch.zeros(3)
            for row in x:
                h = step(h, row)
            return h

        return run

    assert agreed(build).mode == "replay"


def test_regions_nest():
    def build(decorate):
        inner = decorate(shrink)

        @decorate
        def outer(v):
            return inner(v) if v[0] > 0 else inner(v * 2) + 1

        return lambda x: torch.stack([inner(row) + outer(row) for row in x])

    def make(seed):
        return (rows(seed).detach() * min(0.2 + seed / 8, 2)).requires_grad_()

    explanation = agreed(build, make, calls=40)
    assert explanation.mode == "replay"
    assert explanation.replays > 20
    assert paths(explanation) == {"outer": 2, "shrink": 5}


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: [(x[:, j], x[:, j + 1]) for j in range(23)],
        lambda x: [(x[i, ::2], x[i, 1::2]) for i in range(24)],
        lambda x: [(x[i : i + 2].t(), x[i + 2 : i + 4].t()) for i in range(20)],
        lambda x: [(x[i : i + 3, 2:5], x[i : i + 3, 6:9]) for i in range(20)],
        lambda x: [(x[i], x[i]) for i in range(24)],
        lambda x: [(x[i, :5], x[i, 2:7]) for i in range(24)],
        lambda x: [(x[i], x[i, 0].expand(24)) for i in range(24)],
        lambda x: [(x[x[i].argmax(), :4], x[i, 4:8] + 0) for i in range(24)],
    ],
    ids="columns interleaved transposed blocks same overlapping expanded chosen".split(),
)
def test_inputs_may_be_any_views(parts):
    def build(decorate):
        @decorate
        def mix(a, b):
            if a.flatten()[1] > b.flatten()[0]:
                return (a[1:] * b[:-1]).sum() + a[b.sum(-1).argmax() % 2].sum()
            return (a.flip(0) * b.sin()).sum()

        return lambda x: torch.stack([mix(a, b) for a, b in parts(x)])

    agreed(build, lambda seed: rows(seed, (24, 24)))


def test_a_recursion_is_one_path():
    def build(decorate):
        @decorate
        def halve(v):
            return halve(v * 0.5) + 1 if v.abs().max() > 0.5 else v.sin()

        return lambda x: torch.stack([halve(row) for row in x])

    assert agreed(build).mode == "replay"


def test_a_function_with_setup_context_and_defaults_replays():
    class Modern(torch.autograd.Function):
        @staticmethod
        def forward(v, gain=2, shift=1):
            return shrink(v) * gain + shift

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.gain = inputs[1]
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.gain * ctx.saved_tensors[0], None, None

    assert agreed(applied(Modern)).mode == "replay"


def test_an_op_that_pytorch_runs_may_be_on_a_path():
    def special(v):
        return torch.special.i0(v) if v[0] > 0 else v * 2

    assert agreed(each_row(special)).mode == "replay"


def test_a_long_function_is_recorded_once_even_if_its_caller_never_replays():
    runs = []

    class Smooth(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            for _ in range(40):
                v = v * 0.9 + v.mean()
            return v.tanh()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def build(_):
        def run(x):
            runs.append(None)
            return torch.stack([Smooth.apply(row) for row in x])

        return run

    explanation = agreed(build)
    assert explanation.mode == "eager"
    assert explanation.regions == [("Smooth.forward", 1, 24 * CALLS - 2, None)]


def test_many_calls_give_the_same_on_any_number_of_threads():
    f, x = jit(applied(Shrink)(None)), rows(0, (3000, 40)).detach()
    for _ in range(5):
        f(x)
    assert explain(f).mode == "replay"
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            torch.testing.assert_close(f(x), torch.stack([shrink(row) for row in x]))
    finally:
        torch.set_num_threads(before)


def test_threads_may_share_a_function_with_regions():
    plain, f = each_row(shrink)(lambda g: g), jit(each_row(shrink)(jit))
    right = []

    def work(first):
        for seed in range(first, first + CALLS):
            got, expected = (results(g, rows(seed)) for g in (f, plain))
            right.append(
                torch.allclose(got[0], expected[0]) and torch.allclose(got[1][0], expected[1][0])
            )

    threads = [threading.Thread(target=work, args=(100 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4 * CALLS
