"""On a device, times are those of its events. Meta tensors and a modelled stream stand in for CUDA,
whose own test runs where there is one."""

import pytest
import torch
from track_models import backward_reads, defining, named

import finegrad
from finegrad._track import cuda

KERNEL_MS = 250.0  # far longer than any launch


class Device:
    """Like `torch.cuda`, for a device on which each event comes one kernel after the last."""

    def __init__(self):
        self.clock_ms = 0.0
        self.finished_ms = 0.0
        self.keeps_up = False
        self.capturing = False
        self.events = self.waits = 0

    def Event(self, enable_timing):
        assert enable_timing
        self.events += 1
        return Event(self)

    def synchronize(self, index):
        self.finished_ms = self.clock_ms

    def current_device(self):
        return 0

    def current_stream(self, index):
        return ("stream", index)

    def is_current_stream_capturing(self):
        return self.capturing


class Event:
    def __init__(self, device):
        self.device = device

    def record(self, stream):
        assert stream == ("stream", 0) and not self.device.capturing
        self.time = self.device.clock_ms = self.device.clock_ms + KERNEL_MS

    def query(self):
        return self.device.keeps_up or self.time <= self.device.finished_ms

    def synchronize(self):
        self.device.waits += not self.query()
        self.device.finished_ms = max(self.device.finished_ms, self.time)

    def elapsed_time(self, other):
        assert self.query() and other.query(), "CUDA refuses an event that has not completed"
        return other.time - self.time


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(cuda.DeviceClock, "device_type", "meta")
    monkeypatch.setattr(cuda.DeviceClock, "cuda", device)
    return device


def test_accesses_idle_times_and_frees_are_on_the_devices_clock(device):
    model, x, _ = defining()
    model, x = model.to("meta"), x.to("meta")
    with finegrad.track(model) as log:
        model(x).sum().backward()
    kernel = KERNEL_MS * 1e6
    p, q = named(log, "linear1:addmm"), named(log, "relu:relu")
    assert (p.finished - p.started, q.finished - q.started) == (kernel, kernel)
    assert p.freed == q.finished
    assert q.idle_ns % kernel == 0 < q.idle_ns
    assert q.freed == backward_reads(q)[-1].end
    assert log._report().module_times["relu"] == (kernel, kernel)


def test_the_host_does_not_wait_for_the_device_until_the_end(device):
    x = torch.ones(2, device="meta")
    with finegrad.track():
        for _ in range(600):
            x.neg()
        assert device.waits == 1  # for the event that ties the two clocks


def test_events_are_reused(device):
    device.keeps_up = True
    x = torch.ones(2, device="meta")
    with finegrad.track() as log:
        for _ in range(2000):
            x.neg()
    assert device.events < 1100
    assert {t.finished - t.started for t in log.tensors[1:]} == {KERNEL_MS * 1e6}


def test_factories_and_copies_are_timed_and_host_ops_are_not(device):
    with finegrad.track() as log:
        torch.zeros(3, device="meta")
        torch.ones(1000).to("meta")
    lengths = {t.name: t.finished - t.started for t in log.tensors}
    assert lengths["zeros"] == lengths["_to_copy"] == KERNEL_MS * 1e6 != lengths["ones"]


def test_no_event_is_recorded_into_a_graph_capture(device):
    device.capturing = True
    with finegrad.track() as log:
        torch.zeros(3, device="meta")
    assert device.events == 0 and len(log.tensors) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_an_op_starts_when_the_work_before_it_has_ended():
    x = torch.randn(4096, 4096, device="cuda", requires_grad=True)
    with finegrad.track() as log:
        (x @ x).exp().sum().backward()
    product, power = named(log, "mm"), named(log, "exp")
    assert product.started < product.finished <= power.started
    assert [read.op for read in backward_reads(power)] == ["ExpBackward0"]
