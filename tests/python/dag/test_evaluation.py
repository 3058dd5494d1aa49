"""A DagNet gives the values and gradients of the loop over its edges."""

import contextlib
import math
import re

import pytest
import torch

from finegrad import DagNet, _native
from finegrad._dag import levels

from .networks import (
    ACTIVATIONS,
    AGGREGATIONS,
    BOUNDED,
    assert_like_loop,
    batch,
    by_edges,
    random_net,
    wide_net,
    with_gradients,
)


def by_levels(net, all_units=False):
    return lambda x: levels.evaluate(net._wiring, x, net.weight, net.bias, all_units)


@pytest.fixture(params=_native.simd_targets())
def simd_target(request):
    _native.use_simd_target(request.param)
    yield
    _native.use_simd_target(_native.simd_targets()[0])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_a_small_network_by_hand():
    net = DagNet(2, 1, [(3, 4), (0, 3), (3, 2), (1, 2), (2, 4)], weight=[1.0, 2.0, 3.0, 4.0, 5.0])
    net.bias.data = torch.tensor([9.0, 9.0, 0.1, 0.2, 0.3])
    three = math.tanh(0.2 + 2 * 0.5)
    two = math.tanh(0.1 + 3 * three + 4 * -1)
    assert net(torch.tensor([[0.5, -1.0]])).item() == pytest.approx(0.3 + three + 5 * two, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mixed", [False, True])
def test_every_width_of_tile(simd_target, dtype, mixed):
    tolerances = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}
    for size in (1, 2, 7, 13, 32, 33, 75):
        net = random_net(size, mixed=mixed, dtype=dtype)
        assert_like_loop(net, batch(size, dtype=dtype), all_units=size % 3 == 1, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_sample_through_units_with_many_edges(simd_target, dtype):
    edges = [(j, i) for i in range(4, 90) for j in range(i) if j < 4 or j == 10 or i > 86]
    net = DagNet(4, 3, edges, dtype=dtype)
    tolerances = {"rtol": 1e-4, "atol": 1e-5} if dtype == torch.float32 else {}
    assert_like_loop(net, batch(1, dtype=dtype), **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_activation_is_pytorchs_function(simd_target, dtype):
    edges = [(0, 1 + i) for i in range(len(ACTIVATIONS))]
    net = DagNet(1, len(edges), edges, [None, *ACTIVATIONS], weight=1.0, dtype=dtype)
    special = [0, 1, -1, 3.5, -3.5, 13, -13, 25, -25, 70, -70, 1e-8]
    x = torch.tensor([*special, *torch.linspace(-3, 3, 38)], dtype=dtype)[:, None].requires_grad_()
    results = net(x)
    for column, (name, function) in enumerate(ACTIVATIONS.items()):
        expected = with_gradients(function(x[:, 0]), x)
        torch.testing.assert_close(results[:, column], expected[0], msg=name)
        alone = DagNet(1, 1, [(0, 1)], output_activation=name, weight=1.0, dtype=dtype)
        found = with_gradients(alone(x)[:, 0], x)
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=1e-5, msg=name)


@pytest.mark.parametrize("name", ["silu", "gelu", "softplus", "elu", "selu", "neat_lelu"])
def test_a_ramp_keeps_its_slope_far_from_zero(name):
    x = torch.tensor([[1e4], [2e7], [1e9], [-1e9]], requires_grad=True)
    net = DagNet(1, 1, [(0, 1)], output_activation=name, weight=1.0)
    torch.testing.assert_close(with_gradients(net(x), x), with_gradients(ACTIVATIONS[name](x), x))


@pytest.mark.parametrize("size", [1, 32])
def test_the_float32_tanh_is_close_and_stays_within_one(simd_target, size):
    special = torch.tensor([math.nan, math.inf, 3e38, 1e20, 9.5, 0.0])
    x = torch.cat([special, torch.logspace(-30, 0, 4000), torch.linspace(0, 10, 60_000 - 6)])
    x = torch.cat([x, -x]).view(size, -1)
    count = x.shape[1]
    edges = torch.stack([torch.arange(count), torch.arange(count) + count], 1)
    found = DagNet(count, count, edges, output_activation="tanh", weight=1.0)(x).detach()
    expected = x.double().tanh()
    spacing = 2.0 ** (expected.abs().log2().floor() - 23)
    assert torch.equal(found.isnan(), x.isnan())
    assert not ((found - expected).abs() > 6 * spacing).any()
    assert not (found.abs() > 1).any()


def test_the_levels_know_every_activation():
    with pytest.raises(ValueError, match="Use one of") as caught:
        DagNet(1, 1, [], "swish")
    assert re.findall(r"\w+", str(caught.value).partition("one of")[2]) == list(ACTIVATIONS)


@pytest.mark.parametrize("how", AGGREGATIONS)
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 4, 7, 18, 37])
def test_each_aggregation_with_ties_and_zeros(how, degree):
    torch.manual_seed(degree)
    weight = torch.randint(-1, 2, (degree,)).double() / 2 + (how == "product")
    edges = [(j, 37) for j in torch.randperm(37)[:degree].tolist()]
    net = DagNet(37, 1, edges, aggregation=how, response=2.0, weight=weight)
    x = torch.randint(-2, 3, (33, 37)).double().requires_grad_()
    assert_like_loop(net, x)
    assert_like_loop(net, x, by_levels(net))


