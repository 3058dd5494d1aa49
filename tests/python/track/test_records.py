"""What the log says of the tensors of a PyTorch program."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from track_models import (
    BATCH,
    FEATURES,
    HIDDEN,
    OUTPUT,
    activations,
    backward_reads,
    backward_start,
    conv_net,
    defining,
    named,
    only,
    tracked_like_untracked,
    transformer,
)

import finegrad


@pytest.fixture
def log():
    model, x, y = defining()
    return tracked_like_untracked(model, lambda: F.mse_loss(model(x), y))


def test_a_tensor_that_backward_does_not_need_is_freed_in_forward(log):
    p, q = activations(log, (BATCH, HIDDEN))
    assert (p.module, p.op, p.saved, p.idle_ns) == ("linear1", "addmm", False, None)
    assert q.finished <= p.freed < backward_start(log)
    assert [access[:4] for access in p.accesses] == [
        ("forward", "addmm", "linear1", "write"),
        ("forward", "relu", "relu", "read"),
    ]


def test_a_saved_tensor_is_read_by_the_backward_of_each_op_that_saved_it(log):
    _, q = activations(log, (BATCH, HIDDEN))
    assert [save[:2] for save in q.saved_by] == [("relu", "relu"), ("addmm", "linear2")]
    reads = backward_reads(q)
    assert [read[1:3] for read in reads] == [
        ("AddmmBackward0", "linear2"),
        ("ReluBackward0", "relu"),
    ]
    assert q.idle_ns == reads[0].start - q.accesses[1].end > 0
    assert reads[1].end <= q.freed


def test_the_loss_saves_the_output(log):
    r = only(activations(log, (BATCH, OUTPUT))[:1])
    assert (r.module, only(r.saved_by).op) == ("linear2", "mse_loss")


def test_each_tensor_has_its_kind_and_size(log):
    x, weight, gradient = (
        named(log, n) for n in ("input", "linear1.weight", "linear1.weight.grad")
    )
    assert (x.kind, x.shape, x.nbytes, x.op) == (
        "input",
        (BATCH, FEATURES),
        BATCH * FEATURES * 4,
        "",
    )
    assert (x.dtype, x.device, x.freed) == ("float32", "cpu", None)
    assert (weight.kind, weight.module) == ("parameter", "linear1")
    assert (gradient.kind, gradient.module, gradient.op) == (
        "gradient",
        "linear1",
        "AddmmBackward0",
    )
    made_in_backward = [t for t in log.tensors if t.op and t.accesses[0].phase == "backward"]
    assert {t.kind for t in made_in_backward} == {"gradient"}
    assert len({t.name for t in log.tensors}) == len(log.tensors)


def test_accesses_are_in_order_and_within_a_life(log):
    for t in log.tensors:
        times = [time for access in t.accesses for time in (access.start, access.end)]
        assert times[::2] == sorted(times[::2])
        assert all(t.started <= time <= (t.freed or time) for time in times)


@pytest.mark.parametrize("build", [transformer, conv_net])
def test_the_saved_set_is_what_saved_tensor_hooks_report(build):
    model, x = build()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(x).square().sum()
    storages = {id(t.untyped_storage()): t.untyped_storage().nbytes() for t in kept}
    log = tracked_like_untracked(model, lambda: model(x).square().sum())
    saved = [t for t in log.tensors if t.saved]
    assert sorted(t.nbytes for t in saved) == sorted(storages.values())
    assert sum(len(t.saved_by) for t in saved) == len(kept)
    assert all(backward_reads(t) and t.idle_ns > 0 for t in saved)
    assert all(save.op and save.reused for t in saved for save in t.saved_by)


def test_hidden_intermediates_are_placed_in_the_innermost_module():
    model, x = transformer()
    log = tracked_like_untracked(model, lambda: model(x).sum())
    assert {t.module for t in log.tensors if t.op == "native_layer_norm"} == {
        f"layers.{layer}.norm{norm}" for layer in (0, 1) for norm in (1, 2)
    }
    assert any(t.module == "layers.1.self_attn" and "softmax" in t.op for t in log.tensors)


def test_views_count_as_their_base():
    x = torch.randn(4, 6, requires_grad=True)
    column = x.detach()[:, 0]
    with finegrad.track() as log:
        column.sum()
        y = x.exp()
        (y[0] * y.t()[:, 1]).sum().backward()
    assert named(log, "input").shape == (4, 6)
    assert [save.op for save in named(log, "exp").saved_by] == ["exp", "mul", "mul"]


def test_a_write_to_a_view_is_saved_and_read_in_its_own_module():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Tanh())
    x = torch.randn(2, 3, 4)
    hidden = named(tracked_like_untracked(model, lambda: model(x).sum()), "0:addmm")
    assert only(hidden.saved_by)[:2] == ("relu_", "1")
    assert [a[1:4] for a in hidden.accesses[1:]] == [
        ("relu_", "1", "read"),
        ("relu_", "1", "write"),
        ("tanh", "2", "read"),
        ("CopySlices", "1", "read"),
    ]


def test_a_custom_function_saves_under_its_own_name():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    class Cubed(nn.Module):
        def forward(self, x):
            return Cube.apply(x)

    model = nn.Sequential(nn.Linear(2, 3), Cubed())
    hidden = named(tracked_like_untracked(model, lambda: model(torch.ones(2, 2)).sum()), "0:addmm")
    assert only(hidden.saved_by)[:2] == ("Cube", "1")
    assert only(backward_reads(hidden))[1:3] == ("CubeBackward", "1")


def test_a_user_names_a_tensor_inside_the_block_or_after_it():
    model, x, _ = defining()
    with finegrad.track(model) as log:
        assert log.name(x, "batch <1>") is x
        out = model(x)
        log.name(model.linear1.weight[0], "mine")
    log.name(out, "logits")
    assert named(log, "batch <1>").kind == "input"
    assert (named(log, "logits").module, named(log, "mine").kind) == ("linear2", "parameter")
    with pytest.raises(ValueError, match="inside the `with` block"):
        log.name(torch.ones(2), "late")
    with pytest.raises(TypeError, match="a tensor and then a string"):
        log.name("logits", out)


def test_a_saved_tensor_that_backward_never_reads_is_idle_until_it_dies():
    x = torch.randn(3, requires_grad=True)
    with finegrad.track() as log:
        x.exp()
    y = named(log, "exp")
    assert only(y.saved_by).reused is None
    assert y.idle_ns == y.freed - y.finished


def test_an_optimizer_has_a_phase_of_its_own_and_its_state_is_named():
    model, x, y = defining()
    optimizer = torch.optim.Adam(model.parameters())
    with finegrad.track(model) as log:
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    assert named(log, "linear1.weight.exp_avg").kind == "parameter"
    writes = [a for a in named(log, "linear1.weight").accesses if a.mode == "write"]
    assert [a.phase for a in writes] == ["optimizer"] * 2
    assert log._report().steps == 2


def test_without_a_model_each_outermost_module_is_named_after_its_class():
    (first, x, y), (second, _, _) = defining(), defining()
    with finegrad.track() as log:
        nn.MSELoss()(first(x) + second(x), y).backward()
    assert named(log, "Defining.linear1.weight.grad").module == "Defining.linear1"
    assert named(log, "Defining#2.relu:relu").saved
    assert named(log, "MSELoss:mse_loss").module == "MSELoss"


def test_the_peak_is_the_most_that_was_alive_at_once():
    x = torch.ones(1000)
    with finegrad.track() as log:
        a = x + 1
        b = torch.cat([a, a])
        del a
        b.sum()
    assert log.peak_bytes == 4 * (1000 + 1000 + 2000)


def test_time_by_module_includes_the_modules_within():
    model, x = transformer()
    times = tracked_like_untracked(model, lambda: model(x).sum())._report().module_times
    for phase in (0, 1):
        assert 0 < times["layers.0.linear1"][phase] < times["layers.0"][phase] < times[""][phase]
        assert times["layers"][phase] == times["layers.0"][phase] + times["layers.1"][phase]


@pytest.mark.parametrize(("training", "modes"), [(True, ["read", "write"]), (False, ["read"])])
def test_batch_norm_writes_its_statistics_only_in_training(training, modes):
    model = nn.BatchNorm1d(3).train(training)
    with finegrad.track(model) as log:
        model(torch.randn(4, 3))
    assert [access.mode for access in named(log, "running_mean").accesses] == modes


def test_a_resized_output_has_its_new_size():
    with finegrad.track() as log:
        torch.add(torch.ones(5), 1, out=torch.empty(0))
    assert (named(log, "empty").shape, named(log, "empty").nbytes) == ((5,), 20)


def test_a_gradient_has_the_shape_of_its_parameter():
    model, x = transformer()
    log = tracked_like_untracked(model, lambda: model(x).square().sum())
    for path, parameter in model.named_parameters():
        assert named(log, f"{path}.grad").shape == parameter.shape


def test_a_block_that_cannot_begin_leaves_tracking_usable():
    class Unlisted(nn.Module):
        def named_parameters(self, *_):
            raise KeyError("unlisted")

    with pytest.raises(KeyError, match="unlisted"):
        finegrad.track(Unlisted()).__enter__()
    with finegrad.track() as log:
        torch.ones(2)
    assert only(log.tensors).op == "ones"


def test_a_sparse_gradient_is_recorded_by_its_parts():
    model = nn.Embedding(10, 4, sparse=True)
    log = tracked_like_untracked(model, lambda: model(torch.tensor([1, 3])).square().sum())
    assert sorted(t.dtype for t in log.tensors if t.name == "weight.grad") == ["float32", "int64"]


def test_the_weights_of_a_lazy_module_are_named():
    model = nn.Sequential(nn.LazyLinear(3))
    with finegrad.track(model) as log:
        model(torch.ones(2, 5)).sum().backward()
    assert (named(log, "0.weight").kind, named(log, "0.weight").nbytes) == ("parameter", 60)


def test_past_the_cap_recording_stops_with_a_warning():
    x = torch.zeros(3, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="cap of 100 events"):
        with finegrad.track(max_events=100) as log:
            sum(x.sin() for _ in range(200)).sum().backward()
    assert 90 < log._report().events <= 100 and log._report().truncated
    torch.testing.assert_close(x.grad, 200 * x.detach().cos())


def test_other_threads_are_not_recorded():
    with finegrad.track() as log:
        thread = threading.Thread(target=lambda: torch.ones(7).exp())
        thread.start()
        thread.join()
    assert log.tensors == []


def test_the_log_keeps_nothing_alive_and_its_records_outlive_it():
    model, x, _ = defining()
    with finegrad.track(model) as log:
        model(x).sum().backward()
    gone = [weakref.ref(each) for each in (model, model.linear1.weight, x.untyped_storage())]
    del model, x
    assert [reference() for reference in gone] == [None] * 3
    record = log.tensors[0]
    del log
    gc.collect()
    assert record.name == "linear1.weight"


def test_misuse_is_refused_and_leaves_tracking_usable():
    with pytest.raises(TypeError, match="expected an nn.Module"):
        finegrad.track(print)
    with pytest.raises(ValueError, match="max_events must be"):
        finegrad.track(max_events=0).__enter__()
    with pytest.raises(TypeError, match="max_events to be an int"):
        finegrad.track(max_events=1e6)
    with pytest.raises(RuntimeError, match="outside any finegrad.jit"):
        finegrad.jit(lambda: finegrad.track().__enter__())()
    with pytest.raises(RuntimeError, match="nothing was recorded"):
        finegrad.track().tensors
    with finegrad.track() as log:
        with pytest.raises(RuntimeError, match="one log"):
            finegrad.track().__enter__()
        torch.ones(2)
        assert only(log.tensors).op == "ones"
    with pytest.raises(RuntimeError, match="one block"):
        log.__enter__()
