"""A view has a gradient of its own, however it was made."""

import pytest
import torch

import finegrad

from .scenario import ROUNDS, attempt, grads, leaf, like_pytorch, same_gradients


def slope_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def laplacian_on_a_grid(a, b):
    x, y = torch.meshgrid(a, b, indexing="ij")
    points = torch.cat([x.reshape(-1, 1), y.unsqueeze(-1).flatten(0, 1)], 1)
    u = (points @ torch.tensor([0.5, 2.0])).sin().view(x.shape) * x[0] + y.t()[1, 2] * x
    return slope_of(slope_of(u, x), x) + slope_of(slope_of(u, y), y)


def of_a_leaf_made_of_a_grid(a, b):
    x, _ = torch.meshgrid(a.detach(), b.detach(), indexing="ij")
    return slope_of((x.requires_grad_() * b).sin(), x) * a[0]


def of_a_grid_under_a_mask(a, b):
    x, y = torch.meshgrid(a, b, indexing="xy")
    return slope_of(x[x > y].sin().sum() * y, x)


def of_windows(x):
    windows = x.unfold(0, 3, 1)
    return slope_of((windows @ x[:3]).sin() * windows[1:, 0].sum(), windows)


def of_nested_expansions(x):
    wide = x.expand(3, 4)
    row = wide[1]
    wider = wide[1:].unsqueeze(0).expand(2, 2, 4)
    y = (wider * torch.arange(16.0).view(2, 2, 4)).sin().sum() * row.square().sum()
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(y, [wide, row, wider], None, True, True)]
    )


def of_a_deep_view(x):
    near = x[1][0][1][0][1:]
    far = near[0].view(1)
    y = far.sin() * near.sum() * x[1, 0, 1, 0, 1]
    return slope_of(y, far) * slope_of(y, near)


def after_a_recorded_write(x):
    y = x * 2
    head = y[:2]
    before = head.sin()
    y.mul_(3)
    return slope_of(head[1:] * head + before, head)


def of_a_view_that_descends(x):
    whole = x.detach().clone().requires_grad_()
    head = whole[:2]
    for _ in range(3):
        slope = slope_of(head.sin() * whole[1:3], head).detach()
        with torch.no_grad():
            head -= 0.1 * slope
    return whole * x


test_a_view_that_descends = same_gradients(of_a_view_that_descends)
test_a_laplacian_on_a_grid = same_gradients(laplacian_on_a_grid, (3,), (4,))
test_a_leaf_made_of_a_grid = same_gradients(of_a_leaf_made_of_a_grid, (3,), (4,))
test_a_grid_under_a_mask = same_gradients(of_a_grid_under_a_mask, (3,), (4,))
test_windows_that_overlap = same_gradients(of_windows, (6,))
test_nested_expansions = same_gradients(of_nested_expansions, dtype=torch.float64)
test_a_deep_view = same_gradients(of_a_deep_view, (2, 2, 2, 2, 3))
test_a_view_after_a_recorded_write = same_gradients(after_a_recorded_write)


def test_gradients_on_a_grid_replay():
    f = finegrad.jit(laplacian_on_a_grid)
    for _ in range(3):
        f(leaf(3), leaf(4))
    assert finegrad.explain(f).mode == "replay", finegrad.explain(f)


def test_an_expanded_view_that_integers_index_is_refused():
    def f(x):
        wide = x.expand(3, 4)
        return slope_of(wide[torch.tensor([0, 2])], wide)

    with pytest.raises(RuntimeError, match="use a clone"):
        finegrad.jit(f)(leaf())


def write_without_gradients(y, head):
    before = head * 5
    with torch.no_grad():
        y += 1
    return before + head


def write_after_a_view_of_it(y, head):
    inner = head[1:]
    y += 1
    return inner * head


def assign_to_itself(y, head):
    before = head * 5
    y[:2] = head
    return before + head


WRITES = [write_without_gradients, write_after_a_view_of_it, assign_to_itself]


@pytest.mark.parametrize("write", WRITES)
def test_a_gradient_that_pytorch_forgets_in_part_is_refused(write):
    def f(x):
        y = x * 2
        head = y[:2]
        return slope_of(write(y, head), head)

    with pytest.raises(RuntimeError, match="take the view after the write"):
        finegrad.jit(f)(leaf())


@like_pytorch
def test_hooks_on_a_view_across_writes(jit):
    for write in WRITES:

        def f(x):
            y = x * 2
            head = y[:2]
            head.register_hook(lambda gradient: gradient * 10)
            return head.sum() + write(y, head)

        x = leaf()
        yield grads(jit(f)(x), x)


@like_pytorch
def test_hooks_and_retained_gradients_of_overlapping_views(jit):
    @jit
    def f(x):
        wide = (x * 2).expand(3, 4)
        row = wide[1]
        early = wide.sin() * row
        wide.retain_grad()
        row.register_hook(lambda gradient: gradient * 3)
        return wide, (early * wide[2]).sum()

    x = leaf()
    wide, loss = f(x)
    loss.backward()
    yield wide.grad, x.grad


@like_pytorch
def test_a_retained_gradient_follows_a_write(jit):
    @jit
    def f(x):
        y = x * 2
        y.retain_grad()
        y.mul_(3)
        return y, y.square().sum()

    y, loss = f(leaf())
    loss.backward()
    yield y.grad


@like_pytorch
def test_an_expanded_leaf_stays_a_view_of_its_base(jit):
    @jit
    def f(x):
        base = x.detach() * 2
        wide = base.expand(3, 4).requires_grad_()
        first = wide + 1
        base += 1
        return base, wide, wide[1], first * wide.sin()

    for _ in range(ROUNDS):
        base, wide, row, y = f(leaf())
        yield grads(y + row, wide), wide.stride(), wide.is_leaf
        base += 1
        yield wide, row


@like_pytorch
def test_an_expanded_argument_is_written_and_viewed(jit):
    def write(wide, x):
        row = wide[1]
        row += x.sin()
        wide[0, 1] = x[0]
        return wide * x

    view = jit(lambda wide: (wide[1], wide.t()[1:], wide.reshape(-1)))
    for _ in range(ROUNDS):
        x = leaf()
        base = x * 2
        yield grads(jit(write)(base.expand(3, 4), x), x), base
        yield attempt(jit(lambda wide: wide.mul_(2)), (x * 2).expand(3, 4))
        wide = base.expand(3, 4)
        views = view(wide)
        yield [grads(v, wide, retain_graph=True) for v in views]
        base.detach().add_(1)
        yield views
