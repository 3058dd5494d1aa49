"""A body may use autograd itself."""

import torch
from torch import nn

import finegrad

from .scenario import ROUNDS, attempt, eager, grads, leaf, like_pytorch, same_gradients


def slope_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def of_a_view(x):
    head = x[:2]
    return slope_of(head.sin() * x[1:3], head)


def across_half_precision(x):
    y = x * 2
    z = y.sin()
    return slope_of(z.half().float() * y + z, y)


def of_a_view_across_half_precision(x):
    head = x[:2]
    z = head.sin() * x[1:3]
    return slope_of(z.half().float() * head + z, head) * slope_of(z, head)


def under_autocast(x):
    y = x * 2
    z = y.sin()
    with torch.autocast("cpu"):
        return slope_of(z * y, y)


def jacobian(**options):
    def f(x):
        return torch.autograd.functional.jacobian(
            lambda v: (v.sin() * v[0]).half().float(), x, create_graph=True, **options
        )

    return same_gradients(f)


def of_unused(x):
    other = torch.ones(2, requires_grad=True)
    assert attempt(slope_of, x * 2, other) is RuntimeError
    assert torch.autograd.grad(x.sum(), other, allow_unused=True) == (None,)
    return torch.autograd.grad(x.sum(), other, materialize_grads=True)[0].sum() + x


test_grad_of_an_argument = same_gradients(lambda x: slope_of(x.sin() * x, x))
test_grad_of_a_view = same_gradients(of_a_view)
test_grad_across_a_part_that_pytorch_ran = same_gradients(across_half_precision)
test_grad_of_a_view_across_such_a_part = same_gradients(of_a_view_across_half_precision)
test_grad_in_a_mode_that_only_pytorch_has = same_gradients(under_autocast)
test_a_jacobian_across_such_a_part = jacobian()
test_a_vectorised_jacobian = jacobian(vectorize=True)
test_grad_of_an_unused_tensor = same_gradients(of_unused)
test_functional_jacobian = same_gradients(
    lambda x: torch.autograd.functional.jacobian(lambda v: v.sin() * v[0], x * 2, create_graph=True)
)


def test_grad_of_an_argument_stays_on_the_tape():
    f = eager(lambda x: type(slope_of(x.sin(), x)) is torch.Tensor)
    assert not f(leaf())
    assert not finegrad.explain(f).fallbacks


@like_pytorch
def test_grad_follows_the_history_of_another_argument(jit):
    f = jit(lambda x, y: slope_of(x * y, x))
    for related in [False] * ROUNDS + [True] * ROUNDS:
        x = leaf()
        yield grads(f(x, x.exp() if related else leaf()) * x, x)


@like_pytorch
def test_an_argument_made_to_require_a_gradient(jit):
    f = jit(lambda x: slope_of(x.requires_grad_().sin(), x))
    for _ in range(ROUNDS):
        x = torch.randn(4)
        yield grads(f(x), x), x


@like_pytorch
def test_a_training_loop(jit):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)

    @jit
    def train(batches):
        for batch in batches:
            optimizer.zero_grad()
            loss = net(batch).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        return loss.item()

    for _ in range(ROUNDS):
        yield train(torch.randn(3, 5, 3)), list(net.parameters()), net[0].weight.grad


@like_pytorch
def test_descent_on_an_inner_leaf(jit):
    @jit
    def f(target):
        x = torch.zeros(4, requires_grad=True)
        for _ in range(3):
            x.grad = None
            (x - target).square().sum().backward()
            with torch.no_grad():
                x -= 0.1 * x.grad
        return x

    for _ in range(ROUNDS):
        x = f(torch.randn(4))
        yield x, x.grad, x.is_leaf


@like_pytorch
def test_hooks_and_retained_gradients(jit):
    seen = []

    @jit
    def f(x):
        y = x * 2
        z = y.sin()
        y.retain_grad()
        z.register_hook(seen.append)
        z.register_hook(lambda grad: grad * 100).remove()
        x.register_hook(lambda grad: grad.clamp(-1, 1))
        return y, (z * y).sum()

    for _ in range(ROUNDS):
        x = leaf()
        y, loss = f(x)
        (loss + x.sum()).backward()
        yield x.grad, y.grad, seen, type(seen[-1])


@like_pytorch
def test_what_a_tensor_says_of_its_history(jit):
    @jit
    def f(x):
        tensors = x, x[0], x * 2, x.detach(), x.data.requires_grad_(), torch.ones(1)
        return [t.is_leaf for t in tensors], [t.grad_fn is None for t in tensors]

    for computed in [False] * ROUNDS + [True]:
        yield f(leaf() * 1 if computed else leaf())


@like_pytorch
def test_misuse_raises_as_in_pytorch(jit):
    def twice(x):
        y = torch.ones(2, requires_grad=True).exp().sum()
        y.backward()
        y.backward()

    for f in (
        twice,
        lambda x: (x * 2).backward(),
        lambda x: x.detach().sum().backward(),
        lambda x: (x * 2).requires_grad_(False),
        lambda x: x.long().requires_grad_(),
        lambda x: x.detach().register_hook(print),
        lambda x: torch.autograd.grad(x * 2, x, torch.ones(3)),
    ):
        yield attempt(jit(f), leaf())


@like_pytorch
def test_new_data_for_a_parameter(jit):
    w = nn.Parameter(torch.ones(4))

    @jit
    def f(x):
        w.data = w.data * 2 + x.data
        return w * x

    for _ in range(ROUNDS):
        x = leaf()
        yield grads(f(x), x, w), w
