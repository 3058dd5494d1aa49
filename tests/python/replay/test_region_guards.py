"""A region sees changes of state, keeps its effects and aliases, and says why it has no paths."""

import gc
import weakref

import pytest
import torch
from region_helpers import CALLS, agreed, each_row, paths, rows, shrink
from torch import nn

from finegrad import explain, jit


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


def test_a_large_table_is_not_given_a_gradient_for_each_call():
    table = torch.randn(500, 32, requires_grad=True)
    explanation = agreed(each_row(lambda v: table[3] * (v[0] if v[1] > 0 else 2)), params=[table])
    assert "its inputs are large" in explanation.regions[0].reason


def test_overlapping_inputs_are_named_as_the_reason():
    def build(decorate):
        near = decorate(lambda v, x: (x - v).sum() if v[0] > 0 else v.sum())
        return lambda x: torch.stack([near(row, x) for row in x])

    assert "inputs overlap" in agreed(build, calls=60).regions[0].reason


def test_random_draws_follow_the_seed():
    def jitter(v):
        return v + torch.rand(3) if v[0] > 0 else v * 2

    plain, f = each_row(jitter)(lambda g: g), jit(each_row(jitter)(jit))
    for seed in range(6):
        got, expected = ((torch.manual_seed(1), g(rows(seed)))[1] for g in (f, plain))
        torch.testing.assert_close(got, expected)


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
