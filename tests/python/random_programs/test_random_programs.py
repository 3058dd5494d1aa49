"""PyTorch, eager calls and replay agree on random programs, with each planner pass on and off."""

import functools
from pathlib import Path

import pytest

from .check import REPLAY, check
from .generate import generate, generate_region

SEEDS = range(300)
CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))


@functools.cache
def verdict_on(seed):
    return check(generate(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_pytorch(seed):
    verdict = verdict_on(seed)
    if verdict.rejection:
        pytest.skip(verdict.rejection)
    remedy = f"To shrink it: python -m tests.python.random_programs {seed}"
    assert verdict.failure is None, f"{verdict.failure}\n{remedy}"


def test_most_random_programs_replay_forward_and_backward():
    verdicts = [verdict_on(seed) for seed in SEEDS]
    assert sum(verdict.replayed and not verdict.reason for verdict in verdicts) >= 0.8 * len(SEEDS)


def test_random_programs_agree_with_pytorch_as_regions():
    verdicts = {seed: check(generate_region(seed), [REPLAY]) for seed in SEEDS[:60]}
    assert {seed: str(v.failure) for seed, v in verdicts.items() if v.failure} == {}
    assert sum(v.replayed and v.paths >= 3 for v in verdicts.values()) >= len(verdicts) / 2


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_saved_program_agrees_with_pytorch(path):
    verdict = check(path.read_text())
    assert verdict.rejection == ""
    assert verdict.failure is None, str(verdict.failure)
