"""Random networks, and the loop over edges in PyTorch that says what they compute."""

import functools
import graphlib
import random

import torch

from finegrad import DagNet
from finegrad._dag.levels import ACTIVATIONS

AGGREGATIONS = ["sum", "mean", "product", "max", "min", "maxabs", "median"]
BOUNDED = ["tanh", "sigmoid", "sin", "neat_gauss", "clamped"]


def random_edges(n_inputs, n_units, most, rng):
    """In no order, and often from a higher number to a lower. Some units read nothing."""
    order = list(range(n_inputs)) + rng.sample(range(n_inputs, n_units), n_units - n_inputs)
    edges = [
        (source, order[i])
        for i in range(n_inputs, n_units)
        for source in rng.sample(order[:i], min(i, rng.randint(0, most)))
    ]
    return rng.sample(edges, len(edges))


def random_net(seed=0, n_units=24, most=6, mixed=False, dtype=torch.float64, **options):
    """Four inputs and three outputs. A `mixed` one has all aggregations, and responses."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    edges = random_edges(4, n_units, most, rng)
    if mixed:
        options = {
            "activation": rng.choices(BOUNDED, k=n_units),
            "aggregation": rng.choices(AGGREGATIONS, k=n_units),
            "response": rng.choices([1.0, -0.7, 1.3], k=n_units),
        } | options
    bias = torch.randn(n_units) / 3
    return DagNet(4, 3, edges, n_units=n_units, bias=bias, dtype=dtype, **options)


def batch(*shape, dtype=torch.float64, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, 4, dtype=dtype, generator=generator).requires_grad_()


def aggregate(how, terms, zero):
    if how == "product":
        return functools.reduce(torch.mul, terms, zero + 1)
    if how in ("sum", "mean") or not terms:
        return sum(terms, zero) / (max(len(terms), 1) if how == "mean" else 1)
    if how == "median":
        ordered = torch.stack(terms).sort(dim=0, stable=True).values
        return (ordered[(len(terms) - 1) // 2] + ordered[len(terms) // 2]) / 2
    rank = {"max": lambda term: term, "min": torch.neg, "maxabs": torch.abs}[how]
    return functools.reduce(lambda best, new: torch.where(rank(new) > rank(best), new, best), terms)


def by_edges(net, x, all_units=False):
    reads = {unit: {} for unit in range(net.n_units)}
    for edge, (source, target) in enumerate(net.edges.tolist()):
        reads[target][source] = edge
    kinds = list(zip(net.activation, net.aggregation, net.response))
    values = dict(enumerate(x.unbind(-1)))
    for unit in graphlib.TopologicalSorter(reads).static_order():
        if unit not in values:
            activation, how, response = kinds[unit]
            terms = [values[source] * net.weight[edge] for source, edge in reads[unit].items()]
            total = aggregate(how, terms, x.new_zeros(x.shape[:-1]))
            values[unit] = ACTIVATIONS[activation](net.bias[unit] + response * total)
    first = 0 if all_units else net.n_units - net.n_outputs
    return torch.stack([values[unit] for unit in range(first, net.n_units)], -1)


def with_gradients(result, *leaves):
    """The result, and each leaf's gradient of one fixed weighting of it."""
    seed = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(2))
    return result, *torch.autograd.grad(result, leaves, seed, materialize_grads=True)


def assert_like_loop(net, x, run=None, all_units=False, **tolerances):
    leaves = [leaf for leaf in (x, net.weight, net.bias) if leaf.requires_grad]
    result = net(x, all_units=all_units) if run is None else run(x)
    expected = with_gradients(by_edges(net, x, all_units), *leaves)
    torch.testing.assert_close(with_gradients(result, *leaves), expected, **tolerances)


def wide_net(n_units=6000, fan_in=40):
    """Levels that are each worth several threads."""
    torch.manual_seed(0)
    targets = torch.arange(200, n_units).repeat_interleave(fan_in)
    limits = torch.where(targets < 3000, 200, 3000)
    sources = (targets * 7 + torch.arange(fan_in).repeat(n_units - 200) * 3) % limits
    return DagNet(200, 3000, torch.stack([sources, targets], 1))
