"""Small models, and what the tests of tracking do with them."""

import contextlib

import torch
from torch import nn

import finegrad

# Every tensor of the defining model has a size of its own kind: p and q are HIDDEN, r is OUTPUT.
BATCH, FEATURES, HIDDEN, OUTPUT = 48, 20, 56, 12


class Defining(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1 = nn.Linear(FEATURES, HIDDEN)
        self.relu = nn.ReLU()
        self.linear2 = nn.Linear(HIDDEN, OUTPUT)

    def forward(self, x):
        return self.linear2(self.relu(self.linear1(x)))


def defining():
    torch.manual_seed(0)
    return Defining(), torch.randn(BATCH, FEATURES), torch.randn(BATCH, OUTPUT)


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(3, 5, 16)


def conv_net():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 3), nn.GELU(), nn.Flatten(), nn.Dropout(), nn.Linear(54, 2)),
    )
    return model, torch.randn(2, 3, 12, 12)


def gradients(model, step, context=None):
    """The loss and gradients of a step from a fixed seed, and what `context` gave."""
    model.zero_grad()
    torch.manual_seed(1)
    with context or contextlib.nullcontext() as log:
        loss = step()
        loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters())], log


def tracked_like_untracked(model, step):
    """The log of a step, once its results are known to be the untracked ones bit for bit."""
    expected, _ = gradients(model, step)
    found, log = gradients(model, step, finegrad.track(model))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return log


def only(records):
    (record,) = records
    return record


def named(log, name):
    return only(t for t in log.tensors if t.name == name)


def activations(log, shape):
    return [t for t in log.tensors if t.kind == "activation" and t.shape == shape]


def backward_reads(record):
    return [a for a in record.accesses if a.phase == "backward" and a.mode == "read"]


def backward_start(log):
    return min(a.start for t in log.tensors for a in t.accesses if a.phase == "backward")
