"""What a plan chooses, and that no step under it gives other results."""

import contextlib
import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from offloaded_steps import (
    DEPTH,
    LAYER_BYTES,
    WIDTH,
    assert_identical,
    chain,
    least_budget,
    log_of,
    moved_with_equal_gradients,
    tightest_plan,
)
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from track_models import conv_net, gradients, transformer

import finegrad

pytestmark = pytest.mark.filterwarnings("error:offload")


def recurrent():
    torch.manual_seed(0)
    return nn.GRU(8, 16, 2), torch.randn(6, 3, 8)


def loss_of(model, x):
    return model(x)[0].square().sum()


def chain_and_plan():
    model, x = chain()
    return model, x, tightest_plan(model, lambda: model(x).sum())


def watch_outputs(model):
    """Weak references to the storages of the activations that the chain saves."""
    storages = []
    for layer in model[1::2]:
        layer.register_forward_hook(
            lambda _, __, y: storages.append(weakref.ref(y.untyped_storage()))
        )
    return storages


@pytest.mark.parametrize("make", [chain, transformer, conv_net, recurrent])
def test_gradients_are_identical_at_the_least_budget(make):
    model, x = make()
    plan = tightest_plan(model, lambda: loss_of(model, x))
    for _ in range(2):
        moved = moved_with_equal_gradients(plan, model, lambda: loss_of(model, x))
        assert 0 < moved <= sum(t.nbytes for t in plan.tensors)


