"""Adds to a scenario the check of how its calls ran, which its observations cannot show."""

from unittest import mock

import test_traps

import finegrad
from finegrad._jit.decorator import Jitted


def run_with_accounts(case):
    """Run a case made by `trap`, and return the explanation of each function that it called."""
    decorated = []

    def keep(function):
        decorated.append(function)
        return function

    method_of = Jitted._method_of
    with (
        mock.patch.object(test_traps, "real_jit", lambda f: keep(finegrad.jit(f))),
        mock.patch.object(Jitted, "_method_of", lambda *args: keep(method_of(*args))),
    ):
        case()
    accounts = [finegrad.explain(function) for function in decorated]
    return [account for account in accounts if account.calls]


def assert_replayed(accounts):
    assert accounts
    for account in accounts:
        assert account.replays > 0, account


def assert_eager(accounts, reason):
    assert accounts
    for account in accounts:
        assert account.native, account
        assert account.replays == 0, account
        assert reason in account.reason


def replays(scenario):
    """The scenario agrees with PyTorch, and each of its functions is replayed at least once."""
    case = test_traps.trap(scenario)
    return lambda: assert_replayed(run_with_accounts(case))


def stays_eager(reason):
    """The scenario agrees with PyTorch, and its functions run natively but are never replayed."""

    def decorate(scenario):
        case = test_traps.trap(scenario)
        return lambda: assert_eager(run_with_accounts(case), reason)

    return decorate
