"""Runs fine-grained PyTorch loops, forward and backward, at vectorised speed."""

from finegrad._dag import DagNet
from finegrad._explain import Explanation, explain
from finegrad._export import export
from finegrad._jit import jit
from finegrad._native import Saved
from finegrad._split import Passes, split
from finegrad._split_values import SavedTensor
from finegrad._track import Log, track

__all__ = [
    "DagNet",
    "Explanation",
    "Log",
    "Passes",
    "Saved",
    "SavedTensor",
    "explain",
    "export",
    "jit",
    "split",
    "track",
]
