"""Fixtures that keep tests from changing what others find."""

import sys

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def fresh_compiler():
    """All that torch.compile wraps share one limit on recompiling, past which it compiles none."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
