"""Times ops on CUDA devices by events in their streams, since a launch returns before its kernel
has begun."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

# With this many ops waiting for their times, those that have ended are read. That bounds the number
# of events, and never makes the host wait.
_MOST_WAITING = 512


@dataclasses.dataclass
class _Timing:
    """Of one op. A view runs no kernel, and has no events."""

    timeline: _Timeline
    stream: Any = None
    start: Any = None
    end: Any = None
    op: int = 0


class _Timeline:
    """One device's events, placed on the log's clock."""

    def __init__(self, cuda: Any, index: int, now: Callable[[], int]) -> None:
        self._cuda = cuda
        self._spare: list[Any] = []
        self.waiting: collections.deque[_Timing] = collections.deque()
        # An idle device passes an event at once, which ties its clock to the host's.
        cuda.synchronize(index)
        self._last = self.record(cuda.current_stream(index))
        self._last.synchronize()
        self._last_time = now()

    def record(self, stream: Any) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def time_of(self, event: Any) -> int:
        """Each is measured from the one before: CUDA's float32 milliseconds blur a long span."""
        if event is not None:
            event.synchronize()
            self._last_time += round(self._last.elapsed_time(event) * 1e6)
            self._spare.append(self._last)
            self._last = event
        return self._last_time


class DeviceClock:
    """The tracker calls `begin` and `end` around an op that is not on the CPU, then `assign`."""

    device_type = "cuda"
    cuda: Any = torch.cuda

    def __init__(self, now: Callable[[], int], set_times: Callable[[int, int, int], None]) -> None:
        self._now, self._set_times = now, set_times
        self._timelines: dict[int, _Timeline] = {}

    def begin(self, device: torch.device, runs_kernel: bool) -> _Timing | None:
        # An event recorded into a CUDA graph has no time, and waiting would end the capture.
        if device.type != self.device_type or self.cuda.is_current_stream_capturing():
            return None
        index = self.cuda.current_device() if device.index is None else device.index
        if index not in self._timelines:
            self._timelines[index] = _Timeline(self.cuda, index, self._now)
        timeline = self._timelines[index]
        if not runs_kernel:
            return _Timing(timeline)
        stream = self.cuda.current_stream(index)
        return _Timing(timeline, stream, timeline.record(stream))

    def end(self, timing: _Timing | None) -> None:
        if timing is not None and timing.start is not None:
            timing.end = timing.timeline.record(timing.stream)

    def assign(self, timing: _Timing | None, op: int) -> None:
        if timing is None:
            return
        timing.op = op
        waiting = timing.timeline.waiting
        waiting.append(timing)
        if len(waiting) >= _MOST_WAITING:
            while waiting and (waiting[0].end is None or waiting[0].end.query()):
                self._read(waiting.popleft())

    def settle(self) -> None:
        """Waits for the ops so far, and gives the log their times."""
        for timeline in list(self._timelines.values()):
            while timeline.waiting:
                self._read(timeline.waiting.popleft())

    def _read(self, timing: _Timing) -> None:
        time_of = timing.timeline.time_of
        self._set_times(timing.op, time_of(timing.start), time_of(timing.end))
