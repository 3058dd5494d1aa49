"""`torch.autograd.Function` behaves as in PyTorch on native tensors."""

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx, once_differentiable

import finegrad

from .scenario import ROUNDS, attempt, eager, grads, leaf, like_pytorch, same_gradients


def function(forward, backward, **more):
    members = {"forward": forward, "backward": backward, **more}
    return type("Custom", (Function,), {name: staticmethod(f) for name, f in members.items()})


def second_order(apply):
    def scenario(jit):
        f = jit(lambda x: apply(x * 2) * x)
        for _ in range(ROUNDS):
            x = leaf()
            _, (slope,) = grads(f(x), x, create_graph=True)
            yield slope, attempt(lambda: slope.sum().backward()), x.grad

    return like_pytorch(scenario)


class Scale(Function):
    @staticmethod
    def forward(ctx, x, factor, w):
        ctx.save_for_backward(x, None)
        ctx.w, ctx.parts, ctx.factor = w, [x.sin(), 3], factor
        return x * w * factor

    @staticmethod
    def backward(ctx, grad):
        x, nothing = ctx.saved_tensors
        assert nothing is None
        assert x.requires_grad
        grad *= ctx.factor
        for_w = grad * x * ctx.parts[0] * ctx.parts[1] if ctx.needs_input_grad[2] else None
        return grad * ctx.w, None, for_w


test_values_kept_on_the_context = same_gradients(
    lambda x, w: Scale.apply(x, 2.0, w) * 1 + Scale.apply(w, 3, x.detach()) * 1, (4,), (4,)
)


def test_a_custom_function_runs_natively():
    f = eager(lambda x: Scale.apply(x, 2.0, x))
    f(leaf())
    assert not finegrad.explain(f).fallbacks


class Several(Function):
    @staticmethod
    def forward(ctx, x, materialize):
        ctx.set_materialize_grads(materialize)
        frozen = x * 5
        ctx.mark_non_differentiable(frozen)
        return x * 2, x * 3, frozen, x.argmax(), "label", x

    @staticmethod
    def backward(ctx, first, second, frozen, index, label, same):
        return first * (7 if second is None else second + 1) + (label is None), None


@like_pytorch
def test_several_outputs(jit):
    f = jit(Several.apply)
    for materialize in [True] * ROUNDS + [False]:
        x = leaf()
        outputs = f(x, materialize)
        yield outputs, outputs[-1] is x, grads(outputs[0], x)


def exp_in_place(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x.exp_())
    return x


def save_exp(ctx, x):
    ctx.save_for_backward(y := x.exp())
    return y


def times_saved(ctx, grad):
    return grad * ctx.saved_tensors[0]


test_a_saved_output_has_history = second_order(function(save_exp, times_saved).apply)
test_a_written_input_has_history = second_order(function(exp_in_place, times_saved).apply)
test_once_differentiable = second_order(function(save_exp, once_differentiable(times_saved)).apply)
test_setup_context = second_order(
    function(
        lambda x, power=2: x**power,
        lambda ctx, grad: (grad * 2 * ctx.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    ).apply
)


@like_pytorch
def test_a_written_argument_gets_the_functions_history(jit):
    f = jit(function(exp_in_place, times_saved).apply)
    for _ in range(ROUNDS):
        x = leaf()
        y = x * 1
        yield f(y) is y, grads(y, x)


class KeepsGraph(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            result = inner.sin() * inner
        assert not torch.is_grad_enabled()
        ctx.save_for_backward(inner, result)
        return result.detach()

    @staticmethod
    def backward(ctx, grad):
        inner, result = ctx.saved_tensors
        return torch.autograd.grad(result, inner, grad)


def recompute(ctx, grad):
    (x,) = ctx.saved_tensors
    with torch.enable_grad():
        return torch.autograd.grad(x.cos(), x, grad)


def save_input(ctx, x):
    ctx.save_for_backward(x)
    return x.cos()


Recompute = function(save_input, recompute)
ToHalf = function(lambda ctx, x: x.half(), lambda ctx, grad: grad * 3)
HalfGradient = function(lambda ctx, x: x * 1, lambda ctx, grad: grad.half() * 3)
ThroughNumpy = function(
    lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2),
    lambda ctx, grad: torch.as_tensor(grad.numpy() * 5),
)

test_a_graph_kept_by_forward = same_gradients(lambda x: KeepsGraph.apply(x * 2) * x)
test_a_backward_that_differentiates = same_gradients(lambda x: Recompute.apply(x * 2) * x)
test_half_precision_ends = same_gradients(lambda x: ToHalf.apply(ToHalf.apply(x * 2)).float() * x)
test_a_gradient_of_another_dtype = same_gradients(lambda x: HalfGradient.apply(x * 2) + x)
test_numpy_in_both_directions = same_gradients(lambda x: ThroughNumpy.apply(x * 2) * x)


@like_pytorch
def test_a_faulty_backward_raises_as_in_pytorch(jit):
    for backward in (
        lambda ctx, grad: grad,
        lambda ctx, grad: (grad, grad),
        lambda ctx, grad: (grad[:2], None),
        lambda ctx, grad: (1.0, None),
        lambda ctx, grad: (grad, None, None),
    ):
        x = leaf()
        yield attempt(grads, jit(function(lambda ctx, x, n: x * n, backward).apply)(x, 2), x)


@like_pytorch
def test_what_backward_stores_is_a_torch_tensor(jit):
    seen, total = [], torch.zeros(4)

    def backward(ctx, grad):
        seen.append(grad * 2)
        total.add_(grad)
        return grad

    f = jit(function(lambda ctx, x: x * 1, backward).apply)
    for _ in range(ROUNDS):
        x = leaf()
        yield grads(f(x), x), seen, type(seen[-1]), total, total._version


class Flat(Function):
    @staticmethod
    def forward(x, slope=0.25):
        return x + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


scale, flat = Scale.apply, Flat.apply

test_an_alias_of_apply_keeps_the_custom_backward = same_gradients(
    lambda x, w: scale(x * 2, 2.0, w) + flat(x * w), (4,), (4,)
)
test_apply_binds_keywords_and_defaults = same_gradients(
    lambda x: flat(x * 2, slope=5.0) * Flat.apply(x * x) + Flat.apply(x=x * 3)
)


def test_an_alias_of_apply_replays():
    f = finegrad.jit(lambda x: flat(x * 2) * x)
    for _ in range(ROUNDS):
        f(leaf())
    assert finegrad.explain(f).mode == "replay"


@pytest.mark.skipif(
    not hasattr(FunctionCtx, "set_output_grad_dtype"), reason="this PyTorch lacks the method"
)
def test_backward_gets_the_dtype_that_forward_asks_for():
    seen = []

    def forward(ctx, x):
        ctx.set_output_grad_dtype(torch.float64)
        return x * 2

    def backward(ctx, grad):
        seen.append(grad.dtype)
        return grad * 5

    custom = function(forward, backward)
    f = finegrad.jit(lambda x: custom.apply(x + 1) * 3)
    for _ in range(ROUNDS):
        x = leaf()
        f(x).sum().backward()
        assert x.grad.tolist() == [15] * 4
    assert seen == [torch.float64] * ROUNDS
