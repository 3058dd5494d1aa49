"""The cases of test_traps.py and test_hidden_state.py run natively, the pure ones by replay."""

import pytest
import test_hidden_state
import test_traps
from accounts import assert_eager, assert_replayed, run_with_accounts

CASES = {
    name.removeprefix("test_"): case
    for module in (test_traps, test_hidden_state)
    for name, case in vars(module).items()
    if name.startswith("test_")
}

# Each with a part of the reason that `explain` gives.
EAGER = {
    "call_counter": "changes `count`",
    "consumed_iterators": "cannot be guarded",
    "numpy_contents": "from_numpy",
    "outer_list": "changes `history`",
    "python_random": "cannot be guarded",
    "tensor_hooks": "hook",
    "threads_inside": "cannot be guarded",
}


@pytest.mark.parametrize("name", sorted(CASES.keys() - EAGER.keys()))
def test_a_pure_case_is_replayed(name):
    assert_replayed(run_with_accounts(CASES[name]))


@pytest.mark.parametrize("name", sorted(EAGER))
def test_another_case_runs_natively_and_says_why(name):
    assert_eager(run_with_accounts(CASES[name]), EAGER[name])
