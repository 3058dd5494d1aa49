"""Runs fine-grained PyTorch loops, forward and backward, at vectorised speed."""

# The extension shares PyTorch's OpenMP runtime, so that must be loaded first.
import torch as _torch  # noqa: F401

from finegrad import _native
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

__version__: str = _native.VERSION


def _publish(item: object) -> None:
    """Make pickles name it, and the classes in it, by this module, so that its own may change."""
    item.__module__ = __name__
    prefix = f"{getattr(item, '__qualname__', '')}."
    for member in vars(item).values():
        if isinstance(member, type) and member.__qualname__.startswith(prefix):
            _publish(member)


for _name in __all__:
    _publish(globals()[_name])
