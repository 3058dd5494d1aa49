"""Passes that a release pickled open in every later one. Never write the file in stored/ again."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import finegrad


def test_passes_of_format_1():
    """They are of a Linear whose weight is [[2, 3]], without a bias."""
    passes = torch.load(Path(__file__).parent / "stored" / "passes_1.pt", weights_only=False)
    out, saved = passes.forward(torch.tensor([1.0, 10.0], requires_grad=True))
    (of_x,), of_weights = passes.backward(saved)
    assert (out.item(), of_x.tolist(), of_weights["weight"].tolist()) == (32, [2, 3], [[1, 10]])


def test_a_pickle_names_nothing_private():
    passes = finegrad.split(nn.Linear(2, 2))
    _, saved = passes.forward(torch.ones(2))
    assert saved.tensors
    assert b"finegrad._" not in pickle.dumps((passes, saved.tensors))


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("finegrad._split.passes._FORMAT", 2)
        stored = pickle.dumps(finegrad.split(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="got format 2. Load it with the newer finegrad"):
        pickle.loads(stored)
