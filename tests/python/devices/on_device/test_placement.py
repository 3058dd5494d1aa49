"""A body runs on host copies, and each tensor still ends where PyTorch would have put it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import finegrad
from finegrad._call import transfers

from .helpers import CALLS, assert_agrees, leaves, wave


def test_results_and_gradients_stay_on_the_device(device, executor):
    function = assert_agrees(wave, leaves(device, (9, 3)), executor)
    assert finegrad.explain(function).device == str(device)


def test_a_body_sees_the_device(device, executor):
    def look(x, n):
        y = x[0] * 2
        return y, y.device, y.is_cpu, y.is_cuda, (n + 1).device, torch.ones(1).is_cpu

    assert_agrees(look, lambda: (torch.randn(3, device=device), torch.arange(2)), executor)


def test_factories_and_moves_to_the_device_replay_there(device, executor):
    def make(x):
        y = torch.zeros(3, device=x.device) + torch.arange(3).to(x.device) + torch.eye(3).to(x)[0]
        y = y + torch.ones(3, device=device.type) + torch.tensor(2.0) + x.new_ones(3)
        return y * x.to(x.device), torch.full((2,), 7, device=x.device), torch.ones(2).type_as(x)

    assert_agrees(make, leaves(device, 3), executor)


def test_cuda_in_a_body_is_a_move_to_the_device(device, executor, monkeypatch):
    monkeypatch.setattr(transfers, "resolve", {"cuda": device}.get)
    function = finegrad.jit(lambda x: (x.cuda() + torch.arange(3).cuda(), torch.ones(2).cuda()))
    for _ in range(CALLS):
        total, ones = function(torch.ones(3, device=device))
        assert (total.tolist(), total.device, ones.device) == ([1, 2, 3], device, device)
    assert finegrad.explain(function).executor == executor, finegrad.explain(function)


def test_what_pytorch_keeps_on_the_cpu_stays_there(device):
    def mix(x, lengths, gain):
        return x[lengths] * gain, lengths // 2, lengths[1:], torch.arange(3) * gain, x.cpu() + 1

    def arguments():
        return *leaves(device, 5)(), torch.randint(5, (3,)), torch.rand((), requires_grad=True)

    assert finegrad.explain(assert_agrees(mix, arguments)).mode == "replay"


def test_a_plan_on_the_device_takes_indices_and_numbers_from_the_cpu(device, executor):
    def arguments():
        return *leaves(device, 5)(), torch.randint(5, (3,)), torch.rand((), requires_grad=True)

    assert_agrees(lambda x, index, gain: x[index] * gain, arguments, executor)


def test_a_move_is_a_copy_and_no_move_is_none(device, executor):
    def stage(x):
        buffer = torch.zeros(3)
        sent = buffer.to(x.device)
        buffer += 1
        y = x * 2
        y.to(x.device).add_(sent + 1)
        y.cpu().add_(5)
        return y

    assert_agrees(stage, leaves(device, 3), executor)


def test_the_default_device_places_factories(device, executor):
    def fill(x):
        out = torch.zeros(len(x))
        for i in range(len(x)):
            out[i] = x[i] * torch.tensor(i)
        return out, torch.hann_window(3) * x[0]

    with device:
        assert_agrees(fill, leaves(device, 4), executor)


def test_parameters_alone_give_a_call_its_device(device, executor):
    table = nn.Embedding(5, 3).to(device)

    def look_up(words):
        early = torch.arange(2.0)
        return sum(table.weight[word] for word in words) * early.to(table.weight.device).sum()

    assert_agrees(look_up, lambda: ([1, 3, 1],), executor)


def test_a_body_may_move_its_arguments_to_the_device(device):
    assert_agrees(lambda x: (x * 2, wave(x.to(device))), leaves("cpu", 4), "host")


def test_one_function_serves_the_cpu_and_the_device(device, executor):
    def scaled(x):
        return wave(x) * (2 if x.is_cpu else 3)

    function = finegrad.jit(scaled)
    for where in [device, "cpu"] * 4:
        x = torch.randn(4, device=where)
        torch.testing.assert_close(function(x), scaled(x))
    assert finegrad.explain(function).replays == 4


def test_a_region_does_not_take_its_paths_from_the_cpu_to_the_device(device):
    @finegrad.jit
    def inner(x):
        for _ in range(60):
            x = x + (1 if x.is_cpu else 2)
        return x

    outer = finegrad.jit(lambda x, _call: torch.stack([inner(row) for row in x]))
    for call, (where, step) in enumerate([("cpu", 1), (device, 2)] * 2):
        assert outer(torch.zeros(9, 2, device=where), call).unique().tolist() == [60 * step]


def test_a_module_that_moves_is_recorded_anew(device, executor):
    layer = nn.Linear(3, 3)
    function = finegrad.jit(lambda: wave(layer.weight))
    for where in ["cpu"] * 3 + [device] * 8 + ["cpu"]:
        layer.to(where)
        torch.testing.assert_close(function(), wave(layer.weight))


def test_random_ops_draw_from_the_generator_that_pytorch_would(device, executor):
    def noisy(x):
        y = F.dropout(x * 2, 0.5) + torch.rand(6, device=x.device) + torch.rand(6).to(x.device)
        return y + x.new_empty(6).normal_() + torch.randn_like(x)

    assert_agrees(noisy, leaves(device, 6), "host")


def test_ops_that_finegrad_lacks_replay(device, executor):
    assert_agrees(lambda x: wave(torch.special.i0(x)), leaves(device, 4), executor)


def test_other_dtypes_keep_their_device(device):
    def narrow(x):
        half = x.to(x.device, torch.half) * 2
        return half, (x * 2).half().cpu(), torch.ones(2, dtype=torch.uint8, device=x.device)

    assert_agrees(narrow, leaves(device, 4))


def test_an_argument_of_another_dtype_gets_the_plain_function_and_a_warning(device):
    function = finegrad.jit(wave)
    with pytest.warns(UserWarning, match="not on the CPU"):
        result = function(torch.ones(3, dtype=torch.half, device=device))
    assert (result.device, finegrad.explain(function).native) == (device, False)


def test_an_address_is_the_devices(device):
    x = torch.ones(3, device=device)
    assert finegrad.jit(lambda x: x[1:].data_ptr())(x) == x[1:].data_ptr()


def test_numpy_needs_a_move_as_in_pytorch(device):
    x = torch.ones(3, device=device)
    assert finegrad.jit(lambda x: ((x * 2).cpu() + 1).numpy())(x).tolist() == [3, 3, 3]
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        finegrad.jit(lambda x: (x * 2).numpy())(x)


def test_empty_tensors_and_gaps_come_through(device, executor):
    def arguments():
        x, y = leaves(device, (4, 6), (0, 3))()
        return x[1:, ::2], y

    assert_agrees(lambda x, y: (wave(x) + y.sum(0), y * 2), arguments, executor)


def test_an_expanded_argument_gets_its_gradient(device, executor):
    assert_agrees(wave, lambda: [leaves(device, 3)()[0].expand(4, 3)], "host")


def test_writes_reach_arguments_that_overlap(device, executor):
    def shift(whole, part):
        part += 1
        whole[0] = part[0] * whole[2]
        return whole * 1

    def arguments():
        whole = torch.randn(5, device=device)
        return whole, whole[1:4]

    assert_agrees(shift, arguments)


def test_a_late_import_sees_an_earlier_write_to_its_memory(device):
    whole = torch.zeros(6, device=device)
    left, right = whole[:4], whole[2:]

    def work():
        left.add_(1)
        return right * 2

    function = finegrad.jit(work)
    for call in range(1, 4):
        assert function().tolist() == [2 * call] * 2 + [0] * 2


def test_writes_before_an_exception_reach_the_device(device):
    def spoil(x):
        x[1] = 5
        raise KeyError

    x = torch.zeros(2, device=device)
    with pytest.raises(KeyError):
        finegrad.jit(spoil)(x)
    assert x.tolist() == [0, 5]


def test_results_share_memory_as_in_pytorch(device, executor):
    def share(x):
        y = x * 2
        return y, y[1:], y.detach(), x[0], x * 2, x.clone()

    function = finegrad.jit(share)
    for _ in range(4):
        x = torch.ones(3, device=device)
        y, tail, detached, first, twin, copy = function(x)
        y += 1
        x += 4
        assert [t.sum().item() for t in (tail, detached, first, twin, copy)] == [6, 9, 5, 6, 3]


def test_check_runs_the_plain_function_and_says_so(device):
    function = finegrad.jit(wave, check=True)
    with pytest.warns(UserWarning, match="check=True"):
        assert function(torch.ones(3, device=device)).device == device
