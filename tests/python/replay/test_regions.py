"""Custom Functions and nested calls run from recorded paths, and give what their Python gives."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

from finegrad import explain, jit

CALLS = 12


def rows(seed, shape=(24, 3)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def results(f, x, params=(), order=1):
    y = f(x)
    leaves = [x, *params]
    weights = torch.linspace(0.5, 1.5, y.numel()).view(y.shape)
    grads = torch.autograd.grad(y, leaves, weights, allow_unused=True, create_graph=order == 2)
    if order == 2:
        grads = torch.autograd.grad(grads[0].square().sum(), leaves, allow_unused=True)
    return y, grads


def agreed(build, make=rows, params=(), order=1, calls=CALLS):
    """Compares `build(jit)` under the decorator with `build` of a decorator that does nothing."""
    plain, f = build(lambda g: g), jit(build(jit))
    for seed in range(calls):
        got, expected = (results(g, make(seed), params, order) for g in (f, plain))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return explain(f)


def each_row(function):
    def build(decorate):
        inner = decorate(function)
        return lambda x: torch.stack([inner(row) for row in x])

    return build


def applied(function):
    return lambda _: lambda x: torch.stack([function.apply(row) for row in x])


def paths(explanation):
    return {region.name: region.paths for region in explanation.regions}


def shrink(v):
    for _ in range(4):
        v = v * 0.5
        if v.abs().max() < 0.3:
            break
    return v.sin()


class Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        y = shrink(v)
        ctx.save_for_backward(v, y)
        ctx.gain = 3
        return y

    @staticmethod
    def backward(ctx, grad):
        v, y = ctx.saved_tensors
        if v.sum() > 0:
            return grad * y * ctx.gain
        return grad * v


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


def test_python_values_that_differ_by_path_steer_the_caller():
    def build(decorate):
        @decorate
        def is_up(v):
            return bool(v[0] > 0)

        return lambda x: torch.stack([row.sin() if is_up(row) else row.cos() for row in x])

    agreed(build)


def test_a_result_that_is_an_input_on_one_path_stays_that_input():
    def build(decorate):
        @decorate
        def clip(v):
            return v / v.norm() if v.norm() > 1 else v

        def run(x):
            x = x.clone()
            for row in x:
                clip(row).mul_(2)
            return x

        return lambda x: run(x.detach()) * x

    agreed(build)


def test_a_view_of_an_input_stays_one():
    def build(decorate):
        @decorate
        def parts(v):
            return v[1:], v.detach()[::2], v.detach().sin() if v[0] > 0 else v.detach() * 2

        def run(x):
            y = x.clone()
            found = [parts(x[i] * 1) for i in range(12)] + [parts(y[:, 1].detach()[:3])]
            found[-1][0].add_(1)
            return torch.stack([a * b + c[:2] for a, b, c in found]).sum() * y

        return run

    assert paths(agreed(build, calls=20))["parts"] >= 2


def test_state_that_a_region_reads_is_guarded():
    settings = {"gain": 1.0}

    def scaled(v):
        return v * settings["gain"] if v[0] > 0 else v + settings["gain"]

    def make(seed):
        settings["gain"] = 1.0 + seed // 5
        return rows(seed)

    agreed(each_row(scaled), make, calls=20)


def test_state_that_changes_between_the_calls_of_one_step_is_seen():
    def build(decorate):
        def run(x):
            @decorate
            def scaled(v):
                return v * k if v[0] > 0 else v + k

            parts = []
            for i, row in enumerate(x):
                k = i % 3 + 2
                parts.append(scaled(row))
            return torch.stack(parts)

        return run

    agreed(build)


def test_an_effect_on_a_rare_path_happens_every_time():
    log = []

    @jit
    def noisy(v):
        if v[0] > 1.5:
            log.append(None)
        return v * 2 if v[1] > 0 else v * 3

    f = jit(lambda x: torch.stack([noisy(row) for row in x]))
    inputs = [rows(seed) for seed in range(CALLS)]
    for x in inputs:
        f(x)
    assert len(log) == sum(int((x[:, 0] > 1.5).sum()) for x in inputs) > 0
    assert "changes `log`" in explain(f).regions[0].reason


def test_a_write_to_an_input_happens_every_time():
    def build(decorate):
        @decorate
        def bump(v):
            if v[0] > 1:
                v += 1
            return v * 2

        return lambda x: (lambda y: torch.stack([bump(y[i]) for i in range(24)]) + y)(x.clone())

    assert "writes to an input" in agreed(build).regions[0].reason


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


def test_a_large_table_is_not_given_a_gradient_for_each_call():
    table = torch.randn(500, 32, requires_grad=True)
    explanation = agreed(each_row(lambda v: table[3] * (v[0] if v[1] > 0 else 2)), params=[table])
    assert "its inputs are large" in explanation.regions[0].reason


def test_overlapping_inputs_are_named_as_the_reason():
    def build(decorate):
        near = decorate(lambda v, x: (x - v).sum() if v[0] > 0 else v.sum())
        return lambda x: torch.stack([near(row, x) for row in x])

    assert "inputs overlap" in agreed(build, calls=60).regions[0].reason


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


def test_random_draws_follow_the_seed():
    def jitter(v):
        return v + torch.rand(3) if v[0] > 0 else v * 2

    plain, f = each_row(jitter)(lambda g: g), jit(each_row(jitter)(jit))
    for seed in range(6):
        got, expected = ((torch.manual_seed(1), g(rows(seed)))[1] for g in (f, plain))
        torch.testing.assert_close(got, expected)


def test_an_op_that_pytorch_runs_may_be_on_a_path():
    def special(v):
        return torch.special.i0(v) if v[0] > 0 else v * 2

    assert agreed(each_row(special)).mode == "replay"


def test_a_custom_backward_inside_a_nested_call_still_runs():
    def wrapped(v):
        return Shrink.apply(v) if v[0] > 0 else v * 2

    agreed(each_row(wrapped))


def test_an_error_on_a_known_path_is_raised_at_the_users_line():
    table = torch.arange(4.0)

    @jit
    def look(v):
        return table[v[1].long()] * 2 if v[0] > 0 else table[0] * 1

    f = jit(lambda x: torch.stack([look(row) for row in x]))
    for seed in range(6):
        f(rows(seed).detach().clamp(-3, 3))
    assert explain(f).mode == "replay"
    with pytest.raises(IndexError) as caught:
        f(torch.full((24, 3), 9.0))
    assert caught.traceback[-1].name == "look"


def test_paths_without_end_are_given_up():
    def signs(v):
        for element in v:
            v = v + 1 if element > 0 else v * 0.5
        return v

    explanation = agreed(each_row(signs), lambda seed: rows(seed, (24, 16)))
    assert "keep taking new paths" in explanation.regions[0].reason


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


def test_replay_false_keeps_a_nested_call_in_python():
    inner = jit(shrink, replay=False)
    f = jit(lambda x: torch.stack([inner(row) for row in x]))
    for seed in range(4):
        f(rows(seed))
    assert explain(f).regions == []


def test_regions_keep_no_module_alive():
    class Net(nn.Module):
        @jit
        def part(self, v):
            return shrink(v)

        @jit
        def forward(self, x):
            return torch.stack([self.part(row) for row in x])

    net = Net()
    for seed in range(6):
        net(rows(seed)).sum().backward()
    assert explain(net.forward).mode == "replay"
    alive = weakref.ref(net), weakref.ref(Net)
    del net, Net
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
