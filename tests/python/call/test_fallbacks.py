"""Ops that finegrad lacks run in PyTorch, with their gradients, aliasing and effects."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import finegrad

from .scenario import ROUNDS, attempt, eager, grads, leaf, like_pytorch, same_gradients

test_one_output = same_gradients(lambda x, w: F.conv_transpose1d(x * 2, w).sin(), (2, 6), (2, 3, 3))
test_several_outputs = same_gradients(lambda x: x.kthvalue(2).values * x.cummax(0)[1])
test_a_repeated_operand = same_gradients(lambda x: torch.dstack((x, x, x * 2)), (2, 2))
test_random_draws = same_gradients(
    lambda x: F.alpha_dropout(x, 0.5, True) * F.rrelu(x, training=True)
)
test_a_value_that_steers_python = same_gradients(lambda x: x * x.allclose(x.abs()), (2,))
test_a_shape_that_values_decide = same_gradients(
    lambda x: x.sum() * torch.unique(x.detach().round())
)
test_half_precision = same_gradients(lambda x: (x.sin().half() * 2).float() * x)
test_complex_numbers = same_gradients(lambda x: torch.fft.fft(x * 2).abs() * x)
test_sparse_tensors = same_gradients(lambda x: torch.sparse.mm(x.to_sparse(), x.sin()), (3, 3))
test_a_view_of_the_storage = same_gradients(lambda x: (x * 2)[1:].as_strided((2,), (2,), 0))
test_a_numpy_operand = same_gradients(lambda x: x[np.array([1, 1, 3])] * np.float32(2))


def test_fallbacks_are_counted_but_queries_are_not():
    def f(x):
        assert x.dim_order() == (0,)
        assert not x.is_mkldnn
        return torch.special.i0(x) + torch.special.i0(x * 2) + x.half().float()

    f = eager(f)
    f(leaf())
    assert finegrad.explain(f).fallbacks == {"special_i0": 2, "half": 1, "float": 1}


def test_a_fallback_has_second_derivatives():
    f = finegrad.jit(lambda x: torch.special.i0(x * x).logcumsumexp(0))
    assert torch.autograd.gradgradcheck(f, leaf(3, dtype=torch.float64))


def write_through_view(x):
    y = x * 2
    before = y * 1
    y.unfold(0, 2, 2)[1] *= 3
    y.adjoint()[0] += 1
    return y + before


def write_in_place(x):
    y = x * 0.1
    row = y[1]
    assert row.renorm_(2, 0, 0.05) is row
    y[0].lgamma_()
    return y


def change_shape_in_place(x):
    y = x * 2
    row = y[0]
    y.t_().unsqueeze_(0)
    row += 1
    return y


def write_complex_view(x):
    y = x * 2
    torch.view_as_complex(y).mul_(1j)
    return y * x


def write_to_out(x):
    empty, sized = torch.empty(0), torch.zeros(2, 4)
    torch.cummax(x.detach(), 0, out=(empty, torch.empty(0, dtype=torch.long)))
    torch.special.i0(x.detach(), out=sized[1])
    return x * empty + sized


test_a_view_is_a_view = same_gradients(write_through_view, (4, 4))
test_a_write_is_a_write = same_gradients(write_in_place, (2, 3, 3))
test_a_shape_changed_in_place = same_gradients(change_shape_in_place, (2, 3))
test_a_write_through_another_dtype = same_gradients(write_complex_view, (3, 2))
test_out_arguments = same_gradients(write_to_out)


@like_pytorch
def test_a_generator_argument(jit):
    generator = torch.Generator().manual_seed(3)
    f = jit(lambda x: torch.normal(x, 1.0, generator=generator) * x + torch.empty(4).uniform_())
    for _ in range(ROUNDS):
        x = leaf()
        yield grads(f(x), x), torch.rand(1, generator=generator), torch.rand(1)


@like_pytorch
def test_a_random_leaf(jit):
    x = jit(lambda: torch.randn(3, requires_grad=True))()
    yield x, x.is_leaf


@like_pytorch
def test_state_that_an_op_updates(jit):
    norm, table = nn.InstanceNorm1d(3, track_running_stats=True), nn.Embedding(4, 5, max_norm=1.0)
    f = jit(lambda x, index: norm(x + table(index)))
    for _ in range(ROUNDS):
        x = leaf(2, 3, 5)
        yield grads(f(x, torch.randint(4, (3,))), x, table.weight), list(norm.buffers())


@like_pytorch
def test_a_sparse_gradient(jit):
    table = nn.Embedding(4, 2, sparse=True)
    jit(lambda index: table(index).sum())(torch.tensor([1, 3])).backward()
    yield table.weight.grad.is_sparse, table.weight.grad.to_dense()


@like_pytorch
def test_an_operand_that_pytorch_would_not_save_may_change(jit):
    x = leaf(1, 4)
    y = x * 1
    padded = jit(lambda y: F.pad(y, (1, 1), mode="circular"))(y)
    y += 1
    yield grads(padded, x)


@like_pytorch
def test_errors_are_pytorchs(jit):
    f = jit(lambda x: attempt(torch.linalg.cholesky_ex, x, check_errors=True) is RuntimeError)
    for sign in [1.0] * ROUNDS + [-1.0] * ROUNDS + [1.0]:
        yield f(torch.eye(2) * sign)
    yield attempt(jit(lambda x: x.lgamma_()), leaf()), attempt(jit(lambda x: x.numpy()), leaf())


@like_pytorch
def test_numpy_shares_memory(jit):
    @jit
    def f(x):
        y = x.detach() * 2
        y.numpy()[0] = 5
        return y, copy.deepcopy(y).resize_(2), torch.zeros(2).resize_(6).shape

    for _ in range(ROUNDS):
        yield f(leaf())


@pytest.mark.parametrize("make", [torch.exp, lambda x: x, torch.detach])
def test_a_tensor_prints_its_values_and_whether_it_has_history(make):
    x = leaf()
    got, want = eager(lambda x: repr(make(x)))(x), repr(make(x))
    assert got.partition("<")[0] == want.partition("<")[0]


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x > 0).byte()
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask.float()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.special.i0(x * 2),
        lambda x: F.alpha_dropout(x, 0.5, True) * x,
        lambda x: (x.sin().bfloat16() * 2).float() * x,
        lambda x: (z := torch.fft.fft(x * 2)).real * z.imag + z.abs(),
        lambda x: x * (x > 0).byte(),
        lambda x: Masked.apply(x),
    ],
)
def test_fallbacks_replay(function):
    f = finegrad.jit(function)
    for seed in range(ROUNDS + 2):
        x = leaf()
        torch.manual_seed(seed)
        want = grads(function(x), x)
        torch.manual_seed(seed)
        torch.testing.assert_close(grads(f(x), x), want)
    assert finegrad.explain(f).mode == "replay", finegrad.explain(f)
    assert finegrad.explain(f).fallbacks


@like_pytorch
def test_results_of_other_dtypes_leave_with_their_history(jit):
    @jit
    def f(x):
        y = x * 2
        return y.half(), y.byte(), torch.view_as_complex(y), y

    for _ in range(ROUNDS):
        x = leaf(3, 2)
        half, byte, view, y = f(x)
        view.mul_(1j)
        yield type(half), half, byte, grads(half * y, x)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_replays_with_its_statistics(training):
    plain = nn.BatchNorm1d(3).train(training)
    decorated = finegrad.jit(copy.deepcopy(plain))
    for _ in range(ROUNDS):
        x = leaf(4, 3)
        torch.testing.assert_close(grads(decorated(x) * x, x), grads(plain(x) * x, x))
        torch.testing.assert_close(decorated.state_dict(), plain.state_dict())
    assert finegrad.explain(decorated).mode == "replay", finegrad.explain(decorated)


def repeated(op):
    """From its second call on, an op of one kind takes the short way."""
    return lambda x: sum(op(x * k, k).sin() for k in (2, 3, 3))


test_repeated_with_other_constants = same_gradients(
    repeated(lambda x, k: x.renorm(k, 0, 0.5)), (2, 3)
)
test_repeated_with_a_list = same_gradients(repeated(lambda x, k: torch.dstack([x, x * k])), (2, 2))
test_repeated_with_several_results = same_gradients(repeated(lambda x, k: x.kthvalue(k=k).values))
test_repeated_in_place = same_gradients(repeated(lambda x, k: x.i0_()))
test_repeated_draws_in_place = same_gradients(repeated(lambda x, k: x * torch.empty(4).normal_(k)))
test_repeated_change_of_shape = same_gradients(
    lambda x: sum((x[:k, :k] * 1).t_().flatten()[-k] for k in (1, 1, 2)), (2, 2)
)
test_repeated_random_draws = same_gradients(repeated(lambda x, k: x * torch.rand(4) * k))
test_repeated_draws_with_a_history = same_gradients(
    repeated(lambda x, k: F.dropout(x, 0.3, k > 2) + F.dropout1d(x[None], 0.3, k > 2))
)


@like_pytorch
def test_a_repeated_op_turns_out_to_give_a_view(jit):
    @jit
    def f(x):
        y = x * 2
        results = [y.sum_to_size(2, size) for size in (1, 1, 3)]
        results += [torch.atleast_2d(y[0]), y[:, :1].sum_to_size(2, 1)]
        y += 1
        return sum(result.sum() for result in results)

    for _ in range(ROUNDS):
        x = leaf(2, 3)
        yield grads(f(x), x)


def test_a_repeated_op_keeps_the_values_of_a_parameter_that_changes():
    def f(w):
        y = torch.special.i0(w) + torch.special.i0(w)
        with torch.no_grad():
            w += 1
        return y

    w = leaf()
    want = grads(2 * torch.special.i0(w), w)
    torch.testing.assert_close(grads(eager(f)(w), w), want)


def low_precision_rows(x, w):
    return torch.stack([(x[i] * w).tanh() + x[:, 0][i] for i in range(len(x))]), x[1]


OTHER_INPUTS = {
    "half": (low_precision_rows, lambda: (leaf(3, 4).half(), leaf().half())),
    "bfloat16 leaves": (
        low_precision_rows,
        lambda: [leaf(*s, dtype=torch.bfloat16) for s in [(3, 4), ()]],
    ),
    "bytes": (lambda x, n: (x * n[1], n + 1), lambda: (leaf(), torch.randint(9, (2, 4)).byte())),
    "complex": (
        lambda z, x: ((z[0] * x).exp(), z.real * x),
        lambda: (leaf(2, 4, dtype=torch.cfloat), leaf()),
    ),
    "coo": (
        lambda a, x: (torch.sparse.mm(a, x.sin()),),
        lambda: (torch.randn(3).diag().to_sparse(), leaf(3, 2)),
    ),
    "csr": (lambda a, x: (a @ x,), lambda: (torch.randn(3).diag().to_sparse_csr(), leaf(3, 2))),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", OTHER_INPUTS)
def test_inputs_of_other_kinds_replay(kind):
    function, make = OTHER_INPUTS[kind]
    f = finegrad.jit(function)
    for _ in range(ROUNDS):
        inputs = make()
        sources = [t for t in inputs if t.requires_grad]
        got, want = f(*inputs), function(*inputs)
        torch.testing.assert_close(got, want)
        slopes = [torch.autograd.grad(y[0].abs().sum(), sources) for y in (got, want)]
        torch.testing.assert_close(*slopes, rtol=2e-2, atol=2e-2)
    assert finegrad.explain(f).mode == "replay", finegrad.explain(f)


@like_pytorch
def test_a_plan_for_one_dtype_serves_no_other(jit):
    f = jit(lambda x: x * 1.001 + 1000)
    for dtype in [torch.half] * ROUNDS + [torch.bfloat16] * ROUNDS + [torch.float32, torch.half]:
        yield f(torch.randn(4).to(dtype))


@like_pytorch
def test_views_of_half_tensors_alias_and_are_written(jit):
    @jit
    def view(x):
        y = x * 2
        return x[1], y, y[0]

    @jit
    def write(x):
        row = x[0]
        x += 1
        return row * 2

    for _ in range(ROUNDS):
        x = torch.randn(2, 3).half()
        row, y, first = view(x)
        row += 1
        first += 1
        yield x, y, write(x)


def test_a_half_precision_module_replays():
    plain = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).bfloat16()
    f = finegrad.jit(plain)
    for _ in range(ROUNDS):
        x = torch.randn(2, 3).bfloat16()
        torch.testing.assert_close(*(grads(m(x), *plain.parameters()) for m in (f, plain)))
        plain[0].weight.data += 1
    assert finegrad.explain(f).mode == "replay", finegrad.explain(f)


def test_a_fallback_that_is_written_in_python_replays_at_the_third_call():
    f = finegrad.jit(lambda x: F.adaptive_max_pool3d(x, 1))
    for _ in range(3):
        f(leaf(1, 2, 2, 2))
    assert finegrad.explain(f).mode == "replay", finegrad.explain(f)
