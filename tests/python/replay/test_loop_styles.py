"""Loops as people write them replay with PyTorch's results, in plans of the expected size."""

import pytest
import torch
import torch.nn.functional as F

import finegrad

TURNS = 70
STYLES = []


def style(*shapes, steps, backward_steps):
    """The most steps are given for each turn of the loop, beyond a few that run once."""

    def register(loop):
        STYLES.append(pytest.param(loop, shapes, steps, backward_steps, id=loop.__name__))
        return loop

    return register


@style((TURNS, 3, 5), (5, 40), (40, 10), steps=4, backward_steps=6)
def lstm(x, outer, inner):
    h = c = x.new_zeros(3, 10)
    outputs = []
    for row in x:
        keep, take, new, show = (row @ outer + h @ inner.T).chunk(4, 1)
        c = keep.sigmoid() * c + take.sigmoid() * new.tanh()
        h = show.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs)


@style((TURNS, 4, 19), (19, 19), (19,), steps=8, backward_steps=10)
def normalised_cell(x, weight, gain):
    h = x[0]
    for row in x:
        z = h @ weight + row
        h = gain * (z - z.mean(1, keepdim=True)) / (z.square().sum(1, keepdim=True).sqrt() + 1)
    return h


@style((TURNS, 6), (6, 6), steps=5, backward_steps=4)
def hidden_markov(emissions, moves):
    score = emissions[0]
    for emission in emissions[1:]:
        score = torch.logsumexp(score[:, None] + moves.log_softmax(1), 0) + emission
    return score


@style((TURNS, 5), (5, 5), steps=5, backward_steps=7)
def random_field_by_tags(emissions, moves):
    def total(scores):
        top = scores[scores.argmax()]
        return top + (scores - top).exp().sum().log()

    score = emissions[0]
    for emission in emissions[1:]:
        score = torch.stack([total(score + moves[k] + emission[k]) for k in range(5)])
    return score


@style((TURNS, 2), (3, 3), (2, 3), steps=19, backward_steps=24)
def kalman_filter(readings, motion, sensor):
    x, spread, cost = readings.new_zeros(3), torch.eye(3, dtype=readings.dtype), 0
    for y in readings:
        x, spread = motion @ x, motion @ spread @ motion.T + torch.eye(3)
        doubt, error = sensor @ spread @ sensor.T + torch.eye(2), y - sensor @ x
        gain = spread @ sensor.T @ torch.linalg.inv(doubt)
        cost = cost + torch.logdet(doubt) + error @ torch.linalg.solve(doubt, error)
        x, spread = x + gain @ error, spread - gain @ sensor @ spread
    return cost


@style((TURNS,), (4,), steps=1, backward_steps=4)
def recursive_filter(x, taps):
    y = torch.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = taps[0] * x[n] + taps[1] * x[n - 1] - taps[2] * y[n - 1].clone() / 2
    return y


@style((TURNS,), (3,), (4,), steps=4, backward_steps=7)
def seasonal_smoothing(y, rates, seasons):
    a, b, c = rates.sigmoid()
    level, trend, seasons, errors = y[0], y[1] - y[0], list(seasons), []
    for t, seen in enumerate(y):
        errors.append((seen - level - trend - seasons[t]) ** 2)
        level, before = a * (seen - seasons[t]) + (1 - a) * (level + trend), level
        trend = b * (level - before) + (1 - b) * trend
        seasons.append(c * (seen - level) + (1 - c) * seasons[t])
    return torch.stack(errors)


@style((TURNS,), (2,), steps=3, backward_steps=3)
def pendulum(pushes, state):
    angle, speed = state
    for push in pushes:
        speed = torch.where(speed > 0.1, speed / 2, -speed) - 0.1 * angle.sin() + push.tanh()
        angle = angle + 0.1 * speed
    return angle


@style((TURNS // 2,), (TURNS // 2,), steps=2, backward_steps=7)
def edit_distance(a, b):
    table = a.new_zeros(len(a) + 1, len(b) + 1)
    for i in range(len(a)):
        for j in range(len(b)):
            skip = torch.minimum(table[i, j + 1] + 0.31, table[i + 1, j] + 0.37)
            table[i + 1, j + 1] = torch.minimum(skip, table[i, j] + (a[i] - b[j]).abs())
    return table


@style((3, 11, 12), (), steps=0, backward_steps=0)
def stencil(u, rate):
    new = u.clone()
    for k in range(3):
        for i in range(1, 10):
            for j in range(1, 11):
                new[k, i, j] += rate * (u[k, i - 1, j] + u[k, i, j + 1] - 2 * u[k, i, j])
    return new


@style((TURNS, 5), (12, 5), (12, 12), steps=0, backward_steps=0)
def one_sample_at_a_time(x, first, second):
    return sum(F.linear(F.linear(row, first).relu(), second.tanh()).square().sum() for row in x)


@style((6, TURNS, 4), (4, 4), steps=2, backward_steps=3)
def chains_of_many_lengths(x, weight):
    ends = []
    for i, sequence in enumerate(x):
        h = x.new_zeros(4)
        for row in sequence[9 * i :]:
            h = torch.tanh(weight @ h + row)
        ends.append(h)
    return torch.stack(ends)


@pytest.mark.parametrize(("loop", "shapes", "steps", "backward_steps"), STYLES)
def test_a_loop_replays_in_few_steps(loop, shapes, steps, backward_steps):
    jitted = finegrad.jit(loop)
    torch.manual_seed(0)
    for call in range(4):
        leaves = [(0.3 * torch.randn(s, dtype=torch.float64)).requires_grad_() for s in shapes]
        got = jitted(*leaves)
        seed = torch.randn_like(got)
        found = torch.autograd.grad(got, leaves, seed)
        if call == 3:
            expected = loop(*leaves)
            torch.testing.assert_close(got, expected)
            torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, seed))
    report = finegrad.explain(jitted)
    assert report.mode == "replay", report
    assert report.steps <= steps * TURNS + 30
    assert report.backward_steps <= backward_steps * TURNS + 50


def test_what_does_not_change_in_a_loop_is_worked_out_once_yet_stays_separate():
    def loop(x, weight):
        parts = [weight.exp() for _ in range(4)]
        for i, part in enumerate(parts[:3]):
            part[i % 2 : 30] += x[i]
        return torch.stack(parts), *parts

    jitted = finegrad.jit(loop)
    for _ in range(3):
        x, weight = torch.randn(3), torch.randn(300)
        got = jitted(x, weight)
        torch.testing.assert_close(got, loop(x, weight))
    assert finegrad.explain(jitted).mode == "replay"
    assert len({part.data_ptr() for part in got}) == len(got)


def test_an_operand_written_between_turns_is_read_again():
    def loop(x, at):
        state, seen = x.clone(), []
        for i in at:
            seen.append(state.sin())
            state[i] += 1
        return torch.stack(seen)

    jitted = finegrad.jit(loop)
    for _ in range(3):
        x, at = torch.randn(5), torch.randint(5, (6,))
        torch.testing.assert_close(jitted(x, at), loop(x, at))
    assert finegrad.explain(jitted).mode == "replay"
