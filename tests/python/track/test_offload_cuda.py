"""The copies to and from pinned memory, on streams that run nothing until they are made to.

The tensors are the CPU's. What is checked is the order of the work on the streams.
"""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode

from finegrad._track import cargoes


class Event:
    def __init__(self, stream):
        self.stream, self.place = stream, len(stream.work)

    def query(self):
        return self.stream.done >= self.place

    def synchronize(self):
        while not self.query():
            self.stream.done += 1
            self.stream.work[self.stream.done - 1]()


class Stream:
    def __init__(self):
        self.work, self.done = [], 0

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Device(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.copying = Stream(), Stream()
        self.recorded, self.can_pin = [], True

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("non_blocking", False):
            return self.current.work.append(lambda: func(*args))
        if kwargs.pop("pin_memory", False) and not self.can_pin:
            raise RuntimeError("out of memory")
        return func(*args, **kwargs)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: device.current)
    monkeypatch.setattr(torch.cuda, "stream", device.stream)
    monkeypatch.setattr(cargoes, "_copy_stream", lambda _: device.copying)
    monkeypatch.setattr(
        torch.Tensor,
        "record_stream",
        lambda t, stream: device.recorded.append((t.data_ptr(), stream)),
    )
    with device:
        yield device


def saved_before_its_kernel_has_run(device):
    values = torch.zeros(100, dtype=torch.uint8)
    device.current.work.append(lambda: values.fill_(7))
    cargo = cargoes.PinnedCargo(values.untyped_storage())
    cargo.note_save()
    return cargo


def read_on(device, stream, cargo):
    with device.stream(stream):
        storage, found = cargo.for_reading(), []
    stream.work.append(lambda: found.extend(storage.tolist()))
    stream.record_event().synchronize()
    return found


def test_each_copy_waits_for_its_source_and_each_reader_for_the_copy(device):
    cargo = saved_before_its_kernel_has_run(device)
    leaving = cargo.storage.data_ptr()
    with device.stream(Stream()):
        cargo.start_out()
    assert not cargo.is_out() and device.recorded == [(leaving, device.copying)]
    cargo.finish_out()
    assert cargo.storage is None

    # The memory that it is given may still be another tensor's, to work that is queued.
    device.current.work.append(lambda: cargo.storage.fill_(0))
    cargo.start_in()
    cargo.finish_in()
    assert not device.copying.record_event().query()
    reader = Stream()
    assert read_on(device, reader, cargo) == read_on(device, device.current, cargo) == [7] * 100
    assert {(cargo.storage.data_ptr(), s) for s in (device.copying, reader)} <= set(device.recorded)


def test_a_storage_is_not_given_up_before_every_stream_that_saved_it_has_read_it(device):
    cargo, other, has_read = saved_before_its_kernel_has_run(device), Stream(), []
    with device.stream(other):
        cargo.note_save()
    other.work.append(lambda: has_read.append(True))
    cargo.start_out()
    cargo.finish_out()
    assert has_read


def test_a_storage_that_is_needed_while_it_leaves_stays(device):
    cargo = saved_before_its_kernel_has_run(device)
    storage = cargo.storage
    cargo.start_out()
    cargo.cancel_out()
    assert cargo.for_reading() is storage


def test_a_host_without_room_leaves_the_storage_where_it_is(device):
    cargo, device.can_pin = saved_before_its_kernel_has_run(device), False
    with pytest.raises(RuntimeError, match="cannot pin 100 bytes"):
        cargo.start_out()
    assert read_on(device, device.current, cargo) == [7] * 100
