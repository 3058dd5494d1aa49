"""Which calls are recorded: recurring ones soon, and those that never repeat hardly ever."""

import pytest
import torch
from replay_helpers import assert_matches, leaf, modes, warmed, wave

from finegrad import explain, jit
from finegrad._jit.decorator import runner_of


def count_recordings(f, calls):
    count = 0
    for args in calls:
        f(*args)
        count += "this call was recorded" in (explain(f).reason or "")
    return count


def test_recurring_lengths_each_replay():
    lengths = range(2, 22)
    assert modes(jit(wave), [(leaf(n),) for n in [*lengths] * 3]) == "e" * 40 + "r" * 20


def test_shapes_that_never_recur_are_never_recorded():
    assert count_recordings(jit(torch.sin), [(leaf(n),) for n in range(1, 600)]) == 0


def test_values_that_never_recur_are_recorded_ever_more_rarely():
    f = jit(lambda x: x * round(x[0].item(), 9))
    assert 1 <= count_recordings(f, [(leaf(),) for _ in range(1000)]) <= 3


def test_state_that_never_recurs_is_recorded_ever_more_rarely():
    f = jit(lambda x, settings: x * settings["step"])
    assert 1 <= count_recordings(f, [(leaf(), {"step": i}) for i in range(1000)]) <= 4


def test_more_shapes_than_plans_do_not_thrash():
    f = jit(torch.sin)
    assert count_recordings(f, [(leaf(n),) for n in [*range(1, 101)] * 10]) <= 50
    assert explain(f).replays > 100


def test_both_arms_of_a_branch_get_a_plan():
    f = jit(lambda x: x.sin() if x[0] > 0 else x.cos())
    assert modes(f, [(torch.ones(2),), (-torch.ones(2),)] * 5).endswith("rrrr")


def test_a_setting_that_changes_now_and_then_is_recorded_at_once():
    f = jit(lambda x, settings: x * settings["epoch"])
    calls = [(leaf(), {"epoch": epoch}) for epoch in range(30) for _ in range(10)]
    assert modes(f, calls)[10:] == ("e" + "r" * 9) * 29


def test_replay_starts_once_an_effect_has_stopped():
    log = []

    @jit
    def f(x):
        if len(log) < 3:
            log.append(None)
        return wave(x)

    assert modes(f, [(leaf(),) for _ in range(12)]).endswith("rr")


def test_state_that_costs_more_to_compare_than_the_ops_is_not_guarded():
    table = list(range(100_000))
    f = jit(lambda x: x * table[3])
    assert modes(f, [(leaf(),)] * 3) == "eee"
    assert "would cost more" in explain(f).reason


@pytest.mark.parametrize("name", ["regroup", "rename", "fuse", "batch", "lay_out"])
def test_a_pass_can_be_switched_off(name):
    f = jit(wave)
    runner_of(f).set_passes(**{name: False})
    assert_matches(warmed(f), wave, leaf())
    assert runner_of(f).describe()
