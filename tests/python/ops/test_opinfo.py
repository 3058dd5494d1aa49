"""A seeded part of PyTorch's OpInfo database gives PyTorch's answers under `jit`."""

import pytest

from .opinfo import Tally, check_op, has_native_op, op_db


@pytest.mark.parametrize("op", op_db, ids=lambda op: op.full_name)
def test_samples_agree_with_pytorch(op):
    tally = Tally()
    check_op(op, tally, limit=6 if has_native_op(op) else 1)
    assert tally.failures == []
