"""Keeps one file's tests from changing what another's find."""

import sys

import pytest


@pytest.fixture(scope="module", autouse=True)
def fresh_compiler():
    """All that torch.compile wraps share one limit on recompiling, past which it compiles none."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