@pytest.mark.parametrize("how", AGGREGATIONS)
def test_a_nan_reaches_only_its_own_sample(how):
    net = DagNet(5, 1, [(j, 5) for j in range(5)], aggregation=how)
    x = torch.rand(6, 5)
    x[:5].fill_diagonal_(math.nan)
    for run in (net, by_levels(net)):
        assert run(x).isnan()[:, 0].tolist() == [True] * 5 + [False]


@pytest.mark.parametrize("all_units", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_levels_in_pytorchs_ops(seed, all_units):
    net = random_net(seed, mixed=seed > 0)
    assert_like_loop(net, batch(2, 5), by_levels(net, all_units), all_units)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 5), (1,) * 7, (1,) * 9 + (2,)])
def test_any_leading_dimensions(shape):
    net = random_net()
    assert_like_loop(net, batch(*shape))
    assert_like_loop(net, batch(*shape), by_levels(net))


def test_inputs_with_any_strides():
    net, base = random_net(), torch.randn(8, 20, dtype=torch.float64, requires_grad=True)
    for x in (base.t()[:, ::2], base[0, :4].expand(5, 4), base[:, 3:7]):
        assert_like_loop(net, x)


@pytest.mark.parametrize("n_inputs, edges", [(4, []), (0, []), (0, [(0, 2), (2, 1)])])
def test_networks_without_edges_or_inputs(n_inputs, edges):
    net = DagNet(n_inputs, 2, edges, bias=0.5, dtype=torch.float64)
    x = torch.ones(3, n_inputs, dtype=torch.float64, requires_grad=True)
    assert_like_loop(net, x)
    assert_like_loop(net, x, by_levels(net))


def test_a_unit_that_no_output_needs_cannot_spoil_a_gradient():
    net = DagNet(1, 1, [(0, 1), (1, 2), (0, 3)], "exp", weight=[1e4, 1.0, 2.0])
    x = torch.ones(3, 1, requires_grad=True)
    assert net(x, all_units=True)[0].tolist() == [1, math.inf, math.inf, 2]
    net(x).sum().backward()
    assert x.grad.tolist() == [[2]] * 3
    assert net.weight.grad.tolist() == [0, 0, 3]


@pytest.mark.parametrize("asked", range(1, 8))
def test_gradients_reach_only_what_asks(asked):
    net, x = random_net(mixed=True), batch(40)
    leaves = x, net.weight, net.bias
    for bit, leaf in enumerate(leaves):
        leaf.requires_grad_(bool(asked >> bit & 1))
    assert_like_loop(net, x)
    net(x).sum().backward()
    assert [leaf.grad is not None for leaf in leaves] == [leaf.requires_grad for leaf in leaves]


