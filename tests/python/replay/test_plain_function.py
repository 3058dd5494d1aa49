"""Under a mode that finegrad does not follow, or on another device, the plain function runs."""

import cProfile
import gc
import sys
import warnings

import pytest
import torch
from replay_helpers import assert_matches, leaf, modes, warmed, wave
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from finegrad import explain, jit


class DoubledSine(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.Tensor.sin else result


class DoubledKernel(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.ops.aten.sin.default else result


def body(x):
    return wave(x) + x[None] @ x[:, None]


MODES = {
    "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True),
    "autocast": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "inference mode": torch.inference_mode,
    "TorchFunctionMode": DoubledSine,
    "TorchDispatchMode": DoubledKernel,
    "default device": lambda: torch.device("cpu"),
    "DisableTorchFunction": torch._C.DisableTorchFunction,
    "saved-tensor hook": torch.autograd.graph.save_on_cpu,
    "forward-mode AD": forward_ad.dual_level,
}


@pytest.mark.parametrize("name", MODES)
def test_a_mode_gets_the_plain_function_and_leaves_the_plan(name):
    f, x = warmed(jit(body)), leaf()
    with MODES[name]():
        got, expected = f(x), body(x)
    torch.testing.assert_close(got, expected)
    assert (explain(f).mode, explain(f).native) == ("eager", False)
    assert name in explain(f).reason
    assert modes(f, [(x,)]) == "r"


def tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones(4)))).tangent


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.vmap(f)(x.expand(3, 4)),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (torch.ones(4),)),
        tangent,
        lambda f, x: torch.compile(f, backend="eager", fullgraph=True)(x),
        lambda f, x: torch.compile(lambda v: f(v) * 2, backend="eager")(x),
        lambda f, x: torch.jit.trace(lambda v: f(v), x * 2)(x),
        lambda f, x: torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x),
        lambda f, x: checkpoint(f, x, use_reentrant=True).backward() or x.grad,
    ],
    ids="vmap jacrev jvp dual compile compile_caller trace checkpoint reentrant".split(),
)
def test_a_transform_gives_the_answer_that_it_gives_without_jit(transform):
    x = leaf()
    got, expected = (transform(f, x.detach().requires_grad_()) for f in (warmed(jit(body)), body))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [t], lambda t: {"batch": (t,)}])
def test_another_device_gets_the_plain_function_and_one_warning(wrap):
    f = jit(lambda batch, gain: batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            f(gain=2, batch=wrap(torch.ones(2, device="meta")))
    assert ["not on the CPU" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__
    assert not explain(f).native


def test_a_default_dtype_that_finegrad_lacks_is_never_replayed():
    f = jit(lambda: torch.rand(8).sum().item())
    torch.set_default_dtype(torch.float16)
    try:
        assert len({f() for _ in range(12)}) > 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert "default dtype" in explain(f).reason


def test_a_tracer_sees_every_call_and_stays_installed():
    f, entered = warmed(jit(wave)), []
    tracer = lambda frame, event, arg: entered.append(frame.f_code)
    sys.settrace(tracer)
    try:
        f(leaf())
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert wave.__code__ in entered
    assert "debugger" in explain(f).reason


def test_a_profiler_gets_eager_calls():
    f = jit(wave)
    with cProfile.Profile():
        for _ in range(3):
            assert_matches(f, wave, leaf())
    assert explain(f).native
    assert "profiler" in explain(f).reason


def test_calls_from_inside_a_tracer_are_not_replayed_blindly():
    settings, results = {"gain": 1.0}, []
    f = jit(lambda x: x * settings["gain"])

    def prompt(frame, event, arg):
        sys.settrace(None)
        for gain in (1.0, 1.0, 1.0, 1.0, 5.0):
            settings["gain"] = gain
            results.append(f(torch.ones(())).item())

    sys.settrace(prompt)
    leaf()
    assert results == [1, 1, 1, 1, 5]


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="Python has it from 3.12")
def test_a_monitoring_tool_sees_every_call():
    f, entered, monitoring = warmed(jit(wave)), [], sys.monitoring
    tool, start = monitoring.DEBUGGER_ID, monitoring.events.PY_START
    monitoring.use_tool_id(tool, "test")
    try:
        monitoring.register_callback(tool, start, lambda code, offset: entered.append(code))
        monitoring.set_events(tool, start)
        f(leaf())
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, start, None)
        monitoring.free_tool_id(tool)
    assert wave.__code__ in entered
    assert modes(f, [(leaf(),)]) == "r"


@pytest.mark.parametrize("failing_call", range(2))
def test_an_interrupt_during_a_census_leaves_no_trace(failing_call):
    @jit
    def f(x):
        if x[0] < 0:
            raise KeyboardInterrupt
        return wave(x)

    modes(f, [(torch.ones(4),)] * failing_call)
    with pytest.raises(KeyboardInterrupt):
        f(-torch.ones(4))
    assert gc.isenabled()
    assert modes(f, [(torch.ones(4),)] * 8).endswith("r")
