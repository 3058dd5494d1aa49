"""A DagNet is one native op of a decorated function, and its wiring is part of a plan's guard."""

import pytest
import torch

import finegrad
from finegrad import DagNet

from .networks import ACTIVATIONS, assert_like_loop, batch, by_edges, random_net, with_gradients
from .test_in_pytorch import penalty


def until_replayed(jitted, check, most=8):
    for _ in range(most):
        check()
        if finegrad.explain(jitted).mode == "replay":
            return check()
    pytest.fail(finegrad.explain(jitted).reason)


@pytest.mark.parametrize("all_units", [False, True])
def test_the_module_replays_with_new_values(all_units):
    net = random_net(mixed=True)
    jitted = finegrad.jit(net, replay=True)

    def check():
        with torch.no_grad():
            net.weight.mul_(0.9)
        x = torch.randn(4, 37, dtype=torch.float64, requires_grad=True).t()
        assert_like_loop(net, x, lambda x: jitted(x, all_units=all_units), all_units)

    until_replayed(jitted, check)
    assert not finegrad.explain(jitted).fallbacks


def test_a_loop_that_calls_it_and_reads_its_wiring():
    net = random_net()

    def steps(run, x):
        state = x.new_zeros(net.n_outputs)
        for row in x:
            state = run(torch.cat([state, row[:1]]))
        return state.sum() + net.weight[net.edges[:, 0] < net.n_inputs].sum()

    jitted, x = finegrad.jit(lambda x: steps(net, x)), batch(6)
    leaves = x, net.weight, net.bias

    def check():
        expected = with_gradients(steps(lambda x: by_edges(net, x), x), *leaves)
        torch.testing.assert_close(with_gradients(jitted(x), *leaves), expected)

    until_replayed(jitted, check)


@pytest.mark.parametrize("how", ["edit", "load", "closure"])
def test_another_wiring_of_the_same_sizes_is_not_replayed_from_an_old_plan(how):
    net = DagNet(4, 3, [(0, 4), (1, 5), (4, 6), (5, 7)], dtype=torch.float64)
    jitted = finegrad.jit((lambda x: net(x)) if how == "closure" else net)

    def check():
        assert_like_loop(net, batch(5), jitted)

    until_replayed(jitted, check)
    if how == "load":
        net.load_state_dict(DagNet(4, 3, [(3, 4), (2, 5), (4, 7), (5, 6)]).state_dict())
    else:
        net.remove_edges([(0, 4)])
        net.add_edges([(3, 4)], 0.7)
    until_replayed(jitted, check)


def test_a_replayed_population_notices_a_new_hook():
    nets, x = [random_net(), random_net(1)], batch(5)
    jitted = finegrad.jit(lambda x: DagNet.population(nets, x))
    until_replayed(jitted, lambda: jitted(x))
    nets[1].register_forward_hook(lambda module, arguments, result: result + 1)
    torch.testing.assert_close(jitted(x), torch.stack([net(x) for net in nets]))


def test_loading_the_same_wiring_keeps_the_plan():
    net = random_net()
    jitted = finegrad.jit(net)
    until_replayed(jitted, lambda: jitted(batch(5)))
    net.load_state_dict(random_net().state_dict())
    jitted(batch(5))
    assert finegrad.explain(jitted).mode == "replay"


def test_a_body_that_edits_or_converts_it_runs_each_time():
    net = random_net()

    @finegrad.jit
    def grow(x):
        net.add_units()
        return net(x).sum() + net.to_sparse().values().sum()

    for count in range(25, 30):
        result = grow(batch(2))
        assert net.n_units == count
        torch.testing.assert_close(result, net(batch(2)).sum() + net.weight.sum())


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_gradient_penalty_inside(activation):
    if activation is None:
        net = random_net(mixed=True)
    else:
        net = random_net(2, 9, activation=activation, weight=0.3)
    jitted, x = finegrad.jit(lambda x: penalty(net, x)), batch(5)
    leaves = x, net.weight, net.bias
    expected = with_gradients(penalty(lambda x: by_edges(net, x), x), *leaves)
    for _ in range(4 if activation is None else 1):
        torch.testing.assert_close(with_gradients(jitted(x), *leaves), expected)


def test_a_gradient_penalty_outside():
    net, x = random_net(mixed=True), batch(5)
    jitted, leaves = finegrad.jit(net), (x, net.weight, net.bias)
    expected = with_gradients(penalty(lambda x: by_edges(net, x), x), *leaves)
    for _ in range(4):
        torch.testing.assert_close(with_gradients(penalty(jitted, x), *leaves), expected)


def test_a_population_replays_and_notices_a_new_member():
    nets, x = [random_net(seed) for seed in range(3)], batch(5)
    jitted = finegrad.jit(lambda x: DagNet.population(nets, x))

    def check():
        leaves = x, *(net.weight for net in nets)
        expected = with_gradients(torch.stack([by_edges(net, x) for net in nets]), *leaves)
        torch.testing.assert_close(with_gradients(jitted(x), *leaves), expected)

    until_replayed(jitted, check)
    nets[1] = random_net(7)
    until_replayed(jitted, check)


def test_empty_networks_and_batches_replay():
    for net, size in ((DagNet(4, 3, [], bias=1.0, dtype=torch.float64), 2), (random_net(), 0)):
        jitted = finegrad.jit(net)
        until_replayed(jitted, lambda: assert_like_loop(net, batch(size), jitted))


def test_modes_and_dtypes_that_only_pytorch_has():
    net, half = random_net(), random_net(dtype=torch.bfloat16)

    @finegrad.jit
    def body(x):
        with torch.inference_mode():
            first = net(x * 2)
        return first + half(x.bfloat16()) + torch.vmap(net)(x)

    for seed in range(4):
        x = batch(5, seed=seed).detach()
        torch.testing.assert_close(body(x), net(x * 2) + half(x.bfloat16()) + net(x))


def test_a_wrong_width_is_named_inside_too():
    with pytest.raises(ValueError, match=r"expected x of shape \[..., 4\]"):
        finegrad.jit(random_net())(torch.zeros(2, 5, dtype=torch.float64))


@pytest.mark.parametrize("mixed", [False, True])
def test_an_export_goes_level_by_level(mixed):
    net = random_net(mixed=mixed)
    module, x = finegrad.export(net, batch(5)), batch(5, seed=3)
    torch.testing.assert_close(with_gradients(module(x), x), with_gradients(by_edges(net, x), x))
