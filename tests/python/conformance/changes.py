"""Calls a function before and after changes to the state that it reads."""

from test_traps import CALLS, call, leaf


def through(changes, f, see, shape=(4,)):
    """Call `f` until it replays, and again after each change."""
    for change in [lambda: None, *changes]:
        change()
        for _ in range(CALLS):
            see(call(f, leaf(*shape)))


def setter(target, name, value):
    return lambda: setattr(target, name, value)
