"""A module that a release exported still loads and runs. Files in stored/ are never rewritten.

Each is `torch.save(finegrad.export(Network(), randn(5, 4)), "stored/VERSION.pt")`. It has no format
number, because it holds its own code and needs nothing of finegrad.
"""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import finegrad

from .agreement import observe, randn
from .programs import Spike

STORED = Path(__file__).parent / "stored"


class Network(nn.Module):
    """Its export has a parameter, a table, and each kind of submodule."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.5, -1.0, 2.0, 1.5], dtype=torch.float64))

    def forward(self, x):
        rows = [Spike.apply((row * self.gain).logcumsumexp(0) - 1).sum() * row for row in x]
        return torch.stack([rows[i * i % 23 % 5] * self.gain for i in range(23)])


@pytest.mark.parametrize("version", ["0.1.0"])
def test_a_stored_module_has_its_functions_values_and_gradients(version):
    module, network = torch.load(STORED / f"{version}.pt", weights_only=False), Network()
    found, expected = (observe(f, [randn(5, 4, seed=1)], [f.gain]) for f in (module, network))
    torch.testing.assert_close(found, expected)


def test_a_pickled_module_does_not_mention_finegrad():
    assert b"finegrad" not in pickle.dumps(finegrad.export(Network(), randn(5, 4)))
