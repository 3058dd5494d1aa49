"""Numbers that leave a tensor stay in the plan where they can, and always act as Python's do."""

import collections
import copy
import itertools
import math
import numbers
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from finegrad import explain, jit

CALLS = 8
TABLE = torch.arange(12.0).view(4, 3)


def vector(seed):
    return torch.randn(4, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, (list, tuple)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (torch.Tensor, float, np.ndarray)):
        torch.testing.assert_close(got, expected)
    else:
        assert got == expected


def agreed(plain, make=vector, calls=CALLS):
    f = jit(plain)
    for seed in range(calls):
        x = make(seed)
        got, expected = f(x), plain(x)
        assert_same(got, expected)
        if torch.is_tensor(expected) and expected.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
    return explain(f)


def sign(a, b):
    return 1 if a > b else -1


def votes(x):
    out = x.clone()
    for i in range(4):
        out[i] -= 0.25 * sum(1 if x[i] > x[j] else -1 for j in range(4) if j != i)
    return out


def counted(x):
    count = 0
    for element in x:
        count += (
            1
            if not element < 0  # A choice may span lines.
            else 0
        )
    return x * count / (count + 1)


def stored(x):
    out = torch.zeros(2, 4)
    out[0, x.argmax().item()] = x[0].item() * 2
    out[1, 0] = 1 if x[1] > 0 else 0
    return out * x


