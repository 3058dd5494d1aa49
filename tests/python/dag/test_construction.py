"""The forms that a network can be given in and converted to, and the errors for wrong ones."""

import networkx as nx
import numpy as np
import pytest
import torch

from finegrad import DagNet

from .networks import batch, random_net

EDGES = [(3, 4), (0, 3), (3, 2), (1, 2), (2, 4)]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        np.array,
        torch.tensor,
        lambda edges: np.array(edges[::-1], dtype=np.uint16)[::-1],
        lambda edges: torch.tensor(edges, dtype=torch.int16).t().contiguous().t(),
        lambda edges: [np.array(edge) for edge in edges],
        lambda edges: list(torch.tensor(edges)),
    ],
)
def test_edges_come_in_any_form_and_keep_their_order(form):
    net = DagNet(np.int64(2), 1, form(EDGES))
    assert net.edges.tolist() == [list(edge) for edge in EDGES]
    assert (net.weight.shape, net.bias.shape) == ((5,), (5,))
    assert net.activation == ("identity", "identity", "tanh", "tanh", "identity")


def test_first_weights_follow_the_seed_and_the_fan_in():
    edges = [(j, 400) for j in range(400)] + [(0, i) for i in range(401, 801)]
    torch.manual_seed(0)
    net = DagNet(400, 1, edges)
    assert net.weight.detach().view(2, 400).std(1).tolist() == pytest.approx([0.05, 1], rel=0.15)
    first = net.weight.detach().clone()
    torch.manual_seed(0)
    net.reset_parameters()
    assert torch.equal(net.weight, first)


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((2, 1, [(0, 5), (5, 3), (3, 4), (4, 5), (4, 6)]), {}, "cycle 3 -> 4 -> 5 -> 3"),
        ((2, 1, [(0, 4), (2, 3), (3, 2)]), {}, "cycle 2 -> 3 -> 2"),
        ((2, 1, [(2, 2)]), {}, "cycle 2 -> 2"),
        ((0, 1, [(i, (i + 1) % 999) for i in range(999)]), {}, r"23 -> \(975 more\) -> 0"),
        ((2, 1, [(2, 1)]), {}, r"\(2, 1\) leads into an input"),
        ((2, 1, [(0, 2), (1, 2), (0, 2)]), {}, r"\(0, 2\) is a duplicate"),
        ((2, 1, [(-1, 2)]), {}, r"\(-1, 2\) is out of range"),
        ((2, 1, [(0, 5)]), {"n_units": 5}, "out of range: expected units from 0 to 4"),
        ((2, 1, [(0, 10**8)]), {}, "out of range"),
        ((2, 1, [(0, 10**30)]), {}, "out of range"),
        ((2, 1, [(0.0, 2.0)]), {}, "two integers"),
        ((2, 1, [(0, 2, 0.5)]), {}, "two integers"),
        ((2, 1, [{0, 2}]), {}, "two integers"),
        ((2, 1, torch.ones(3, 2)), {}, "got float32"),
        ((2, 1, torch.ones(2, 3).long()), {}, r"\[E, 2\]"),
        ((2, 1, None), {}, "sequence or"),
        ((2, 1, {(0, 2): 0.5}), {}, "got dict"),
        ((2, 0, []), {}, "n_outputs >= 1"),
        ((-2, 1, []), {}, "n_inputs >= 0"),
        ((2.0, 1, []), {}, "an integer for n_inputs"),
        ((2, 1, []), {"n_units": 2}, "expected from 3"),
        ((2, 1, EDGES, "tahn"), {}, "got 'tahn'. Use one of identity, tanh"),
        ((2, 1, EDGES, torch.tanh), {}, "expected the name of a function"),
        ((2, 1, EDGES, ["tanh"] * 3), {}, "each of the 5 units, inputs included, got 3"),
        ((2, 1, EDGES), {"aggregation": "avg"}, "known aggregation"),
        ((2, 1, EDGES), {"response": float("nan")}, "finite response"),
        ((2, 1, EDGES), {"weight": [1.0, 2.0]}, "one weight or 5"),
        ((2, 1, EDGES), {"response": dict.fromkeys(range(5), 0.5)}, "each unit, got a dict"),
        ((2, 1, EDGES), {"response": {1, 2, 3, 4, 5}}, "each unit, got a set"),
        ((2, 1, EDGES), {"response": None}, "a number for response"),
        ((2, 1, EDGES), {"weight": {(0, 3): 1.0}}, "a tensor for weight"),
        ((2, 1, torch.eye(3).to_sparse()), {}, "use DagNet.from_sparse"),
        ((2, 1, EDGES), {"labels": "ab"}, "a label for each"),
        ((2, 1, EDGES), {"dtype": torch.int64}, "floating-point dtype"),
    ],
)
def test_a_wrong_network_is_refused_with_the_cause(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DagNet(*arguments, **options)


@pytest.mark.parametrize(
    "x, message",
    [
        (torch.zeros(3, 5), r"expected x of shape \[..., 2\].*got \[3, 5\]"),
        (torch.zeros(3, 5, device="meta"), r"expected x of shape \[..., 2\].*got \[3, 5\]"),
        (torch.zeros(()), r"expected x of shape \[..., 2\]"),
        (torch.zeros(3, 2).double(), "float64 x and float32 parameters"),
        (torch.zeros(3, 2).long(), "torch.int64 x"),
        (torch.zeros(3, 2, device="meta"), "x on meta"),
        (torch.eye(2).to_sparse(), "expected a dense tensor"),
        ([[0.0, 1.0]], "expected a tensor, got list"),
    ],
)
def test_a_wrong_input_is_refused_with_the_cause(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DagNet(2, 1, EDGES)(x)


def test_a_weight_of_another_size_is_refused():
    net = DagNet(2, 1, EDGES)
    net.weight = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(ValueError, match=r"expected a weight of shape \[5\]"):
        net(torch.zeros(2))


@pytest.mark.parametrize(
    "others, message",
    [
        (None, "population of one or more"),
        ([DagNet(3, 1, [])], "DagNet 1 of the population: expected x of shape"),
        ([DagNet(2, 2, [])], "DagNet 1 of the population: expected 1 outputs"),
        ([DagNet(2, 1, []).double()], "float32 x and float64 parameters"),
        ([torch.nn.Linear(2, 1)], "expected DagNets, got Linear"),
    ],
)
def test_a_population_must_fit_together(others, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DagNet.population([] if others is None else [DagNet(2, 1, EDGES), *others], torch.zeros(2))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_matrix_both_ways(layout):
    net = random_net()
    net.weight.data[0] = 0
    sources, targets = net.edges.t()
    matrix = net.to_sparse(layout)
    assert (matrix.layout, matrix.shape, len(matrix.values())) == (layout, (24, 24), net.n_edges)
    assert torch.equal(matrix.to_dense()[targets, sources], net.weight)
    other = DagNet.from_sparse(matrix, 4, 3, bias=net.bias)
    assert (other.n_edges, other.weight.dtype) == (net.n_edges, torch.float64)
    torch.testing.assert_close(other(batch(5)), net(batch(5)))

    assert net.sparse_grad(layout) is None
    net(batch(5)).sum().backward()
    gradient = net.sparse_grad(layout)
    assert torch.equal(*(m.to_sparse_coo().coalesce().indices() for m in (gradient, matrix)))
    assert torch.equal(gradient.to_dense()[targets, sources], net.weight.grad)


def test_a_matrix_is_copied_and_its_repeated_entries_add_up():
    matrix = torch.sparse_coo_tensor([[2, 2, 2], [1, 0, 1]], [1.0, 2.0, 3.0], (4, 4))
    net = DagNet.from_sparse(matrix, 2, 2)
    assert (net.edges.tolist(), net.weight.tolist()) == ([[0, 2], [1, 2]], [2, 4])
    net.to_sparse().values().zero_()
    assert net(torch.ones(2)).tolist() == [6, 0]
    with pytest.raises(ValueError, match="square matrix"):
        DagNet.from_sparse(torch.ones(3, 4).to_sparse(), 2, 1)


def test_a_networkx_graph_with_any_nodes():
    graph = nx.DiGraph()
    graph.add_weighted_edges_from([("sum", "out", 2), ("b", "sum", 3), (("a", 1), "sum", -1)])
    graph.nodes["sum"].update(bias=0.5, activation="relu")
    net = DagNet.from_networkx(graph, [("a", 1), "b"], ["out"])
    assert net.labels == (("a", 1), "b", "sum", "out")
    assert net(torch.tensor([[1.0, 2.0], [9.0, 0.0]])).tolist() == [[11], [0]]
    assert set(net.to_networkx().edges(data="weight")) == set(graph.edges(data="weight"))


def test_a_networkx_graph_both_ways():
    net = random_net(mixed=True)
    graph = net.to_networkx()
    other = DagNet.from_networkx(graph, dtype=torch.float64)
    torch.testing.assert_close(other(batch(5)), net(batch(5)))
    assert DagNet.from_networkx(graph, torch.arange(4), [23]).labels[:4] == (0, 1, 2, 3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"bias": [1.0, 2.0]}, "one bias for all nodes"),
        ({"activation": ["relu", "relu"]}, "one activation for all nodes"),
        ({"labels": "xy"}, "expected no labels"),
    ],
)
def test_keywords_for_a_graph_cannot_go_by_unit(options, message):
    with pytest.raises(TypeError, match=message):
        DagNet.from_networkx(nx.DiGraph(["az"]), ["a"], ["z"], **options)


@pytest.mark.parametrize(
    "graph, inputs, message",
    [
        (nx.DiGraph(["ab", "bc", "cb", "cz"]), ["a"], "cycle 'b' -> 'c' -> 'b'"),
        (nx.DiGraph(["ba", "az"]), ["a"], r"\('b', 'a'\) leads into an input"),
        (nx.MultiDiGraph(["az", "az"]), ["a"], "duplicate"),
        (nx.Graph(["az"]), ["a"], "expected a networkx.DiGraph, got Graph"),
        (nx.DiGraph(["az"]), ["q"], "'q' is not in the graph"),
        (nx.DiGraph(["az"]), ["z"], "'z' is listed twice"),
        (nx.DiGraph(["az"]), None, "got None for inputs"),
        (nx.DiGraph(["az", "bz"]), {"a", "b"}, "in the order of their columns"),
        (nx.DiGraph(["az"]), 1, "expected lists of input and output nodes"),
        (nx.DiGraph([("a", "z", {"weight": 1}), ("b", "z")]), ["a"], "on every edge or on none"),
    ],
)
def test_a_wrong_graph_is_refused_in_its_own_names(graph, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DagNet.from_networkx(graph, inputs, ["z"])
