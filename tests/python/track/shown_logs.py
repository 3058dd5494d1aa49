"""Logs for the tests of the table and the files."""

import contextlib
import resource

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from track_models import defining

import finegrad

# Each would be markup, a formula, a new row or a terminal's command if it were not kept as text.
AWKWARD_NAMES = [
    "</script><script>window.ran = 1</script>",
    "<!--<script>",
    '<img src=x onerror="ran = 1">',
    "=1+1",
    " @SUM(A1)",
    'a,"b"\r\nc\\',
    "\x1b[2J\x9b\u202e",
    "{{data}} &amp; größe 重み 🙂",
]


def defining_log():
    model, x, target = defining()
    with finegrad.track(model) as log:
        p = log.name(model.linear1(x), "p")
        q = log.name(model.relu(p), "q")
        del p
        r = log.name(model.linear2(q), "r")
        del q
        F.mse_loss(r, target).backward()
    return log


def awkward_log():
    """Its tensors, and one module, have the awkward names."""
    model = nn.ModuleDict({AWKWARD_NAMES[2]: nn.Linear(4, 4)})
    with finegrad.track(model) as log:
        x = model[AWKWARD_NAMES[2]](torch.ones(64, 4))
        for name in AWKWARD_NAMES:
            x = log.name(x.tanh(), name)
        x.sum().backward()
    return log


def slow_sum(x):
    total = 0
    for i in range(len(x)):
        total = total + x[i] * x[i]
    return total


def slow_log():
    x = torch.ones(200, requires_grad=True)
    with finegrad.track() as log:
        slow_sum(x).backward()
    return log


def empty_log():
    with finegrad.track() as log:
        pass
    return log


def cut_log():
    x = torch.ones(200, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="cap"), finegrad.track(max_events=100) as log:
        slow_sum(x).backward()
    return log


def saved(log, path):
    log.save(path)
    return path


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past `size` fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
