"""After `h.data = other`, backward reads what it would without tracking or offloading."""

import contextlib
import weakref

import pytest
import torch
from offloaded_steps import assert_identical, chain, tightest_plan
from track_models import gradients

import finegrad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        result = h * h
        ctx.save_for_backward(h, result)
        return result

    @staticmethod
    def backward(ctx, seed):
        h, result = ctx.saved_tensors
        return seed * (h + result)


def with_result(op):
    return lambda h: (op(h),) * 2


def of_view(h):
    view = h[1:]
    return view, view.sin()


def constant(h):
    mask = torch.full_like(h, 0.5)
    return mask, mask * h


def output_then_input(h):
    output = h.exp()
    return output, output.sin()


# Each gives the tensor whose data is to be replaced, and what the step goes on with.
SAVES = {
    "input": lambda h: (h, h.sin()),
    "output": with_result(torch.exp),
    "output in place": with_result(torch.Tensor.exp_),
    "output, then input": output_then_input,
    "view": of_view,
    "constant": constant,
    "input of a function": lambda h: (h, Square.apply(h)),
    "output of a function": with_result(Square.apply),
}


@pytest.fixture(params=["track", "plan", "plan within track"])
def watcher(request):
    model, x = chain()
    plan = tightest_plan(model, lambda: model(x).sum())

    @contextlib.contextmanager
    def block():
        with contextlib.ExitStack() as stack:
            if "track" in request.param:
                stack.enter_context(finegrad.track())
            if "plan" in request.param:
                stack.enter_context(plan)
            yield

    return block


@pytest.mark.parametrize("survives", [True, False], ids=["alive", "dead"])
@pytest.mark.parametrize("save", SAVES)
def test_gradients_are_pytorchs(watcher, save, survives):
    model, x = chain()
    held = []

    def step():
        target, h = SAVES[save](model[0](x))
        h = h + 0
        # The second may be given the address that the saved data had before it was moved out.
        target.data = target.data * 2
        loss = model[1:](h).sum()
        target.data = target.data + 1
        held.append(target if survives else None)
        return loss

    assert_identical(gradients(model, step, watcher())[0], gradients(model, step)[0])


def test_it_may_come_after_the_block(watcher):
    x = torch.ones(3, requires_grad=True)
    with watcher():
        h = x * 2
        loss = h.sin().sum()
    h.data = torch.zeros(3)
    loss.backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("target", ["leaf", "computed", "constant", "output"])
def test_it_may_come_between_two_derivatives(watcher, target):
    def second_derivative():
        leaf, constant = torch.tensor([0.5, 1.0], requires_grad=True), torch.tensor([2.0, 3.0])
        computed = leaf * 3
        output = (computed.sin() * leaf.cos() * constant).exp()
        (slope,) = torch.autograd.grad(output.sum(), leaf, create_graph=True)
        locals()[target].data = torch.tensor([0.25, 0.75])
        return torch.autograd.grad(slope.square().sum(), leaf)

    with watcher():
        found = second_derivative()
    assert_identical(found, second_derivative())


def test_it_is_an_error_where_pytorchs_choice_cannot_be_told(watcher):
    with watcher():
        base = torch.ones(3, requires_grad=True) * 2
        view = base[1:].exp_()
        view.data = torch.zeros(2)
        with pytest.raises(RuntimeError, match=r"`\.data` of .* was replaced"):
            base.sum().backward()


def test_following_a_tensor_keeps_neither_it_nor_its_graph_alive(watcher):
    with watcher():
        h = torch.ones(3, requires_grad=True).exp()
        memory = weakref.ref(h.untyped_storage())
        h.data = torch.zeros(3)
        del h
        assert memory() is None
