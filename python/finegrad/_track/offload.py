"""The plan that `log.offload` gives, and the saved-tensor hooks by which it acts."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import warnings
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, UntypedStorage

from finegrad import _native
from finegrad._track import pytorch, storage_access
from finegrad._track.cargoes import Cargo, FileCargo, PinnedCargo


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)


class _Saved(NamedTuple):
    """What autograd keeps. With a `view`, the tensor is hollow and the ticket has its storage."""

    tensor: Tensor
    original: _native.Original
    ticket: _native.OffloadTicket | None
    view: storage_access.View | None = None


class _Hooks:
    """A plan at work in one process. A graph keeps it, so backward may follow the `with` block."""

    def __init__(self, schedule: _native.OffloadSchedule, mover: _native.Mover | None) -> None:
        self.process = os.getpid()
        self.offloader = _native.Offloader(schedule, _warn)
        # Backward runs on a thread for each device, and waiting lets go of the GIL.
        self.lock = threading.RLock()
        self._mover = mover

    def _cargo(self, storage: UntypedStorage) -> Cargo:
        return PinnedCargo(storage) if self._mover is None else FileCargo(self._mover, storage)

    def pack(self, tensor: Tensor) -> _Saved:
        ticket = self._ticket_for(tensor)
        if ticket is not None and ticket.cargo is not None:
            ticket.cargo.note_save()
            kept, view = storage_access.hollow(tensor), storage_access.View.of(tensor)
        else:
            # A computed tensor may lead to the node that saves it, a cycle that is never freed.
            kept, view = tensor if tensor.is_leaf else tensor.detach(), None
        return _Saved(kept, _native.Original(tensor, kept), ticket, view)

    def _ticket_for(self, tensor: Tensor) -> _native.OffloadTicket | None:
        storage = storage_access.movable_storage(tensor)
        # The tracker saw no save of a tensor whose memory is hidden.
        if self.process != os.getpid() or (storage is None and not pytorch.parts_of(tensor)):
            return None
        is_planned_device = tensor.is_cpu == (self._mover is not None)
        with self.lock:
            return self.offloader.on_save(storage if is_planned_device else None, self._cargo)

    def unpack(self, saved: _Saved) -> Tensor:
        tensor, original, ticket, view = saved
        if ticket is not None and self.process == os.getpid():
            with self.lock:
                self.offloader.on_unpack(ticket)
        if ticket is not None and view is not None:
            tensor = view.onto(ticket.cargo.for_reading(), tensor)
        return original.unpack(tensor)


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.open: list[contextlib.ExitStack] = []


class OffloadPlan:
    """Within `with plan:`, steps keep their activations under the budget. See `Log.offload`."""

    def __init__(
        self, report: _native.TrackReport, budget: float, directory: str | os.PathLike[str] | None
    ) -> None:
        self._schedule = _native.OffloadSchedule(report, _budget_bytes(budget, report))
        records = report.tensors
        self._tensors = [records[place] for place in self._schedule.tensors]
        self._directory = b"" if directory is None else os.path.abspath(os.fsencode(directory))
        self._hooks = self._new_hooks()
        self._blocks = _Blocks()

    def _new_hooks(self) -> _Hooks:
        mover = _native.Mover(self._directory) if self._schedule.on_cpu else None
        if mover is not None and mover.is_in_memory:
            _warn(
                "offload: the scratch file's file system is itself in memory, so moving tensors "
                "there frees none. Pass a `directory` on a disk"
            )
        return _Hooks(self._schedule, mover)

    @property
    def tensors(self) -> list[_native.TensorRecord]:
        """The log's records of what moves, the largest bytes x idle time first."""
        return list(self._tensors)

    @property
    def peak_bytes(self) -> int:
        """The most that the activations of a step like the tracked one take, under this plan."""
        return self._schedule.peak

    @property
    def moved_bytes(self) -> int:
        """How much has left memory so far, over all steps."""
        return self._hooks.offloader.moved_bytes

    def __repr__(self) -> str:
        return f"<OffloadPlan: {self._schedule}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("offload: a plan cannot be pickled or copied. Make another from a log.")

    def __enter__(self) -> OffloadPlan:
        if self._hooks.process != os.getpid():
            self._hooks = self._new_hooks()
        with contextlib.ExitStack() as stack:
            if pytorch.has_user_hooks():
                _warn(
                    "offload: saved-tensor hooks are already set, and they keep every saved "
                    "tensor, so nothing moves. Enter the plan first"
                )
            else:
                hooks = self._hooks
                with hooks.lock:
                    hooks.offloader.restart()
                stack.enter_context(pytorch.bystanding(hooks.pack, hooks.unpack))
                if self._schedule.on_cpu:
                    _native.count_block_reusers(1)
                    stack.callback(_native.count_block_reusers, -1)
            self._blocks.open.append(stack.pop_all())
        return self

    def __exit__(self, *_error: object) -> None:
        self._blocks.open.pop().close()


def _budget_bytes(budget: Any, report: _native.TrackReport) -> int:
    expected = "expected a number of bytes, or a share of the tracked peak between 0 and 1"
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"offload: {expected}, got {type(budget).__name__}")
    if budget != budget:
        raise ValueError(f"offload: {expected}, got NaN")
    number: Any = budget
    if 0 < number <= 1 and not isinstance(number, numbers.Integral):
        number *= _native.activation_peak(report)
    return math.floor(min(max(number, -(2**62)), 2**62))
