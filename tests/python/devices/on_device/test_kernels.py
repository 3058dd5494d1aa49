"""Kernels give the host's results for every op, and for every way in which writes can meet."""

import re

import pytest
import torch
import torch.nn.functional as F

import finegrad
from tests.python.ops.rows import ROWS

from .helpers import assert_agrees, assert_nvrtc_compiles, leaves

pytestmark = pytest.mark.usefixtures("kernels")

# The rows that torch has under no such name.
SPELLED_OTHERWISE = {
    "norm_root": lambda x: x[:, None].norm(dim=1),
    "log_sigmoid": F.logsigmoid,
    "softplus": F.softplus,
    "silu": F.silu,
    "gelu": F.gelu,
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.3),
    "elu": lambda x, y: F.elu(x, 0.7),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none"),
}
DIVISIONS = {"floor_divide", "trunc_divide", "remainder", "fmod"}
DOMAINS = {
    torch.float32: "Real Number Any Test",
    torch.float64: "Real Number Any Test",
    torch.int32: "Number Any Bits Test",
    torch.int64: "Number Any Bits Test",
    torch.bool: "Any Bits Test",
}


def special_values(dtype):
    if dtype.is_floating_point:
        sizes = torch.tensor([0, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 30, torch.inf], dtype=dtype)
        return torch.cat([sizes, -sizes, torch.tensor([torch.nan], dtype=dtype)])
    if dtype is torch.bool:
        return torch.tensor([False, True] * 8)
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, -7, -2, -1, 0, 1, 2, 3, 7, limits.max], dtype=dtype)


@pytest.mark.parametrize("dtype", DOMAINS, ids=str)
def test_every_row_of_the_op_table_and_every_conversion(device, compiled, dtype):
    rows = [row for row in ROWS if row[2] in DOMAINS[dtype]]
    ops = [
        (SPELLED_OTHERWISE.get(name) or getattr(torch, name), kind, name) for kind, name, _ in rows
    ]

    def apply_all(x, y, divisor):
        results = {str(to): x.to(to) for to in DOMAINS}
        for op, kind, name in ops:
            results[name] = op(x) if kind == "UNARY" else op(x, divisor if name in DIVISIONS else y)
        return results

    x, y = torch.cartesian_prod(*[special_values(dtype)] * 2).T.contiguous()
    arguments = x, y, y if dtype.is_floating_point else torch.where(y == 0, y + 1, y).to(dtype)
    expected = finegrad.jit(apply_all)(*arguments)
    function = finegrad.jit(apply_all)
    for _ in range(3):
        got = function(*(tensor.to(device) for tensor in arguments))
    assert finegrad.explain(function).executor == "kernels"
    torch.testing.assert_close(got, expected, check_device=False, equal_nan=True)
    for source in compiled:
        assert {name for _, name, _ in rows} <= set(re.findall(r"op_(\w+)\(v", source))
    assert_nvrtc_compiles(compiled)


def sliding_sums(x, _):
    out = x.new_zeros(len(x) + 8)
    for i in range(len(x)):
        out[i : i + 8] += x[i, :8] * i
    return out


def scattered_rows(x, _):
    out = x.new_zeros(7, x.shape[1])
    for i in range(len(x)):
        out[i * i % 7] += x[i].sin()
    return out


def last_store_wins(x, index):
    out = x.new_zeros(5, x.shape[1])
    for i in range(len(x)):
        out[index[i]] = x[i] * 2
    return out


def gathered_products(x, _):
    return torch.stack([x[i * i % 9] @ x[: x.shape[1]] for i in range(len(x))])


PROGRAMS = [
    sliding_sums,
    scattered_rows,
    last_store_wins,
    gathered_products,
    pytest.param(lambda x, i: last_store_wins(x[:3, :2], i), id="few_stores"),
    pytest.param(lambda x, i: x.new_zeros(5, 160).index_add(0, i, x), id="atomic_sums"),
    pytest.param(lambda x, i: i.new_zeros(5).index_add(0, i, i), id="integer_sums"),
    pytest.param(
        lambda x, _: (x.sum(), x.sum(0), x.sum(1), x.amax(), x.amin(1)), id="long_reductions"
    ),
    pytest.param(lambda x, _: ((x > 3).any(0), (x / 99 + 1).prod(1)), id="other_reductions"),
    pytest.param(lambda x, _: x.T @ x.flip(1), id="large_product"),
    pytest.param(
        lambda x, _: x.view(2, 100, 160) @ x.view(2, 160, 100).exp().repeat(1, 1, 2),
        id="large_batch",
    ),
    pytest.param(lambda x, _: (x[0] @ x.T, x[:, :0] @ x[:0]), id="thin_products"),
    pytest.param(lambda x, _: (x.cumsum(1), x.argmax(0), x[:9].sort(1).values), id="routines"),
    pytest.param(lambda x, _: [x[i : i + 3].max(1) for i in range(0, 90, 2)], id="routine_lanes"),
    pytest.param(lambda x, _: torch.stack([x[i * i % 2] for i in range(700)]), id="long_groups"),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_agrees_with_pytorch(device, compiled, program):
    def arguments():
        return leaves(device, (200, 160))()[0], torch.randint(5, (200,), device=device)

    assert_agrees(program, arguments, "kernels", rtol=1e-4, atol=1e-3)
    assert_nvrtc_compiles(compiled)


def test_more_inputs_than_one_launch_can_name(device):
    def total(*xs):
        return torch.stack(xs).sum(0)

    assert_agrees(total, lambda: [torch.randn(3, device=device) for _ in range(300)], "kernels")


def test_atomic_sums_give_way_to_deterministic_algorithms(device):
    def arguments():
        return torch.randn(9, device=device), torch.randint(3, (9,), device=device)

    torch.use_deterministic_algorithms(True)
    try:
        assert_agrees(lambda x, i: x.new_zeros(3).index_add(0, i, x), arguments, "module")
    finally:
        torch.use_deterministic_algorithms(False)
