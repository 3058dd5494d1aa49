"""What the tests of regions share."""

import torch

from finegrad import explain, jit

CALLS = 12


def rows(seed, shape=(24, 3)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def results(f, x, params=(), order=1):
    y = f(x)
    leaves = [x, *params]
    weights = torch.linspace(0.5, 1.5, y.numel()).view(y.shape)
    grads = torch.autograd.grad(y, leaves, weights, allow_unused=True, create_graph=order == 2)
    if order == 2:
        grads = torch.autograd.grad(grads[0].square().sum(), leaves, allow_unused=True)
    return y, grads


def agreed(build, make=rows, params=(), order=1, calls=CALLS):
    """Compares `build(jit)` under the decorator with `build` of a decorator that does nothing."""
    plain, f = build(lambda g: g), jit(build(jit))
    for seed in range(calls):
        got, expected = (results(g, make(seed), params, order) for g in (f, plain))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return explain(f)


def each_row(function):
    def build(decorate):
        inner = decorate(function)
        return lambda x: torch.stack([inner(row) for row in x])

    return build


def applied(function):
    return lambda _: lambda x: torch.stack([function.apply(row) for row in x])


def paths(explanation):
    return {region.name: region.paths for region in explanation.regions}


def shrink(v):
    for _ in range(4):
        v = v * 0.5
        if v.abs().max() < 0.3:
            break
    return v.sin()


class Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        y = shrink(v)
        ctx.save_for_backward(v, y)
        ctx.gain = 3
        return y

    @staticmethod
    def backward(ctx, grad):
        v, y = ctx.saved_tensors
        if v.sum() > 0:
            return grad * y * ctx.gain
        return grad * v
