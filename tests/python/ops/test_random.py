"""Random ops in a loop give PyTorch's numbers for a seed, and leave its generator as it would."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import finegrad
from finegrad._call.draws import can_join

DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda p: torch.randint(-3, 1 << 40, p.shape),
    "uniform_": lambda p: torch.empty_like(p).uniform_(-1, 2),
    "dropout": lambda p: F.dropout(p, 0.3),
    "gumbel": lambda p: F.gumbel_softmax(p, hard=True),
    "normal": lambda p: distributions.Normal(p, p).sample(),
    "rsample": lambda p: distributions.Normal(p, 2.0).rsample(),
    "bernoulli": lambda p: distributions.Bernoulli(p).sample(),
    "categorical": lambda p: distributions.Categorical(p).sample(),
    "resampling": lambda p: distributions.Categorical(p).sample((5,)),
    "in turn": lambda p: torch.randn_like(p) + torch.rand_like(p) + torch.randn(1),
}


def outcome(function, rows, seed):
    torch.manual_seed(seed)
    return function(rows), torch.get_rng_state()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 3, 15, 16, 20, 32])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_in_a_loop_follow_pytorchs_stream(name, size, dtype):
    def loop(rows):
        return torch.stack([DRAWS[name](row) for row in rows])

    decorated = finegrad.jit(loop)
    for seed in range(4):
        rows = 0.01 + 0.9 * torch.rand(19, size, dtype=dtype)
        torch.testing.assert_close(outcome(decorated, rows, seed), outcome(loop, rows, seed))
    report = finegrad.explain(decorated)
    assert (report.mode, report.fallbacks) == ("replay", {})


def test_episodes_that_sample_at_each_turn_are_batched():
    def episodes(states):
        ends = []
        for state in states:
            for _ in range(3):
                state = state.roll(1) + torch.multinomial(state.softmax(0), 1)
            ends.append(state)
        return torch.stack(ends)

    steps = []
    for count in (8, 64):
        decorated = finegrad.jit(episodes)
        for _ in range(3):
            decorated(torch.randn(count, 4))
        steps.append(finegrad.explain(decorated).steps)
    assert 0 < steps[1] < 2 * steps[0]


@pytest.mark.parametrize(
    "sample", [torch.bernoulli, lambda p: torch.multinomial(p, 1), lambda p: torch.normal(p, p)]
)
def test_a_replay_refuses_a_negative_parameter_as_pytorch_does(sample):
    decorated = finegrad.jit(sample)
    for _ in range(3):
        decorated(torch.rand(3))
    assert finegrad.explain(decorated).mode == "replay"
    with pytest.raises(RuntimeError):
        decorated(torch.tensor([0.5, -0.1, 0.5]))


def test_draws_are_joined_only_where_that_gives_the_same_numbers():
    assert can_join("normal_", (0.0, 1.0), torch.float32, 3, 2)
    assert not can_join("normal_", (0.0, 1.0), torch.float32, 3, 1)
