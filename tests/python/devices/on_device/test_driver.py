"""How plans use the driver, and what becomes of them when it fails or a device is wrong."""

import gc

import pytest
import torch

import finegrad
from finegrad import _cuda
from finegrad._call import transfers

from .helpers import assert_agrees, leaves, observe, warmed, wave

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def fresh_gpu(stand_in):
    """A device that has loaded no kernels."""
    _cuda.gpu_for.cache_clear()
    yield
    _cuda.gpu_for.cache_clear()


def test_a_plan_is_captured_once_and_launched_as_one_graph(device, stand_in):
    function = warmed(wave, leaves(device, 9))
    captures, launches = stand_in.driver.captures, stand_in.driver.graph_launches
    observe(function, leaves(device, 9), 0)
    assert (stand_in.driver.captures, stand_in.driver.graph_launches) == (captures, launches + 2)


def test_other_sizes_compile_nothing(device, stand_in):
    warmed(wave, leaves(device, 40))
    modules = stand_in.driver.modules
    warmed(wave, leaves(device, 50))
    assert stand_in.driver.modules == modules


def test_it_launches_on_the_current_stream(device, stand_in):
    function = warmed(wave, leaves(device, 9))
    (x,) = leaves(device, 9)()
    for stand_in.stream in (64, 0, 64):
        torch.testing.assert_close(function(x), wave(x))
        assert stand_in.driver.last_stream == stand_in.stream


def test_graphs_go_with_their_function(device, stand_in):
    gc.collect()
    before = stand_in.driver.live_graphs
    function = warmed(wave, leaves(device, 9))
    assert stand_in.driver.live_graphs == before + 2
    del function
    gc.collect()
    assert stand_in.driver.live_graphs == before


@pytest.mark.usefixtures("fresh_gpu")
@pytest.mark.parametrize(
    "call", ["cuModuleLoadData", "cuLaunchKernel", "cuGraphInstantiateWithFlags", "cuGraphLaunch"]
)
def test_a_driver_error_warns_and_the_module_runs(device, stand_in, call):
    stand_in.fail_in(call)
    with pytest.warns(RuntimeWarning, match="exported module.*the CUDA driver could not"):
        function = assert_agrees(wave, leaves(device, 9), "module")
    assert "stand-in driver" in finegrad.explain(function).executor_reason
    stand_in.fail_in("")
    assert_agrees(wave, leaves(device, 9), "kernels")


def test_a_later_driver_error_loses_no_call(device, stand_in):
    function = warmed(wave, leaves(device, 9))
    (x,) = leaves(device, 9)()
    y = function(x)
    stand_in.fail_in("cuGraphLaunch")
    with pytest.warns(RuntimeWarning, match="exported module"):
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, wave(x))))


@pytest.mark.usefixtures("fresh_gpu")
def test_a_missing_library_warns_and_the_module_runs(device, monkeypatch):
    monkeypatch.setattr(_cuda, "libraries", lambda _: ("libmissing.so", "libmissing.so"))
    with pytest.warns(RuntimeWarning, match="could not be loaded"):
        assert_agrees(wave, leaves(device, 9), "module")


@pytest.mark.usefixtures("fresh_gpu")
@pytest.mark.parametrize(("op", "backward_only"), [("sin", False), ("cos", True)])
def test_a_wrong_kernel_is_caught_before_its_result_is_used(
    device, stand_in, monkeypatch, op, backward_only
):
    def miscompile(nvrtc, source, architecture):
        wrong = source.replace(f"return {op}(x)", "return tanh(x)")
        return stand_in.compile_for_host(nvrtc, wrong, architecture)

    monkeypatch.setattr(_cuda, "compile_cached", miscompile)
    with pytest.warns(RuntimeWarning, match="differs from the host's"):
        account = finegrad.explain(assert_agrees(wave, leaves(device, 9)))
    assert account.executor == ("kernels" if backward_only else "module")
    assert account.backward_executor == ("module" if backward_only else "kernels")


def test_a_wrong_module_is_caught_and_the_host_runs(device, monkeypatch):
    def wrong_runner(module, device, runner=transfers.module_runner):
        run = runner(module, device)
        return lambda inputs: run([x + 1 for x in inputs])

    monkeypatch.setenv("FINEGRAD_KERNELS", "0")
    monkeypatch.setattr(transfers, "module_runner", wrong_runner)
    with pytest.warns(RuntimeWarning, match="on the host from now on.*differs from the host's"):
        assert_agrees(wave, leaves(device, 9), "host")
