"""Tracking changes nothing in the program, and works beside PyTorch's other tools."""

import contextlib
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from track_models import (
    BATCH,
    HIDDEN,
    activations,
    backward_reads,
    defining,
    gradients,
    named,
    only,
    tracked_like_untracked,
    transformer,
)

import finegrad
from finegrad._track import pytorch


def test_gradients_that_a_dispatch_mode_would_change_keep_their_bits():
    torch.manual_seed(0)
    model = nn.Linear(6, 9)
    x, classes = torch.randn(7, 6), torch.arange(7)

    def step():
        y = model(x)
        smoothed = F.cross_entropy(y, classes, weight=y[0].detach().abs(), label_smoothing=0.1)
        return y.prod() + y.prod(1).sum() + y.cumprod(1).sum() + smoothed

    tracked_like_untracked(model, step)


def test_a_tensor_dies_when_it_would_untracked():
    x = torch.randn(3, requires_grad=True)
    with finegrad.track():
        unsaved = x + 1
        saved = unsaved.exp()
        total = saved.sum()
        storages = [weakref.ref(t.untyped_storage()) for t in (unsaved, saved)]
        del unsaved, saved
        assert [storage() is None for storage in storages] == [True, False]
        del total
        assert storages[1]() is None


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize("written", ["input", "result"])
def test_the_in_place_check_still_holds(written, backward_inside):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation.*version 1"):
        with finegrad.track():
            y = x * 2
            z = y.sin().exp()
            (y if written == "input" else z)[1:].add_(1)
            if backward_inside:
                z.sum().backward()
        z.sum().backward()


def test_autograd_still_adds_gradients_in_place():
    x = torch.randn(4, requires_grad=True)
    with finegrad.track() as log:
        h = x * 2
        (h.sin() + h.cos()).sum().backward()
    total = only(t for t in log.tensors if [a.mode for a in t.accesses].count("write") == 2)
    assert [a.op for a in total.accesses if a.mode == "write"] == ["CosBackward0", "SinBackward0"]
    assert total.freed is not None


def test_a_gradient_that_is_given_other_memory_does_not_confuse_the_log():
    x = torch.randn(4, requires_grad=True)
    kept = []

    def swap(gradient):
        gradient.data = torch.ones(4)
        kept.extend([gradient, *(torch.zeros(7) for _ in range(5))])

    with finegrad.track() as log:
        h = x * 2
        h.register_hook(swap)
        h.sin().sum().backward()
        kept.clear()
    assert x.grad.tolist() == [2] * 4
    assert sum(t.nbytes == 28 for t in log.tensors) == 5
    assert only(t for t in log.tensors if t.freed is None and t.kind == "gradient").nbytes == 16


def test_a_long_chain_of_nodes_is_freed_without_recursion():
    def step():
        x = state = torch.zeros(1, requires_grad=True)
        for _ in range(4000):
            state = state * 1
        with finegrad.track():
            state.backward()
        found.append(x.grad.item())

    found = []
    # A small stack stands for a long chain.
    usual = threading.stack_size(256 * 1024)
    thread = threading.Thread(target=step)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert found == [1]


def test_a_second_backward_needs_retain_graph_as_ever():
    x = torch.randn(3, requires_grad=True)
    with finegrad.track() as log:
        total = x.exp().sum()
        total.backward(retain_graph=True)
        total.backward()
        with pytest.raises(RuntimeError, match="second time"):
            total.backward()
    assert len(backward_reads(named(log, "exp"))) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_its_input_and_recomputes_the_rest(reentrant):
    model, x, y = defining()
    x.requires_grad_()
    log = tracked_like_untracked(
        model, lambda: F.mse_loss(checkpoint(model, x, use_reentrant=reentrant), y)
    )
    first, again = (t for t in activations(log, (BATCH, HIDDEN)) if t.op == "relu")
    assert not first.saved and first.freed < again.started
    assert (again.saved, again.module, again.accesses[0].phase) == (True, "relu", "backward")
    assert [a.module for a in backward_reads(again) if "Backward" in a.op] == ["linear2", "relu"]
    assert again.saved_by[0][:2] == ("relu", "relu")
    kept = named(log, "input")
    assert "checkpoint" in kept.saved_by[0].op.lower()
    assert kept.idle_ns == backward_reads(kept)[0].start - kept.accesses[0].end


def test_the_last_save_of_a_checkpoint_is_named_after_its_node():
    model, x = nn.Sequential(nn.Linear(3, 5), nn.GELU()), torch.ones(2, 3)
    log = tracked_like_untracked(model, lambda: checkpoint(model, x, use_reentrant=False).sum())
    assert [save[:2] for save in named(log, "0:addmm#2").saved_by] == [("GeluBackward0", "1")]


