"""Plans for the tests of offloading."""

import re

import pytest
import torch
from torch import nn
from track_models import gradients

import finegrad

WIDTH, DEPTH, ROWS = 64, 12, 32
LAYER_BYTES = ROWS * WIDTH * 4


def chain(depth=DEPTH):
    """Each pair of layers saves one activation, of `LAYER_BYTES`."""
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(ROWS, WIDTH)


def log_of(model, step):
    return gradients(model, step, finegrad.track(model))[1]


def least_budget(log):
    with pytest.raises(ValueError, match="least budget that is possible") as refusal:
        log.offload(0)
    return int(re.search(r"\d+", str(refusal.value))[0])


def tightest_plan(model, step, **options):
    log = log_of(model, step)
    return log.offload(least_budget(log), **options)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def moved_with_equal_gradients(plan, model, step):
    """The bytes that a step moves, once its results are known to be the same bit for bit."""
    before = plan.moved_bytes
    assert_identical(gradients(model, step, plan)[0], gradients(model, step)[0])
    return plan.moved_bytes - before