def test_a_large_pass_for_one_gradient_gives_that_of_a_full_one():
    net, x = wide_net(), torch.randn(40, 200, requires_grad=True)
    leaves = x, net.weight, net.bias
    expected = with_gradients(net(x), *leaves)[1:]
    for leaf, gradient in zip(leaves, expected):
        assert torch.equal(with_gradients(net(x), leaf)[1], gradient)


@pytest.mark.parametrize("size", [1, 20, 70, 1200])
def test_the_bits_do_not_depend_on_the_threads(size):
    net = wide_net() if size < 100 else random_net(n_units=300, dtype=torch.float32)
    x = torch.randn(size, net.n_inputs, requires_grad=True)
    leaves = x, net.weight, net.bias
    with threads(1):
        expected = with_gradients(net(x), *leaves)
    with threads(4):
        torch.testing.assert_close(with_gradients(net(x), *leaves), expected, rtol=0, atol=0)
    if size != 70:
        found = with_gradients(by_levels(net)(x), *leaves)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("all_units", [False, True])
@pytest.mark.parametrize("size", [1, 19])
def test_wide_levels_of_mixed_units_on_threads(size, all_units):
    """Most of its last level is hidden units that no output needs."""
    plain = wide_net(fan_in=6, n_units=12_000)
    kinds = range(plain.n_units)
    net = DagNet(
        200,
        1000,
        plain.edges,
        [BOUNDED[unit % 5] for unit in kinds],
        aggregation=[AGGREGATIONS[unit % 7] for unit in kinds],
        response=[1.0 if unit % 2 else 0.5 for unit in kinds],
        dtype=torch.float64,
    )
    x = torch.randn(size, 200, dtype=torch.float64, requires_grad=True)
    leaves = x, net.weight, net.bias
    with threads(3):
        found = with_gradients(net(x, all_units), *leaves)
    torch.testing.assert_close(found, with_gradients(by_levels(net, all_units)(x), *leaves))


def test_a_chain_of_any_depth():
    count = 200_000
    edges = torch.stack([torch.arange(count), torch.arange(count) + 1], 1)
    net = DagNet(1, 1, edges, "identity", weight=1.0, bias=1.0)
    assert net(torch.zeros(2, 1)).tolist() == [[count]] * 2


@pytest.mark.parametrize("size", [1, 45])
def test_a_population_is_each_network_on_the_batch(size):
    nets = [random_net(seed, 10 + 9 * seed, mixed=seed % 2 == 1) for seed in range(5)]
    nets.append(nets[0])
    nets[2].requires_grad_(False)
    x = batch(2, size)
    leaves = [x, *(p for net in nets[:5] for p in net.parameters() if p.requires_grad)]
    expected = with_gradients(torch.stack([by_edges(net, x) for net in nets]), *leaves)
    torch.testing.assert_close(with_gradients(DagNet.population(nets, x), *leaves), expected)


def test_a_population_gives_the_same_bits_on_any_threads():
    nets, x = [random_net(seed, 20 + seed) for seed in range(60)], batch(64)
    leaves = x, nets[0].weight, nets[-1].bias
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(with_gradients(DagNet.population(iter(nets), x), *leaves))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [3, 35])
@pytest.mark.parametrize("aggregation", ["sum", "product", "max", "median"])
@pytest.mark.parametrize("activation", ["identity", "exp", "square", "inv"])
def test_an_infinite_gradient_stays_infinite_at_any_batch_size(
    activation, aggregation, size, dtype
):
    net = DagNet(1, 1, [(0, 1), (1, 2)], activation, aggregation=aggregation, weight=1, dtype=dtype)
    x = torch.ones(size, 1, dtype=dtype)
    x[-1] = torch.finfo(dtype).tiny if activation == "inv" else torch.inf
    net(x).sum().backward()
    (expected,) = torch.autograd.grad(by_edges(net, x).sum(), net.weight)
    assert expected[0].isinf()
    torch.testing.assert_close(net.weight.grad, expected)
