"""Whole programs train under `jit` as they do in PyTorch, natively, and replay where they can."""

import pytest
import torch

import finegrad

from . import models

STEPS = 8


@pytest.fixture(autouse=True)
def in_float64():
    """So that no rounding tips a branch, and the comparison can be tight."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def train(make, prepare):
    """The model, and each step's loss and gradients. Every batch is new."""
    torch.manual_seed(0)
    model = prepare(make())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(*model.batch())
        loss.backward()
        history.append([loss, *(p.grad for p in model.parameters())])
        optimizer.step()
    return model, history


def report_of(make, prepare=lambda model: model):
    model, history = train(make, lambda model: finegrad.jit(prepare(model)))
    torch.testing.assert_close(history, train(make, lambda model: model)[1], rtol=1e-9, atol=1e-11)
    report = finegrad.explain(model)
    assert report.native
    assert report.fallbacks == {}
    return report


@pytest.mark.parametrize(
    "make", [models.Particles, models.HiddenMarkov, models.StackedBeams, models.Automaton]
)
def test_a_program_without_branches_replays_from_its_third_step(make):
    report = report_of(make)
    assert report.replays == STEPS - 2, report


def test_rays_that_stop_early_are_eager_and_are_told_of_regions():
    report = report_of(models.RayMarcher)
    assert report.mode == "eager"
    assert "Move the loop into a function of its own" in report.remedy


def test_rays_replay_as_regions():
    report = report_of(models.RayMarcher, models.with_rays_as_regions)
    assert report.mode == "replay", report


def test_beams_that_python_sorts_are_eager_and_are_told_of_topk():
    report = report_of(models.SortedBeams)
    assert report.mode == "eager"
    assert "`topk`" in report.remedy
