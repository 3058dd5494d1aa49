"""Inside a decorated function the log is of finegrad's own tensors, eager or replayed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from track_models import (
    BATCH,
    HIDDEN,
    OUTPUT,
    activations,
    backward_reads,
    backward_start,
    defining,
    gradients,
    named,
    only,
    tracked_like_untracked,
)

import finegrad


def warm(model, step, calls=4):
    for _ in range(calls):
        gradients(model, step)


@pytest.fixture(params=["eager", "replay"])
def mode(request):
    return request.param


@pytest.fixture
def log(mode):
    model, x, y = defining()
    loss = finegrad.jit(lambda x, y: F.mse_loss(model(x), y), replay=mode == "replay")
    warm(model, lambda: loss(x, y))
    log = tracked_like_untracked(model, lambda: loss(x, y))
    assert finegrad.explain(loss).mode == mode
    return log


def test_a_tensor_that_backward_does_not_need_is_freed_in_forward(log):
    p, _ = activations(log, (BATCH, HIDDEN))
    assert (p.module, p.saved, p.idle_ns) == ("linear1", False, None)
    assert p.freed < backward_start(log)


def test_a_saved_tensor_is_read_by_the_backward_of_the_ops_around_it(log):
    _, q = activations(log, (BATCH, HIDDEN))
    assert q.module == "relu" and "relu" in q.op
    assert q.saved_by[-1].module == "linear2"
    reads = backward_reads(q)
    assert [read.module for read in reads] == ["linear2", "relu"]
    assert 0 < q.idle_ns <= reads[0].start - q.finished
    assert reads[1].end <= q.freed


def test_the_loss_saves_the_output(log, mode):
    r = only(t for t in activations(log, (BATCH, OUTPUT)) if t.saved)
    assert r.module == "linear2"
    assert ("mse_loss" if mode == "eager" else "sub") in r.saved_by[0].op


def test_a_tensor_has_one_record_on_both_sides_of_the_call(log):
    assert [t.shape for t in log.tensors if t.kind == "input"] == [(BATCH, 20), (BATCH, OUTPUT)]
    assert named(log, "linear2.weight").saved
    gradient = named(log, "linear1.weight.grad")
    assert (gradient.shape, gradient.freed) == ((HIDDEN, 20), None)
    assert gradient.accesses[0][::3] == ("backward", "write")


def test_all_that_the_step_made_is_freed_but_its_results(log):
    alive = [t for t in log.tensors if t.freed is None and t.op]
    assert sorted(t.kind for t in alive) == ["activation"] + ["gradient"] * 4


def test_tracking_from_the_first_call_does_not_prevent_replay():
    model, x, _ = defining()
    fast = finegrad.jit(model, replay=True)
    with finegrad.track(fast) as log:
        warm(model, lambda: fast(x).sum())
    assert finegrad.explain(fast).mode == "replay"
    kept = [t for t in log.tensors if t.module == "relu" and t.kind == "activation" and t.saved]
    assert len(kept) == 4 and all(backward_reads(t) and t.freed for t in kept)


def test_modules_are_found_inside_a_body_without_spoiling_its_census():
    model, x, _ = defining()
    fast = finegrad.jit(lambda x: model(x).sum(), replay=True)
    with finegrad.track() as log:
        warm(model, lambda: fast(x), calls=3)
    assert finegrad.explain(fast).mode == "replay"
    assert named(log, "Defining.relu:relu").saved


def test_a_result_is_read_outside_and_freed_when_both_sides_let_go():
    x = torch.randn(5, requires_grad=True)
    with finegrad.track() as log:
        finegrad.jit(lambda x: x.exp())(x).sin().sum().backward()
    y = named(log, "exp")
    assert [save.op for save in y.saved_by] == ["exp", "sin"]
    assert [read.op for read in backward_reads(y)] == ["SinBackward0", "exp_backward"]
    assert y.freed is not None


def test_an_op_that_pytorch_runs_for_a_body_is_one_op(mode):
    model, x = nn.Sequential(nn.Conv3d(2, 3, 2), nn.Tanh()), torch.randn(1, 2, 3, 3, 3)
    fast = finegrad.jit(model, replay=mode == "replay")
    warm(model, lambda: fast(x).sum())
    log = tracked_like_untracked(model, lambda: fast(x).sum())
    assert finegrad.explain(fast).fallbacks
    assert "conv3d" in only(t for t in activations(log, (1, 3, 2, 2, 2)) if t.module == "0").op
    assert "conv3d" in only(backward_reads(named(log, "0.weight"))).op


def test_a_dag_net_is_one_op_outside_a_body_too():
    net = finegrad.DagNet(2, 1, [(0, 2), (1, 2), (2, 3)])
    x = torch.randn(5, 2)
    log = tracked_like_untracked(net, lambda: net(x).square().sum())
    assert only(activations(log, (5, 1))[:1]).op == "dag_net"
    assert named(log, "weight.grad").op == "dag_net_backward"


def test_split_passes_read_what_their_forward_saved():
    model, x, y = defining()
    passes = finegrad.split(model)
    with finegrad.track(model) as log:
        _, saved = passes.forward(x.requires_grad_())
        passes.backward_input(saved, y)
        passes.backward_weight(saved)
    q = named(log, "relu:relu")
    assert {read.module for read in backward_reads(q)} == {"relu", "linear2"}
    assert backward_reads(q)[-1].end <= q.freed


def test_a_tensor_can_be_named_inside_a_body():
    x = torch.randn(5, requires_grad=True)
    with finegrad.track() as log:
        finegrad.jit(lambda x: log.name(log.name(x, "x").tanh(), "hidden").sum())(x).backward()
    assert (named(log, "hidden").op, named(log, "x").kind) == ("tanh", "input")


def test_the_turns_of_a_replayed_loop_are_batched_into_few_tensors():
    weight = nn.Linear(8, 8)
    fast = finegrad.jit(lambda x: torch.stack([weight(row).tanh() for row in x]).square().sum())
    x = torch.randn(50, 8)
    warm(weight, lambda: fast(x))
    log = tracked_like_untracked(weight, lambda: fast(x))
    assert len(log.tensors) < 25
    assert any(t.saved and t.nbytes == 50 * 8 * 4 and backward_reads(t) for t in log.tensors)


def test_writes_in_place_and_leaves_made_in_a_body_are_followed():
    def body(x):
        out = torch.zeros(3, 2)
        for i in range(3):
            out[i] = x * i
        leaf = out.detach().exp().requires_grad_()
        return out.sum() + torch.autograd.grad(leaf.square().sum(), leaf)[0].sum()

    x = torch.ones(2, requires_grad=True)
    with finegrad.track() as log:
        finegrad.jit(body)(x).backward()
    assert [a.op for a in named(log, "zeros").accesses if a.mode == "write"] == ["zeros"] + [
        "assign"
    ] * 3
    leaf = named(log, "exp")
    assert only(backward_reads(leaf)).end <= leaf.freed
