"""`split`, `DagNet`, `export`, tracking and offloading with tensors on the device."""

import copy

import pytest
import torch
from torch import nn

import finegrad
from finegrad._dag.module import _planned

from .helpers import CALLS, assert_agrees, leaves, wave

EDGES = [(0, 3), (1, 3), (1, 4), (3, 4), (0, 2), (3, 2), (4, 2)]


class Columns(nn.Linear):
    def forward(self, x):
        return torch.stack([(x @ w + b).tanh() for w, b in zip(self.weight, self.bias)], 1)


@pytest.mark.parametrize("layer", [Columns, nn.Linear])
def test_split_passes_give_pytorchs_gradients(device, executor, layer):
    model = layer(3, 200).to(device)
    passes = finegrad.split(model)
    for _ in range(CALLS + 1):
        (x,) = leaves(device, (2, 3))()
        result, saved = passes.forward(x)
        seed = torch.rand_like(result)
        (of_x,), of_weights = passes.backward_input(saved, seed), passes.backward_weight(saved)
        found = [result, of_x, of_weights["weight"], of_weights["bias"]]
        plain = model(x)
        expected = [plain, *torch.autograd.grad(plain, [x, *model.parameters()], seed)]
        torch.testing.assert_close(found, expected)
    account = finegrad.explain(passes._jitted)
    expected = ("replay", executor) if layer is Columns else ("eager", None)
    assert (account.mode, account.executor) == expected


@pytest.mark.parametrize("decorate", [lambda net: net, finegrad.jit], ids=["alone", "decorated"])
def test_a_dagnet_gives_what_it_does_on_the_cpu(device, executor, decorate):
    _planned._finegrad_runner.set_passes()  # drops the plans of other executors
    on_cpu = finegrad.DagNet(2, 1, EDGES)
    net = decorate(copy.deepcopy(on_cpu).to(device))
    for _ in range(CALLS):
        (x,) = leaves(device, (6, 2))()
        found, expected = (
            [y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])]
            for model, y in [(net, net(x)), (on_cpu, on_cpu(x.cpu()))]
        )
        assert {tensor.device for tensor in found} == {device}
        torch.testing.assert_close(found, expected, check_device=False)
    account = finegrad.explain(net if decorate is finegrad.jit else _planned)
    assert (account.mode, account.executor) == ("replay", executor), account


def test_an_exported_module_runs_on_the_device(device):
    (x,) = leaves(device, (5, 3))()
    module = finegrad.export(wave, x)
    found, expected = ([y, *torch.autograd.grad(y.sum(), x)] for y in (module(x), wave(x)))
    torch.testing.assert_close(found, expected)


def deep_step(device):
    """A model, and a function that gives the gradients of one step of it."""
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh())))
    x = torch.randn(1 << 14 if device.type == "cuda" else 64, 64, device=device)
    model.to(device)
    return model, lambda: torch.autograd.grad(model(x).sum(), list(model.parameters()))


def test_tracking_changes_no_result_and_sees_the_device(device):
    model, step = deep_step(device)
    expected = step()
    with finegrad.track(model) as log:
        found = step()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    saved = [record for record in log.tensors if record.saved and record.op == "tanh"]
    assert len(saved) == 8
    assert {torch.device(record.device).type for record in saved} == {device.type}
    assert all(record.finished >= record.started and record.idle_ns >= 0 for record in saved)


def test_a_plan_replays_on_the_device_while_it_is_tracked(device, executor):
    with finegrad.track() as log:
        assert_agrees(wave, leaves(device, (9, 3)), executor)
    assert any(record.device.startswith(device.type) for record in log.tensors)


def test_offloading_lowers_the_peak_and_changes_no_result(device):
    if device.type != "cuda":
        pytest.skip("it needs pinned memory and streams")
    model, step = deep_step(device)

    def measured():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return step(), torch.cuda.max_memory_allocated() - before

    step()
    expected, full = measured()
    with finegrad.track(model) as log:
        step()
    with log.offload(0.6) as plan:
        found, peak = measured()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert plan.moved_bytes > 0
    assert peak < 0.8 * full