def test_checkpointed_dropout_draws_the_same_numbers():
    model, x = transformer()
    tracked_like_untracked(model, lambda: checkpoint(model, x, use_reentrant=False).sum())


@pytest.mark.parametrize("inside", [True, False])
def test_the_users_hooks_are_called_as_often_and_their_saves_are_logged(inside):
    model, x, y = defining()
    calls = []
    hooks = saved_tensors_hooks(
        lambda t: calls.append("pack") or [t.detach()], lambda p: calls.append("unpack") or p[0]
    )
    expected, _ = gradients(model, lambda: F.mse_loss(model(x), y), hooks)
    untracked, calls[:] = list(calls), []
    log = finegrad.track(model)
    with contextlib.ExitStack() as stack:
        for context in (log, hooks) if inside else (hooks, log):
            stack.enter_context(context)
        found, _ = gradients(model, lambda: F.mse_loss(model(x), y))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert calls == untracked
    assert [save.op for save in named(log, "relu:relu").saved_by] == ["relu", "addmm"]


def test_where_a_hook_keeps_a_copy_it_is_the_copy_that_is_saved():
    x = torch.randn(4, requires_grad=True)
    with finegrad.track() as log, saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        x.exp().sum().backward()
    assert not named(log, "exp").saved
    assert only(t for t in log.tensors if t.saved).dtype == "float16"


def test_save_on_cpu_works():
    model, x, y = defining()

    def step():
        with save_on_cpu():
            return F.mse_loss(model(x), y)

    assert named(tracked_like_untracked(model, step), "relu:relu").saved


def test_hooks_can_be_put_on_one_saved_tensor():
    x = torch.ones(2, requires_grad=True)
    with finegrad.track():
        y = x.exp()
        y.grad_fn._raw_saved_result.register_hooks(lambda t: t * 2, lambda t: t + 1)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach() * 2 + 1)


def test_a_second_derivative_is_placed_with_the_first():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    x = torch.randn(4, 2, requires_grad=True)

    def step():
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    reads = backward_reads(named(tracked_like_untracked(model, step), "1:tanh"))
    assert {(read.op, read.module) for read in reads} == {
        ("TanhBackward0", "1"),
        ("TanhBackwardBackward0", "1"),
    }


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float().sum()


def under_flop_counter(model, x):
    with FlopCounterMode(display=False):
        return model(x).sum()


def under_profiler(model, x):
    with torch.profiler.profile(), torch.profiler.record_function("step"):
        return model(x).sum()


def with_default_device(model, x):
    with torch.device("cpu"):
        return model(x + torch.ones(1)).sum()


def with_func_grad(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x).sum() + model(x).sum()


def with_forward_mode(model, x):
    return sum(torch.func.jvp(model, (x,), (x,))).sum()


def with_conjugates(model, x):
    z = torch.fft.fft(model(x))
    return (z @ z.conj().T).real.sum()


def with_subclass(model, x):
    return model(x.as_subclass(type("Mine", (torch.Tensor,), {}))).sum().as_subclass(torch.Tensor)


def with_nested(model, x):
    rows = torch.nested.as_nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    return model(rows).values().sum()


@pytest.mark.parametrize(
    "run",
    [
        *(under_autocast, under_flop_counter, under_profiler, with_default_device, with_func_grad),
        *(with_forward_mode, with_conjugates, with_subclass, with_nested),
    ],
)
def test_other_tools_of_pytorch_work_in_the_block(run):
    model, x, _ = defining()
    log = tracked_like_untracked(model, lambda: run(model, x))
    assert any(t.module == "relu" and t.saved for t in log.tensors)


def test_a_compiled_model_stays_compiled():
    model, x, _ = defining()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend)
    with finegrad.track(model) as log:
        compiled(x).sum().backward()
    assert len(graphs) == 1
    assert {t.device for t in log.tensors} == {"cpu"}
    assert only(t for t in log.tensors if t.op == "relu").saved


def test_inference_takes_the_same_fast_path():
    model, x = transformer()
    with torch.inference_mode():
        expected = model.eval()(x)
        with finegrad.track(model) as log:
            found = model(x)
    assert torch.equal(found, expected)
    assert named(log, "layers.1:_transformer_encoder_layer_fwd").shape == x.shape


def test_an_error_leaves_pytorch_as_it_was():
    def state():
        return (
            torch._C._autograd._top_saved_tensors_default_hooks(True),
            torch._C._autograd._push_saved_tensors_default_hooks,
            torch._C._autograd.SavedTensor.register_hooks,
            torch.autograd.graph.disable_saved_tensors_hooks,
            torch.autograd._engine_run_backward,
            pytorch.is_watching(),
        )

    before = state()
    with pytest.raises(RuntimeError, match="must match"), finegrad.track() as log:
        torch.ones(2) + torch.ones(3)
    assert state() == before
    assert [t.op for t in log.tensors] == ["ones", "ones"]