@pytest.mark.parametrize("make", [chain, transformer, conv_net, recurrent])
def test_a_tracker_finds_the_budget_kept(make):
    model, x = make()
    log = log_of(model, lambda: loss_of(model, x))
    least, whole = least_budget(log), log.offload(float("inf")).peak_bytes
    for budget in (least, (least + whole) // 2):
        with log.offload(budget):
            under_plan = log_of(model, lambda: loss_of(model, x))
        assert under_plan.offload(float("inf")).peak_bytes <= budget < whole
        assert sum(t.saved for t in under_plan.tensors) == sum(t.saved for t in log.tensors)


def test_those_idle_longest_are_chosen_and_really_freed():
    model, x = chain()
    plan = log_of(model, lambda: model(x).sum()).offload(8 * LAYER_BYTES + 100)
    assert sorted(int(t.module) for t in plan.tensors) == [1, 3, 5, 7, 9]
    storages = watch_outputs(model)
    with plan:
        loss = model(x).sum()
    assert [storage() is None for storage in storages] == [True] * 5 + [False] * (DEPTH - 5)
    loss.backward()


def test_a_budget_that_is_already_met_moves_nothing():
    model, x = chain()
    plan = log_of(model, lambda: model(x).sum()).offload(10**30)
    assert plan.tensors == []
    assert moved_with_equal_gradients(plan, model, lambda: model(x).sum()) == 0


def test_a_budget_below_one_is_a_share_of_the_peak():
    model, x = chain()
    log = log_of(model, lambda: model(x).sum())
    whole = log.offload(float("inf")).peak_bytes
    assert whole / 2 - LAYER_BYTES < log.offload(0.5).peak_bytes <= whole / 2
    assert log.offload(1.0).peak_bytes == whole


def test_the_least_budget_is_the_least():
    model, x = chain()
    log = log_of(model, lambda: model(x).sum())
    least = least_budget(log)
    assert log.offload(least).peak_bytes == least <= 3 * LAYER_BYTES + 8
    for budget in (least - 1, 1, -1):
        with pytest.raises(ValueError, match=f"possible is {least} bytes"):
            log.offload(budget)


@pytest.mark.parametrize("budget", ["1GB", None, True, float("nan")])
def test_a_budget_that_is_no_number_is_refused(budget):
    model, x = chain()
    with pytest.raises((TypeError, ValueError), match="expected a number of bytes"):
        log_of(model, lambda: model(x).sum()).offload(budget)


def test_a_log_of_part_of_a_step_is_refused():
    model, x = chain()
    with finegrad.track(model) as forward_only:
        model(x)
    with pytest.raises(ValueError, match="no backward pass"):
        forward_only.offload(0.5)
    with pytest.warns(RuntimeWarning), finegrad.track(model, max_events=50) as cut:
        model(x).sum().backward()
    with pytest.raises(ValueError, match="stopped at its cap"):
        cut.offload(0.5)


def test_parameters_and_inputs_never_move():
    model, x, plan = chain_and_plan()
    assert {t.kind for t in plan.tensors} == {"activation"}
    model[2].requires_grad_(False)
    addresses = [p.data_ptr() for p in model.parameters()]
    # In a step unlike the tracked one, parameters are saved where activations were.
    moved = moved_with_equal_gradients(plan, model, lambda: model(x * model[0].bias).sum())
    assert moved <= (DEPTH + 1) * LAYER_BYTES
    assert addresses == [p.data_ptr() for p in model.parameters()]


def test_a_storage_moves_once_however_many_views_are_saved():
    model, x = chain()

    def step():
        h = model[0](x)
        total = (
            (h[:, :8] * h[:, 8:16]).sum() + h.t()[1:].sin().sum() + h[3].expand(5, -1).cos().sum()
        )
        del h
        return total + model(x).sum()

    plan = tightest_plan(model, step)
    assert [t.op for t in plan.tensors].count("addmm") == 1
    assert moved_with_equal_gradients(plan, model, step) == sum(t.nbytes for t in plan.tensors)


def test_what_the_program_still_holds_is_not_counted_on():
    model, x = chain()
    kept = []
    model[1].register_forward_hook(lambda _, __, y: kept.append(y))
    model[3].register_forward_hook(lambda _, __, y: kept.append(y.detach().numpy()))
    model[5].register_forward_hook(lambda _, __, y: kept.append(y.untyped_storage()))
    plan = tightest_plan(model, lambda: model(x).sum())
    assert min(int(t.module) for t in plan.tensors) == 7


def _unusual_views(h):
    z = torch.view_as_complex(h.view(-1, 2) * 1)
    negated = z.conj().imag
    low = h.bfloat16()
    return (z.conj() * z.flip(0)).real.sum() + negated.sin().sum() + (low * low.flip(0)).sum()


def _twice_backward(model, x):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    return loss


def _penalty(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()


def _autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).sum()


def _hooked(model, x):
    h = model[:8](x)
    with saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        h = model[8:12](h)
    return model[12:](h).sum()


def _written_unseen(model, x):
    """PyTorch's backward reads what was written last, if no version counter saw the write."""
    h = model[:2](x)
    loss = model[2:](h).sum()
    h.data.mul_(2)
    return loss


def _checkpointed(model, x, **options):
    return model[16:](checkpoint(model[8:16], model[:8](x), **options)).sum()


OTHER_STEPS = {
    "more rows": lambda model, x: model(x.repeat(3, 1)).sum(),
    "fewer rows": lambda model, x: model(x[:5]).sum(),
    "no rows": lambda model, x: model(x[:0]).sum(),
    "deeper": lambda model, x: model(model(model(x))).sum(),
    "shallower": lambda model, x: model[:5](x).sum(),
    "another order": lambda model, x: model[:12](model[12:](x).exp()).sum(),
    "an unused branch": lambda model, x: (model(x), model(-x))[1].sum(),
    "unusual views": lambda model, x: _unusual_views(model[:2](x)) + model(x).sum(),
    "sparse": lambda model, x: model(torch.sparse.mm(x.to_sparse(), model[0].weight)).sum(),
    "two backwards": _twice_backward,
    "a gradient penalty": _penalty,
    "autocast": _autocast,
    "hooks within": _hooked,
    "an unseen write": _written_unseen,
    "a checkpoint": lambda model, x: _checkpointed(model, x, use_reentrant=False),
    "a reentrant checkpoint": lambda model, x: _checkpointed(model, x, use_reentrant=True),
    "torch.func": lambda model, x: model(torch.func.grad(lambda v: v.sin().sum())(x)).sum(),
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_a_step_that_differs_from_the_tracked_one_is_right(name):
    model, x, plan = chain_and_plan()
    moved_with_equal_gradients(plan, model, lambda: OTHER_STEPS[name](model, x))


# A penalty's first backward brings every tensor back for good, so no budget is below its peak.
@pytest.mark.parametrize(
    "name", sorted(OTHER_STEPS.keys() - {"no rows", "shallower", "a gradient penalty"})
)
def test_each_such_step_is_right_under_its_own_plan(name):
    model, x = chain()
    step = lambda: OTHER_STEPS[name](model, x)
    assert moved_with_equal_gradients(tightest_plan(model, step), model, step) > 0


def test_a_larger_batch_moves_more():
    model, x = chain()
    plan = log_of(model, lambda: model(x).sum()).offload(0.9)
    moved = moved_with_equal_gradients(plan, model, lambda: model(x.repeat(2, 1)).sum())
    assert moved >= 2 * DEPTH * LAYER_BYTES - plan.peak_bytes


def test_one_block_may_hold_a_training_loop():
    model, x, plan = chain_and_plan()

    def trained(model, context):
        optimizer = torch.optim.Adam(model.parameters())
        with context:
            for _ in range(4):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
        return list(model.parameters())

    assert_identical(trained(copy.deepcopy(model), plan), trained(model, contextlib.nullcontext()))
    assert plan.moved_bytes == 4 * sum(t.nbytes for t in plan.tensors)


def test_backward_may_outlast_the_block_and_the_plan():
    model, x, plan = chain_and_plan()
    with plan:
        loss = model(x).sum()
    del plan
    assert_identical(gradients(model, lambda: loss)[0], gradients(model, lambda: model(x).sum())[0])


def test_threads_may_share_a_plan():
    model, x, plan = chain_and_plan()
    found = []

    def work():
        for _ in range(10):
            with plan:
                found.append(torch.autograd.grad(model(x).sum(), model[0].weight))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(found, 30 * [torch.autograd.grad(model(x).sum(), model[0].weight)])


def test_a_thread_that_leaves_a_plan_does_not_disturb_one_that_stays():
    _, _, plan = chain_and_plan()
    before = torch.autograd.graph.disable_saved_tensors_hooks
    with ThreadPoolExecutor(1) as other:
        other.submit(plan.__enter__).result()
        with plan:
            other.submit(plan.__exit__).result()
            assert torch.func.grad(torch.sin)(torch.zeros(())) == 1
    assert torch.autograd.graph.disable_saved_tensors_hooks is before


@pytest.mark.parametrize("written", ["an activation", "a parameter"])
def test_a_write_to_a_saved_tensor_is_still_an_error(written):
    model, x, plan = chain_and_plan()
    with plan:
        h = model[:2](x)
        if written == "an activation":
            h.mul_(2)
        h = model[2:4](h)
        loss = model[4:](h).sum()
        if written == "a parameter":
            model[2].weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_decorated_function_runs_as_it_does_without_a_plan():
    model, x = chain()

    @finegrad.jit
    def rows(h):
        return torch.stack([h[i].tanh() * h[i - 1] for i in range(len(h))])

    step = lambda: model[12:](rows(model[:12](x))).sum()
    for _ in range(4):
        gradients(model, step)
    assert moved_with_equal_gradients(tightest_plan(model, step), model, step) > 0


def test_split_passes_give_the_same_gradients():
    model, x, plan = chain_and_plan()

    def halves():
        passes = finegrad.split(model)
        out, saved = passes.forward(x.clone().requires_grad_())
        return passes.backward_input(saved, out), passes.backward_weight(saved)

    with plan:
        found = halves()
    assert_identical(found, halves())


def test_tensors_move_between_compiled_blocks():
    model, x = chain()
    blocks = [torch.compile(model[i : i + 4], backend="aot_eager") for i in range(0, len(model), 4)]
    step = lambda: nn.Sequential(*blocks)(x).sum()
    gradients(model, step)
    assert moved_with_equal_gradients(tightest_plan(model, step), model, step) > 0


def test_hooks_that_were_set_first_keep_their_tensors():
    model, x, plan = chain_and_plan()
    with saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        with pytest.warns(RuntimeWarning, match="hooks are already set"):
            assert moved_with_equal_gradients(plan, model, lambda: model(x).sum()) == 0


def test_an_error_in_the_block_leaves_no_hooks():
    model, x, plan = chain_and_plan()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), plan, plan:
        model(x) @ torch.ones(WIDTH + 1, 1)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