def best_cell(x):
    k = (TABLE * x[:3]).argmax().item()
    return TABLE[k // 3, k % 3] * x


STAY_LAZY = {
    "votes": votes,
    "a helper": lambda x: x * (sign(x[0], x[1]) + sign(x[2], 0) * 3),
    "floats": lambda x: (0.5 if x[0] > 0 else -1.5) * x + (2.0 if x[1] else 0.0),
    "a count": counted,
    "a choice on numbers": lambda x: (
        x * (1 if x[0].item() > 0 else -1) + (2 if x.argmax().item() else 3)
    ),
    "products of ints": lambda x: x * ((i := x.argmax().item()) * i * i + i * x.argmin().item()),
    "any operand": lambda x: torch.mul(x[0].item(), x) + torch.ones(4).int() * x[1].item(),
    "a list as index": lambda x: x[x.argsort().tolist()] * TABLE[:, 0],
    "a distribution": lambda x: torch.distributions.Normal(x.mean().item(), 1.0).log_prob(x),
    "int and float": lambda x: x[int(x[0].sigmoid() * 4)] * float(x[1].detach()) + int(x[2] > 0),
    "int of a number": lambda x: x * int(x[0].item() * -3) + float(x.argmax().item()),
    "an index": lambda x: x[x.argmax().item()] + TABLE[1 if x[0] > 0 else 2].sum(),
    "a row and a column": best_cell,
    "a stored number": stored,
    "a factor": lambda x: x * (x[0].item() - 0.5 * x[1].item()) / abs(x[2].item()),
    "reflected": lambda x: (1 - x[0].item()) - x + x[1].item() / x,
    "a parameter's operand": lambda x: TABLE * x[0].item() + x[1].item() * TABLE,
    "a comparison": lambda x: (x > x[0].item()) * x,
    "a steady test": lambda x: x * 2 if x[0].item() < 100 else x,
    "a list": lambda x: sum(x[k] * w for k, w in zip(x.argsort().tolist(), x.tolist())),
    "a new tensor": lambda x: F.mse_loss(x[:2], torch.tensor([x[2].item(), -x[3].item()])),
    "a wide tensor": lambda x: torch.tensor([x[0].item() / 3], dtype=torch.float64),
    "results": lambda x: (x * 2, x.sum().item(), [x.argmax().item(), sign(x[0], 0)]),
    "isinstance": lambda x: x * (k := x[0].item()) * isinstance(k, (float, numbers.Real)),
}


@pytest.mark.parametrize("name", STAY_LAZY)
def test_a_number_stays_in_the_plan(name):
    explanation = agreed(STAY_LAZY[name], calls=16)
    assert explanation.replays >= 10, explanation


def grown(k):
    items = same = [0]
    items *= k
    return same


USES_OF_AN_INT = {
    "range": lambda k: list(range(k)),
    "subscript": lambda k: "abcd"[k] + "wxyz"[:k] + str([5, 6, 7, 8][k]),
    "repeat": lambda k: ["a" * k, k * (1,), grown(k)],
    "key": lambda k: {0: "a", 1: "b", 2: "c", 3: "d"}[k] + str(k in {1, 2}),
    "text": lambda k: f"{k:03d} {k!r} " + "%d %s" % (k, k),
    "bits": lambda k: [k << 2, k & 1, ~k, +k, k**2, 2**k, divmod(7, k + 1), k.bit_length()],
    "floors": lambda k: [(k - 2) // 3, (k - 2) % 3, 7 // (k - 5), 7 % (k - 5), k / 3, k // 0.7],
    "large": lambda k: (k + 1) * 2**50 * 2**50 + 1,
    "conversions": lambda k: [int(k), float(k), bool(k), complex(k), round(k), operator.index(k)],
    "order": lambda k: [max(k, 1), sorted([2, k, 1.5]), k == "a", k != None],  # noqa: E711
    "type": lambda k: type(k) is int,
    "class": lambda k: [k.__class__.__name__, isinstance(k, float)],
    "a bounded deque": lambda k: list(collections.deque(range(5), maxlen=k)),
    "ldexp": lambda k: math.ldexp(1.0, k),
    "permutations": lambda k: len(list(itertools.permutations("abc", k))),
    "copy": lambda k: copy.deepcopy([k]),
    "numpy": lambda k: np.array([k, 1]) * np.float64(2),
    "sizes": lambda k: [torch.ones(k), torch.ones(4)[k:], torch.ones(2, k).sum(k % 2)],
    "fallback": lambda k: [torch.special.polygamma(k, torch.ones(2)), torch.triu_indices(k, 3)],
    "legacy": lambda k: [torch.LongTensor([k]), torch.FloatTensor(k).shape, torch.Size([k])],
    "narrow ints": lambda k: [torch.ones(2, dtype=torch.int32) * k, torch.ones(2).bool() + k],
}
USES_OF_A_FLOAT = {
    "math": lambda v: [math.exp(v), math.floor(v), math.ceil(v), math.trunc(v), math.isnan(v)],
    "rounding": lambda v: [round(v, 2), round(v), int(v), v // 0.3, v % 0.3, v**2, v.is_integer()],
    "text": lambda v: f"{v:.2f} " + "%.1f" % v,
    "promotion": lambda v: [torch.arange(3) * v, torch.tensor(1.0).double() + v, torch.tensor(v)],
    "scalars": lambda v: [torch.full((2,), v), torch.ones(2).clamp(max=v), torch.ones(2) ** v],
    "fallback": lambda v: [torch.special.zeta(torch.full((2,), 3.0), abs(v) + 1)],
    "int data": lambda v: [torch.tensor([v * 3], dtype=torch.long), torch.IntTensor([int(v)])],
    "mixed data": lambda v: torch.tensor([v / 3, torch.ones(()).double()]).mul(1e9).frac(),
    "an int store": lambda v: torch.zeros(2).long().index_fill(0, torch.tensor([0]), v * 3),
}


@pytest.mark.parametrize("name", USES_OF_AN_INT)
def test_an_int_acts_as_pythons(name):
    use = USES_OF_AN_INT[name]
    agreed(lambda x: [use(x.argmax().item()), x * x[0].item()], calls=16)


@pytest.mark.parametrize("name", USES_OF_A_FLOAT)
def test_a_float_acts_as_pythons(name):
    use = USES_OF_A_FLOAT[name]
    agreed(lambda x: use(x[0].item()))


@pytest.mark.parametrize(
    ("plain", "value", "error"),
    [
        (lambda x: x * (1 / x[0].item()), 0.0, ZeroDivisionError),
        (lambda x: x * (5 % (x[0] + 9).long().item()), -9.0, ZeroDivisionError),
        (lambda x: x[(x[0] * 0.9).long().item()], 9.0, IndexError),
        (lambda x: x * int(x[0] * 9), math.nan, ValueError),
        (lambda x: x * int(x[0] * 9), math.inf, OverflowError),
        (lambda x: torch.zeros(1).__setitem__(0, x[0].item() * 1e30), 1e30, RuntimeError),
    ],
)
def test_what_python_would_raise_is_raised(plain, value, error):
    f = jit(plain)
    for seed in range(CALLS):
        f(vector(seed))
    assert explain(f).mode == "replay"
    with pytest.raises(error):
        f(torch.full((4,), value).requires_grad_())


def expression(rng, depth):
    if depth == 0:
        return rng.choice(["i", "j", "u", "v", "3", "-2", "0.75", "True"])
    a, b = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    forms = [f"({a} {op} {b})" for op in "+ - * + - * / // %".split()]
    return rng.choice([*forms, f"(-{a})", f"abs({a})", f"max({a}, {b})", f"({a} < {b})"])


@pytest.mark.parametrize("seed", range(100))
def test_arithmetic_is_pythons_to_the_last_bit(seed):
    def outcome(f, *args):
        try:
            return repr(f(*args))
        except ZeroDivisionError:
            return None

    source = expression(random.Random(seed), 3)
    plain = eval(f"lambda k, x: (lambda i, j, u, v: {source})(*k.tolist(), *x.tolist())")
    f, generator = jit(plain), torch.Generator().manual_seed(seed)
    for _ in range(12):
        k = torch.randint(-9, 9, (2,), generator=generator)
        x = torch.randn(2, generator=generator)
        assert outcome(f, k, x) == outcome(plain, k, x), source


def test_the_name_int_may_stand_for_something_else():
    def int(x):
        return 7

    agreed(lambda x: x * int(x[0]) * x[1].item())


def test_an_int_does_not_overflow():
    make = lambda seed: torch.tensor([seed + 1 if seed < 6 else 2**62])
    agreed(lambda x: x[0].item() * 4 + 1, make)


def test_a_later_write_does_not_change_a_number():
    def plain(x):
        y = x.detach().double()
        before = y[0].item()
        y += 1
        return y * before

    assert agreed(plain).mode == "replay"


def test_a_line_that_was_never_seen_gets_real_numbers():
    seen = []

    def plain(x):
        total = x.sum().item()
        if x[0] > 100:
            seen.append(float.hex(total))
        return x * total

    make = lambda seed: vector(seed) + (1000 if seed == 2 else 0)
    agreed(plain, make)
    assert len(seen) == 2 and seen[0][:8] == seen[1][:8]


def test_the_function_has_its_own_code_again_after_an_error():
    def plain(x):
        return x[x[0].long()] * (1 if x[1] > 0 else -1)

    code, f = plain.__code__, jit(plain)
    for values in ([0.0, 1.0], [0.0, 1.0]):
        f(torch.tensor(values))
    with pytest.raises(IndexError):
        f(torch.tensor([5.0, -1.0]))
    assert plain.__code__ is code


def test_source_that_has_changed_is_not_used(tmp_path):
    file = tmp_path / "changed.py"
    file.write_text("def f(x):\n    return x * (2 if x[0] > 0 else -2)\n")
    scope = {}
    exec(compile("def f(x):\n    return x * (1 if x[0] > 0 else -1)\n", file, "exec"), scope)
    agreed(scope["f"], calls=16)


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: torch.ones(2).long() * (1 if x[0] > 0 else 0.5),
        lambda x: x * (1 if x[0] > 0 and x[1] > 0 else -1),
        lambda x: x * (1 if x[0] > 0 else 2 if x[x[0].abs().long().clamp(max=3)] > 0 else 3),
        lambda x: x * (1 if [1] * int(x[0] > 0) else -1),
    ],
)
def test_other_choices_are_still_right(plain):
    agreed(plain, calls=16)


def test_a_custom_function_may_keep_a_number():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = x.max().item()
            return x * ctx.factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    agreed(lambda x: Scale.apply(x) + Scale.apply(x * 2))


def test_indices_that_never_change_stay_fixed():
    order = torch.tensor([2, 0, 3, 1])
    explanation = agreed(lambda x: torch.stack([x[k] for k in order.tolist()]))
    assert explanation.replays == CALLS - 2
