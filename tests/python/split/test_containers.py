"""Tensors may come and go in any usual container."""

import collections
import dataclasses
import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import finegrad

from .checks import in_halves, leaf, planned


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    count: int

    def __post_init__(self):
        assert self.count > 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    count: int


class Batch(dict):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Couple(tuple):
    x = property(lambda self: self[0])

    def __new__(cls, x, count):
        return super().__new__(cls, (x, count))


Pair = collections.namedtuple("Pair", "x count")
KINDS = [
    Record,
    Frozen,
    Pair,
    Couple,
    Attributes,
    types.SimpleNamespace,
    Batch,
    collections.UserDict,
]


def x_of(holder):
    return holder["x"] if isinstance(holder, (Batch, collections.UserDict)) else holder.x


@pytest.mark.parametrize("split", [finegrad.split, planned])
@pytest.mark.parametrize("kind", KINDS)
def test_a_container_is_an_argument_a_result_and_a_gradient(kind, split):
    weight = leaf(3)
    passes = split(lambda held: kind(x=x_of(held) * weight, count=2))
    for _ in range(6):
        x, seed = leaf(3) * 2, torch.randn(3)
        out, saved = passes.forward(kind(x=x, count=1))
        assert type(out) is kind and not x_of(out).requires_grad
        assert_close(x_of(out), x * weight)
        (gradient,), of_weights = in_halves(passes, saved, kind(x=seed, count=2))
        assert type(gradient) is kind
        assert_close((x_of(gradient), of_weights), (seed * weight, {"weight": seed * x}))


def test_the_weights_behind_a_dataclass_are_left_to_the_second_half():
    layer = nn.Linear(5, 3)
    passes = finegrad.split(lambda held: Record(layer(held.x), 1))
    out, saved = passes.forward(Record(leaf(4, 5), 1))
    passes.backward_input(saved, {"x": out.x})
    assert {tensor.name for tensor in saved.tensors} == {"gradient for matmul", "saved by matmul"}
    assert "held.x: float32[4, 5]" in str(passes)


def test_a_packed_sequence_gets_a_gradient():
    module, x = nn.GRU(3, 2), pack_sequence([leaf(3, 3), leaf(2, 3)])
    passes = finegrad.split(module)
    (out, _), saved = passes.forward(x)
    (gradient,) = passes.backward_input(saved, (out, None))
    assert_close((gradient.data,), torch.autograd.grad(module(x)[0].data, x.data, out.data))


def test_an_argument_without_tensors_gets_none():
    passes, x = finegrad.split(lambda x, shape, options: x.view(shape).sum()), leaf(4)
    _, saved = passes.forward(x, (2, 2), Record(None, 1))
    assert passes.backward_input(saved)[1:] == (None, None)


def test_what_the_body_stores_in_an_argument_reaches_the_caller():
    def attend(x, cache):
        cache.x.append(x * 2)
        cache.count += 1
        return sum(cache.x).sum()

    first = leaf(3)
    passes, entries = finegrad.split(attend), [first]
    cache = Record(entries, 1)
    _, saved = passes.forward(leaf(3), cache)
    assert cache.x is entries and entries[0] is first and (len(entries), cache.count) == (2, 2)
    of_x, of_cache = passes.backward_input(saved)
    assert_close((of_x, of_cache.x), (torch.full((3,), 2.0), [torch.ones(3)]))


def test_an_argument_that_the_body_fills_gets_no_gradient():
    def fill(x, buffer):
        buffer[0] = x
        return (buffer * buffer).sum()

    passes, x = finegrad.split(fill), leaf(3)
    assert_close(passes.backward_input(passes.forward(x, torch.zeros(2, 3))[1]), (2 * x, None))


def test_an_argument_keeps_its_attributes():
    passes, x = finegrad.split(lambda x: x.sum() * x.scale), leaf(3)
    x.scale = 2.0
    assert_close(passes.backward_input(passes.forward(x)[1]), (torch.full((3,), 2.0),))


def test_saved_keeps_no_tensor_for_the_sake_of_its_container():
    passes = finegrad.split(lambda held: Record(held.x + 1, 1))
    held = Record(torch.ones(3), 1)
    out, saved = passes.forward(held)
    memory = [weakref.ref(each.x.untyped_storage()) for each in (held, out)]
    del held, out
    gc.collect()
    assert saved.nbytes == 0 and [ref() for ref in memory] == [None, None]
