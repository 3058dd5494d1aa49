"""Saved storages that can leave memory and return. The native `Offloader` says when."""

from __future__ import annotations

import functools

import torch
from torch import UntypedStorage

from finegrad import _native
from finegrad._track import pytorch, storage_access


def _room_for(size: int, device: torch.device | str) -> torch.Tensor:
    """A tracker sees it made, so that its memory curve shows the return."""
    with pytorch.watched():
        return torch.empty(size, dtype=torch.uint8, device=device)


class Cargo:
    """`storage` is None while it is away, and a new one with the same bytes afterwards."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage: UntypedStorage | None = storage

    def note_save(self) -> None:
        """An op on this thread saves the storage, for the first time or again."""

    def is_unshared(self) -> bool:
        return storage_access.is_only_holder(self) and storage_access.can_leave(self.present())

    def present(self) -> UntypedStorage:
        if self.storage is None:
            raise RuntimeError(
                "offload: a saved tensor is out of reach: it left before this process was forked, "
                "or its move was interrupted. Run the forward pass again"
            )
        return self.storage

    def for_reading(self) -> UntypedStorage:
        return self.present()


class FileCargo(Cargo):
    """CPU memory, which the mover's thread copies to its scratch file."""

    def __init__(self, mover: _native.Mover, storage: UntypedStorage) -> None:
        super().__init__(storage)
        self._mover = mover

    def start_out(self) -> None:
        self._bytes = len(self.present())
        self._parcel = _native.Parcel(self._mover, self.present())

    def is_out(self) -> bool:
        return self._parcel.is_done()

    def finish_out(self) -> None:
        try:
            self._parcel.wait()
        except RuntimeError:
            self.cancel_out()
            raise
        self.storage = None

    def cancel_out(self) -> None:
        del self._parcel

    def start_in(self) -> None:
        self._arriving = _room_for(self._bytes, "cpu").untyped_storage()
        self._parcel.fetch(self._arriving)

    def finish_in(self) -> None:
        self._parcel.wait()
        self.storage = self._arriving
        del self._parcel, self._arriving


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _bytes_of(storage: UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class PinnedCargo(Cargo):
    """CUDA memory, which a stream of its own copies to pinned memory on the host.

    The allocators know of every copy in flight, so the cargo may be dropped at any time: the
    device's through `record_stream`, and the host's from the copy itself.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        super().__init__(storage)
        self._device = storage.device
        self._saving_streams: set[torch.cuda.Stream] = set()
        self._has_left = False

    def note_save(self) -> None:
        """The op may count on its save to keep the memory, whichever stream allocated that."""
        self._saving_streams.add(torch.cuda.current_stream(self._device))

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Starts after all that may write the source, or still use the target's memory."""
        stream = _copy_stream(self._device)
        for user in {*self._saving_streams, torch.cuda.current_stream(self._device)}:
            stream.wait_stream(user)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        (source if target is self._host else target).record_stream(stream)
        self._copied = stream.record_event()

    def start_out(self) -> None:
        size = len(self.present())
        try:
            self._host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise RuntimeError(f"offload: cannot pin {size} bytes on the host: {error}") from error
        self._copy(self._host, _bytes_of(self.present()))

    def is_out(self) -> bool:
        return bool(self._copied.query())

    def finish_out(self) -> None:
        # The allocator reuses the memory only once the host knows that the copy has ended.
        self._copied.synchronize()
        self.storage, self._has_left = None, True

    def cancel_out(self) -> None:
        del self._host

    def start_in(self) -> None:
        self._arriving = _room_for(len(self._host), self._device)
        self._copy(self._arriving, self._host)

    def finish_in(self) -> None:
        self.storage = self._arriving.untyped_storage()
        del self._host, self._arriving

    def for_reading(self) -> UntypedStorage:
        """Each stream that reads it waits for the copy, so the host never does."""
        storage = self.present()
        if self._has_left:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._copied)
            _bytes_of(storage).record_stream(stream)
        return storage
