"""Inside a body, a native tensor behaves as a torch.Tensor does towards Python."""

import sys
import weakref

import pytest
import torch
from torch.distributions import Categorical, Normal

import finegrad
from finegrad import _native

from .harness import Program, assert_agrees, check, check_eagerly


def test_it_has_every_public_attribute_of_a_tensor():
    assert {name for name in dir(torch.Tensor) if name[0] != "_"} <= set(dir(_native.Tensor))


def test_it_cannot_be_made_from_python():
    with pytest.raises(TypeError):
        _native.Tensor()


@pytest.mark.parametrize(
    "source",
    [
        "x + y, x - 2, 2 - x, 3 * x, x / p, 2 / p, 1 / p, -x, +x, abs(x), x @ z, p**q, 2**x, x**2",
        "n // 2, 7 // k, n % 3, 7 % k, n & k, 1 | n, n ^ 3, ~n, mask + True, mask * other_mask",
        "x < y, x <= 0, 0 < x, x >= y, n == k, 1 != n",
        "t = x * 1; t += y; t -= 1; t *= v; t /= p; t **= 2; t %= 3; t",
        "n //= 2; n &= k; n |= 4; n ^= k; n",
        "sum(x), sum([s, r], 0.5)",
        "first, second, third = x; first * third",
        "x == None, x != 'x', x == [1]",
    ],
)
def test_operators(source):
    check(source)


@pytest.mark.parametrize(
    "source",
    [
        "x * np.float32(2), np.float64(2) * x, n + np.int64(1), np.int32(1) - n32",
        "torch.tensor([np.float64(1), 2]), torch.tensor(np.int32(1))",
        "[10, 20, 30][i], list(range(i)), [0] * i, 'abc'[:i], x.view(-1, i * 0 + 2)",
        "f'{s:.3f} {i} {i:03d}', round(float(s.detach()), 2), int(s.detach() * 9)",
        "max(s, r), min(s, 0.0), sorted(v), 2 in k, list(reversed(w))",
        "type(x.shape), x.shape[1:], x.shape.numel(), x.size() == y.shape, len(x)",
        "x.sum(**{''.join(['d', 'im']): 0})",
        "t = x * 1; t.note = 3; t.note, vars(t)",
        "t = x * 1; {t: 1, x: 2}[t], t in {t}, hash(t) == hash(t)",
        "t = torch.ones(3, requires_grad=True); t.is_leaf, torch.autograd.grad(t @ t, t)",
        "n32 < 2**40, n32 == 2**32 + 1, n32 + 2**40, n / 0, mask * 2.5, n32 * i, x * 1e300",
        "torch.tensor(np.eye(2)), torch.tensor(np.arange(3), dtype=torch.float32)",
        "t = x * 1; method = t.sum; method(0), method.__name__",
    ],
)
def test_python_idioms_stay_native(source):
    assert check_eagerly(source) == {}


@pytest.mark.parametrize(
    "source",
    ["repr(n), str(mask), f'{k}'", "np.asarray(n).tolist()", "k << 1, 8 >> k", "x.lgamma(), x.mH"],
)
def test_members_without_a_native_op_are_pytorchs(source):
    check_eagerly(source)


@pytest.mark.parametrize(
    "call",
    [
        "t.contiguous()",
        "t.float()",
        "t.to(torch.float32)",
        "t.to('cpu')",
        "t.type_as(y)",
        "t.cpu()",
        "t.flatten(1)",
        "+t",
        "torch.as_tensor(t)",
        "F.dropout(t, training=False)",
        "F.relu(t, inplace=True)",
        "t.clone()",
        "t.double()",
        "t.view(3, 4)",
        "t[...]",
        "t.to(torch.float32, copy=True)",
    ],
)
def test_an_op_returns_its_argument_itself_when_pytorch_does(call):
    check(f"t = x * 1; ({call}) is t")


def test_an_op_in_place_on_a_captured_tensor_returns_that_tensor():
    total = torch.zeros(4)
    decorated = finegrad.jit(lambda v: total.add_(v) is total, replay=False)
    assert decorated(torch.ones(4))
    assert total.tolist() == [1, 1, 1, 1]


def test_properties_of_a_captured_tensor_are_native():
    table = torch.arange(6.0).view(2, 3)
    decorated = finegrad.jit(lambda: (table.T * table.shape[0]).to(table.dtype), replay=False)
    assert torch.equal(decorated(), table.T * 2)
    assert finegrad.explain(decorated).fallbacks == {}


def test_patches_of_the_tensor_class_are_followed(monkeypatch):
    scale = torch.tensor(3.0, requires_grad=True)
    decorated = finegrad.jit(lambda x: x.scaled().sum() + x.first, replay=False)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "scaled", lambda x: x * scale, raising=False)
        patch.setattr(torch.Tensor, "first", property(lambda x: x[0]), raising=False)
        patch.setattr(torch.Tensor, "sum", lambda x: x[1])
        result = decorated(torch.tensor([1.0, 2.0, 4.0]))
    assert (result, torch.autograd.grad(result, scale)[0]) == (7, 2)
    assert finegrad.jit(lambda x: (x.sum(), hasattr(x, "first")))(torch.ones(3)) == (3, False)


def test_a_key_is_still_found_after_pytorch_takes_over_its_tensor():
    check_eagerly("t = x * 1; table = {t: 1}; t.as_strided((2,), (1,)); table.get(t)")


def test_an_object_dies_with_its_last_reference():
    @finegrad.jit(replay=False)
    def dies(x):
        y = x * 2
        reference = weakref.ref(y)
        alive = reference() is y
        del y
        return alive, reference()

    assert dies(torch.ones(2)) == (True, None)


def test_ops_leak_no_references():
    @finegrad.jit(replay=False)
    def growth(x):
        size, counts = 1000, []
        for _ in range(3):
            for _ in range(50):
                x.view(size, 1).max(0), x.float(), x[size - 1], x.add_(size), x.shape, x.split(size)
            counts.append([sys.getrefcount(o) for o in (x, size, type(x), x.shape, x.dtype)])
        return counts

    _, second, third = growth(torch.ones(1000))
    assert second == third


def normal(x, p, classes):
    distribution = Normal(x, p)
    return distribution.log_prob(x * x), distribution.entropy(), Normal(x, 2.0).cdf(p)


def categorical(x, p, classes):
    by_logits, by_probabilities = Categorical(logits=x), Categorical(p)
    return [(d.log_prob(classes), d.entropy()) for d in (by_logits, by_probabilities)]


@pytest.mark.parametrize("function", [normal, categorical])
def test_distributions_need_no_fallback(function):
    decorated = finegrad.jit(function, replay=False)
    assert assert_agrees(function, decorated, Program("x, p, classes").arguments).fallbacks == {}
