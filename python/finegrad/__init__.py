"""Runs fine-grained PyTorch loops, forward and backward, at vectorised speed."""

from finegrad._dag.edits import Origins
from finegrad._dag.module import DagNet
from finegrad._explain import Explanation, explain
from finegrad._export.record import export
from finegrad._jit.decorator import jit
from finegrad._native import Saved
from finegrad._split.passes import Passes, split
from finegrad._split.values import SavedTensor
from finegrad._track.recording import Log, track

__all__ = [
    "DagNet",
    "Explanation",
    "Log",
    "Origins",
    "Passes",
    "Saved",
    "SavedTensor",
    "explain",
    "export",
    "jit",
    "split",
    "track",
]
