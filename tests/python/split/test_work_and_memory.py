"""Each half does its own work only, and `saved` holds what is still to be read."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import finegrad

from .checks import in_halves, leaf, mlp, planned


def program(passes, name):
    text = str(passes)
    return text[text.index(f"{name}(") :].split("\nbackward_")[0]


def test_the_programs_read_as_tensor_operations():
    passes = finegrad.split(nn.Linear(5, 3))
    assert "has not run yet" in str(passes)
    passes.forward(leaf(4, 5))
    assert str(passes).splitlines() == [
        "forward(input: float32[4, 5]):",
        "    t1 = input @ weight.T  # float32[4, 3]",
        "    t2 = t1 + bias  # float32[4, 3]",
        "    return t2",
        "backward_input(grad_out):",
        "    grad(input) = grad_out @ weight  # float32[4, 5]",
        "    return grad(input)",
        "backward_weight():",
        "    grad(bias) = grad_out.sum(0)  # float32[3]",
        "    grad(weight).T = input.T @ grad_out  # float32[3, 5]",
        "    return grad(weight), grad(bias)",
    ]


@pytest.mark.parametrize("needs_grad, products", [(True, (3, 3)), (False, (0, 5))])
def test_only_the_products_that_are_needed_run_and_each_once(needs_grad, products):
    passes = finegrad.split(mlp())
    passes.forward(torch.randn(4, 5, requires_grad=needs_grad))
    halves = ("backward_input", "backward_weight")
    assert tuple(program(passes, half).count("@") for half in halves) == products


def test_a_loop_is_shown_once_with_its_count():
    weight = leaf(4, 4)

    def recurrence(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(weight @ h + x)
        return h

    passes = finegrad.split(recurrence)
    passes.forward(leaf(300, 4))
    assert len(str(passes).splitlines()) < 25
    assert "t3 = tanh(t2)  # 300 times" in program(passes, "forward")
    assert "grad(weight) += " in program(passes, "backward_weight")


@pytest.mark.parametrize("split", [finegrad.split, planned])
def test_a_custom_backward_runs_once_and_not_for_printing(split):
    calls = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, g):
            calls.append(1)
            return tuple(g * other for other in reversed(ctx.saved_tensors))

    weight, x = leaf(3), leaf(3)
    passes = split(lambda x: Scale.apply(x, weight))
    for count in range(1, 7):
        _, saved = passes.forward(x)
        assert "Scale_backward(grad_out, x, weight)" in str(passes)
        gradients = in_halves(passes, saved, torch.ones(3))
        torch.testing.assert_close(gradients, ((weight,), {"weight": x}))
        assert len(calls) == count


def test_pytorchs_own_graph_is_halved_too():
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    module, x = module.bfloat16(), leaf(2, 2, 5, 5, dtype=torch.bfloat16)
    passes, flops = finegrad.split(module), []

    def count(step, *args):
        with FlopCounterMode(display=False) as counter:
            result = step(*args)
        flops.append(counter.get_total_flops())
        return result

    with torch.autocast("cpu"):
        out, saved = passes.forward(x)
    count(module, x)
    count(passes.backward_input, saved, torch.ones_like(out))
    count(passes.backward_weight, saved)
    assert flops[0] == flops[1] == flops[2] > 0
    assert "grad(0.weight), grad(0.bias) += Convolution" in program(passes, "backward_weight")


def test_a_checkpoint_is_recomputed_once():
    module, runs = mlp(), []
    module[0].register_forward_hook(lambda *_: runs.append(1))
    passes = finegrad.split(lambda x: checkpoint(module, x, use_reentrant=False))
    out, saved = passes.forward(leaf(4, 5))
    assert len(in_halves(passes, saved, out)[1]) == 6
    assert len(runs) == 2


def test_a_spent_saved_holds_no_weight():
    module = mlp()
    passes, weight = finegrad.split(module), weakref.ref(module[0].weight)
    out, saved = passes.forward(leaf(4, 5))
    passes.backward(saved, out)
    del module, passes
    gc.collect()
    assert weight() is None


def held(saved):
    return sorted((tensor.name, tensor.shape) for tensor in saved.tensors)


def test_saved_lists_what_is_left_to_read():
    passes = finegrad.split(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Sigmoid()))
    for _ in range(4):
        out, saved = passes.forward(leaf(4, 5))
        assert held(saved) == [
            ("saved by matmul", (4, 5)),
            ("saved by sigmoid", (4, 7)),
            ("saved by tanh", (4, 7)),
        ]
        assert saved.nbytes == 4 * (20 + 28 + 28)
        assert "saved by tanh: float32[4, 7], 112 bytes" in str(saved)
        passes.backward_input(saved, out)
        assert held(saved) == [("gradient for matmul", (4, 7)), ("saved by matmul", (4, 5))]
        passes.backward_weight(saved)
        assert (saved.tensors, saved.nbytes, str(saved)) == ([], 0, "Saved: spent")


def test_nothing_is_saved_for_a_gradient_that_is_not_needed():
    passes = finegrad.split(nn.Linear(5, 7).requires_grad_(False))
    assert passes.forward(leaf(4, 5))[1].nbytes == 0
    out, saved = passes.forward(torch.randn(4, 5))
    assert in_halves(passes, saved, out) == ((None,), {})


@pytest.mark.parametrize("in_pytorch", [False, True])
def test_a_tensor_is_freed_after_its_last_reader(in_pytorch):
    weight = leaf(6)
    passes = finegrad.split(lambda x, mask, y: (x * mask).sin() + (x + 1) * y + y * weight)
    for _ in range(3):
        x, mask, y = leaf(6), torch.randn(6), torch.randn(6)
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in (mask, y)]
        with torch.autocast("cpu", enabled=in_pytorch):
            out, saved = passes.forward(x, mask, y)
        del mask, y
        gc.collect()
        assert [ref() is not None for ref in memory] == [True, True]
        passes.backward_input(saved, out)
        assert [ref() is not None for ref in memory] == [False, not in_pytorch]
        passes.backward_weight(saved)
        assert [ref() is not None for ref in memory] == [False, False]


def test_a_replay_leaves_the_weights_products_to_the_second_half():
    passes = planned(mlp())
    for _ in range(6):
        out, saved = passes.forward(leaf(4, 5))
        passes.backward_input(saved, out)
        names = {tensor.name for tensor in saved.tensors}
        passes.backward_weight(saved)
    assert finegrad.explain(passes).mode == "replay"
    assert names == {"gradient for a replayed call", "saved by a replayed call"}


def test_explain_says_why_few_ops_are_not_replayed():
    passes = finegrad.split(mlp())
    for _ in range(4):
        passes.forward(leaf(4, 5))
    assert "many small ops" in finegrad.explain(passes).reason
