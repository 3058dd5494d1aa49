"""Helpers of Python's and PyTorch's that hide no state do not keep a body from replaying."""

import collections

import torch

import finegrad


def test_a_counter_replays_and_follows_what_it_counts():
    @finegrad.jit
    def weighted(x, words):
        return x * collections.Counter(words)["a"]

    x, words = torch.ones(2), ["a", "b", "a"]
    for _ in range(3):
        assert weighted(x, words).tolist() == [2, 2]
    assert finegrad.explain(weighted).mode == "replay"
    words[1] = "a"
    assert weighted(x, words).tolist() == [3, 3]


def test_broadcast_shapes_replays_and_is_put_back():
    original = torch.broadcast_shapes
    spread = finegrad.jit(lambda x: x.expand(torch.broadcast_shapes(x.shape, (2, 1))) + 1)
    for _ in range(3):
        assert spread(torch.zeros(3)).equal(torch.ones(2, 3))
    assert finegrad.explain(spread).mode == "replay"
    assert torch.broadcast_shapes is original
