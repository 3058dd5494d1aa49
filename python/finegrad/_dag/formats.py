"""Converts a DagNet from and to sparse matrices and NetworkX graphs."""

from __future__ import annotations

import collections
import importlib
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from finegrad._dag.edits import listed
from finegrad._native import Wiring

if TYPE_CHECKING:
    from finegrad._dag.module import DagNet

NODE_ATTRIBUTES = ("bias", "activation", "aggregation", "response")


def read_sparse(matrix: Tensor) -> dict[str, Any]:
    """As everywhere in PyTorch, the repeated entries of an uncoalesced matrix add up."""
    if not isinstance(matrix, Tensor):
        raise TypeError(f"from_sparse: expected a torch tensor, got {type(matrix).__name__}.")
    if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            "from_sparse: expected a square matrix, with a row and a column for each unit, "
            f"got shape {list(matrix.shape)}."
        )
    entries = matrix.detach().to_sparse(layout=torch.sparse_coo).coalesce()
    if entries.dense_dim() > 0:
        raise ValueError("from_sparse: expected two sparse dimensions, got a hybrid tensor.")
    edges = entries.indices().flip(0).t()
    return {"edges": edges, "weight": entries.values(), "n_units": matrix.shape[0]}


def write_sparse(wiring: Wiring, values: Tensor, layout: torch.layout) -> Tensor:
    if layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise ValueError(
            f"to_sparse: expected torch.sparse_coo, sparse_csr or sparse_csc, got {layout!r}."
        )
    indices = wiring.edges().t().flip(0).to(values.device)
    shape = wiring.n_units, wiring.n_units
    matrix = torch.sparse_coo_tensor(
        indices, values.detach().clone(), shape, check_invariants=False
    )
    return matrix.coalesce().to_sparse(layout=layout)


def _end_nodes(graph: Any, side: str, given: Any) -> list[Hashable]:
    """They become columns, so a set, whose order changes from run to run, will not do."""
    given = listed(graph.graph.get(side) if given is None else given)
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(
            "from_networkx: expected lists of input and output nodes, in the order of their "
            f"columns, got {given!r:.60} for {side}."
        )
    return list(given)


def _check_keywords(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name in ("n_inputs", "n_outputs", "n_units", "edges", "labels"):
            raise TypeError(f"from_networkx: expected no {name}, which the graph determines.")
        is_many = isinstance(listed(value), Iterable) and not isinstance(value, str)
        if is_many and name in (*NODE_ATTRIBUTES, "output_activation"):
            raise TypeError(
                f"from_networkx: expected one {name} for all nodes, got {value!r:.60}. "
                "Give a node its own as an attribute."
            )


def read_networkx(
    graph: Any,
    inputs: Iterable[Hashable] | None,
    outputs: Iterable[Hashable] | None,
    activation: str,
    more: dict[str, Any],
) -> dict[str, Any]:
    """What is given in `more` serves for the nodes that lack that attribute."""
    if not hasattr(graph, "is_directed") or not graph.is_directed():
        raise TypeError(f"from_networkx: expected a networkx.DiGraph, got {type(graph).__name__}.")
    _check_keywords({"activation": activation, **more})
    inputs, outputs = _end_nodes(graph, "inputs", inputs), _end_nodes(graph, "outputs", outputs)
    ends = collections.Counter([*inputs, *outputs])
    for node, count in ends.items():
        if node not in graph or count > 1:
            problem = "is listed twice" if count > 1 else "is not in the graph"
            raise ValueError(f"from_networkx: the input or output {node!r} {problem}.")
    labels = [*inputs, *(node for node in graph if node not in ends), *outputs]
    numbers = {node: unit for unit, node in enumerate(labels)}
    attributes = [graph.nodes[node] for node in labels]
    defaults = {"aggregation": "sum", "response": 1.0, "bias": 0.0}
    parts: dict[str, Any] = {
        name: [own.get(name, more.get(name, default)) for own in attributes]
        for name, default in defaults.items()
    }
    activations: list[Any] = [activation] * (len(labels) - len(outputs))
    activations += [more.get("output_activation")] * len(outputs)
    edges = list(graph.edges(data="weight"))
    return {
        **{name: value for name, value in more.items() if name != "output_activation"},
        **parts,
        "n_inputs": len(inputs),
        "n_outputs": len(outputs),
        "n_units": len(labels),
        "labels": labels,
        "edges": [(numbers[source], numbers[target]) for source, target, _ in edges],
        "weight": more["weight"] if "weight" in more else _weights_of(edges),
        "activation": [
            own.get("activation", name) for own, name in zip(attributes, activations, strict=True)
        ],
    }


def _weights_of(edges: list[tuple[Any, Any, Any]]) -> list[float] | None:
    without = [(source, target) for source, target, weight in edges if weight is None]
    if len(without) == len(edges):
        return None
    if without:
        raise ValueError(
            f"from_networkx: expected a weight on every edge or on none, but {without[0]} has none."
        )
    return [float(weight) for _, _, weight in edges]


def write_networkx(net: DagNet) -> Any:
    """Nodes are the labels if each unit has its own, and otherwise the units' numbers."""
    graph = importlib.import_module("networkx").DiGraph()
    has_labels = net.labels is not None and len(set(net.labels) - {None}) == net.n_units
    nodes = net.labels if net.labels is not None and has_labels else range(net.n_units)
    units = zip(net.bias.tolist(), net.activation, net.aggregation, net.response, strict=True)
    for node, values in zip(nodes, units, strict=True):
        graph.add_node(node, **dict(zip(NODE_ATTRIBUTES, values, strict=True)))
    for (source, target), weight in zip(net.edges.tolist(), net.weight.tolist(), strict=True):
        graph.add_edge(nodes[source], nodes[target], weight=weight)
    graph.graph.update(inputs=list(nodes[: net.n_inputs]), outputs=list(nodes[-net.n_outputs :]))
    return graph
