"""An op that is one node eagerly and composed in a trace is PyTorch's in both forms."""

import math

import pytest
import torch
import torch.nn.functional as F

import finegrad

from .harness import CALLS_TO_REPLAY, assert_same, gradients

LINE_OPS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim, keepdim=True),
    "norm": lambda x, dim: x.norm(dim=dim),
    "var": lambda x, dim: x.var(dim),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
}
# Single lanes, short and full vectors, several blocks, and enough for threads and for a plan to
# keep the op whole.
SHAPES = [(2, 3, 2), (3, 13, 5), (2, 2100, 3), (41, 31, 37)]


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def assert_like_pytorch(function, *values, **tolerance):
    decorated = finegrad.jit(function)
    arguments = [value.requires_grad_(value.is_floating_point()) for value in values]
    want = function(*arguments)
    expected = gradients(want, arguments)
    for _ in range(CALLS_TO_REPLAY + 1):
        got = decorated(*arguments)
        assert_same(got, want, **tolerance)
        assert_same(gradients(got, arguments), expected, **tolerance)
        assert finegrad.explain(decorated).fallbacks == {}
    assert finegrad.explain(decorated).mode == "replay"


@pytest.mark.parametrize("name", LINE_OPS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_op_on_lines_takes_any_dimension_and_length(two_threads, name, shape):
    op = LINE_OPS[name]
    assert_like_pytorch(lambda x: [op(x, dim) for dim in range(3)], normal(*shape))


@pytest.mark.parametrize("name", LINE_OPS)
@pytest.mark.parametrize("shape", [(4, 9), (300, 130)], ids=str)
def test_an_op_on_lines_adds_to_a_gradient_that_it_shares(name, shape):
    def f(x):
        op, y = LINE_OPS[name], x * 2
        return op(y[1:], 1), op(y.T, 1), op(y, 1), op(y[:, ::2], 1)

    assert_like_pytorch(f, normal(*shape))


@pytest.mark.parametrize("name", LINE_OPS)
def test_an_op_on_lines_spreads_infinities_and_nans_as_pytorch_does(name):
    x = normal(6, 11, dtype=torch.float32)
    x[0], x[1, 9], x[2, 0], x[3, 5], x[4, 10] = -math.inf, math.inf, math.nan, -math.inf, math.nan
    got = finegrad.jit(lambda x: LINE_OPS[name](x, 1), replay=False)(x)
    assert_same(got, LINE_OPS[name](x, 1))


@pytest.mark.parametrize("shape", [(3, 1), (5, 13), (300, 130)], ids=str)
def test_normalisations_with_each_choice_of_parameters(two_threads, shape):
    def f(x, scale, bias):
        width = x.shape[-1:]
        return (
            F.layer_norm(x, width, scale, bias),
            F.layer_norm(x, width, None, bias),
            F.layer_norm(x.detach(), width, scale),
            F.rms_norm(x, width, scale),
        )

    assert_like_pytorch(f, normal(*shape), normal(shape[1]), normal(1, shape[1])[0])


@pytest.mark.parametrize("shape", [(3, 5), (320, 210), (257, 257)], ids=str)
def test_a_sum_of_squares_over_all_elements(two_threads, shape):
    def f(x, y):
        return F.mse_loss(x, y), F.mse_loss(x.T, y.T, reduction="sum"), x.norm()

    assert_like_pytorch(f, normal(*shape), normal(1, *shape)[0])


def test_a_normalisation_whose_parameters_are_its_operand():
    assert_like_pytorch(lambda x: F.layer_norm(y := x * 2, (7,), y, y), normal(7))


@pytest.mark.parametrize("shape", [(3, 5), (260, 130)], ids=str)
def test_second_derivatives_inside_the_function(shape):
    def f(x, w):
        y = F.layer_norm(x, w.shape, w, w * 2).softmax(1).log_softmax(0)
        loss = y.logsumexp(1).var() + F.linear(y, x, x[:, 0]).mean(0).square().sum()
        return torch.autograd.grad(loss, (x, w), create_graph=True)

    assert_like_pytorch(f, normal(*shape), normal(shape[1]))


def test_a_write_to_a_fused_result_or_operand_spoils_no_gradient():
    def with_writes(x):
        y = x * 2
        z = y.softmax(0) + y.logsumexp(0)
        y.zero_()
        return z.mul_(3)

    x = normal(4, 5).requires_grad_()
    want = 3 * ((x * 2).softmax(0) + (x * 2).logsumexp(0))
    got = finegrad.jit(with_writes, replay=False)(x)
    assert_same(gradients(got, [x]), gradients(want, [x]))


@pytest.mark.parametrize("batch", [(), (1,), (2,), (2, 3)], ids=str)
def test_a_layer_that_a_long_loop_shares(batch):
    def f(x, weight, bias):
        for step in range(150):
            x = F.linear(x, weight if step % 70 else weight.T, bias).tanh()
        return x

    assert_like_pytorch(f, normal(*batch, 24), normal(24, 24) / 5, normal(24))


def test_one_index_or_class_is_read_like_many():
    def f(table, index):
        row = F.embedding(index, table)
        losses = [F.cross_entropy(row, index, reduction=how) for how in ("none", "mean")]
        ignored = F.cross_entropy(row, index, ignore_index=2, reduction="sum")
        return row, losses, ignored, table.index_select(1, index), table[0].gather(0, index)

    assert_like_pytorch(f, normal(4, 5), torch.tensor([2]))


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("op", [F.embedding, lambda i, x: F.cross_entropy(x[:1], i)])
def test_one_index_out_of_range_raises(op, index):
    with pytest.raises(IndexError):
        finegrad.jit(op)(torch.tensor([index]), normal(4, 4))


def test_parts_of_any_layout_and_dtype_are_joined():
    def f(x, y):
        parts = [x, x * 2, x.mT.contiguous().mT, y, x[:, :0], x[:, 1:2], x]
        return torch.cat(parts, 1), torch.stack(parts[:4], 2), torch.stack([x[0, 0, 0]] * 3)

    assert_like_pytorch(f, normal(2, 3, 4), normal(2, 3, 4, dtype=torch.float32))


def test_a_large_layer_whose_widths_are_powers_of_two(two_threads):
    def f(x, weight, seed):
        y = F.linear(x, weight)
        return y, torch.autograd.grad(y, (x, weight), seed)

    # Small whole numbers make every sum exact.
    x, weight = (normal(rows, 512, dtype=torch.float32).round() for rows in (33, 512))
    arguments = x.requires_grad_(), weight.requires_grad_(), x.detach().flip(0)
    assert_same(finegrad.jit(f)(*arguments), f(*arguments), rtol=0, atol=0)
