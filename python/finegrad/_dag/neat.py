"""Reads neat-python's feed-forward networks, and writes trained values back to a genome."""

from __future__ import annotations

import graphlib
import importlib
import json
import numbers
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from finegrad._dag.module import DagNet

# Where neat-python's function differs from the usual one of that name, a DagNet has both.
_SCALED = ("sigmoid", "tanh", "sin", "gauss", "lelu", "softplus", "exp", "log")
_USUAL = ("identity", "relu", "elu", "selu", "clamped", "inv", "abs", "hat", "square", "cube")
_AGGREGATIONS = ("sum", "product", "max", "min", "maxabs", "median", "mean")
FUNCTIONS = {
    "activation": {name: "neat_" + name for name in _SCALED} | {name: name for name in _USUAL},
    "aggregation": {name: name for name in _AGGREGATIONS},
}


class Node(NamedTuple):
    activation: str = "identity"
    aggregation: str = "sum"
    bias: float = 0.0
    response: float = 1.0


def read(source: Any, config: Any) -> dict[str, Any]:
    """The arguments of a DagNet."""
    if isinstance(source, str | bytes | os.PathLike):
        return _read_export(_load(source))
    if isinstance(source, Mapping):
        return _read_export(source)
    kinds = [kind.__name__ for kind in type(source).__mro__]
    if "FeedForwardNetwork" in kinds:
        return _read_network(source)
    if {"RecurrentNetwork", "CTRNN", "IZNN"} & set(kinds):
        raise _recurrent(f"a {kinds[0]}")
    if not hasattr(source, "connections") or not hasattr(source, "nodes"):
        raise TypeError(
            "from_neat: expected a genome, a FeedForwardNetwork or an export as JSON, "
            f"got {kinds[0]}."
        )
    return _read_genome(source, config)


def _recurrent(what: str) -> ValueError:
    return ValueError(
        f"from_neat: expected a feed-forward network, got {what}, which is recurrent. "
        "Evolve with feed_forward = True, and use FeedForwardNetwork."
    )


def _function(kind: str, key: Any, name: str, is_custom: bool) -> str:
    if is_custom or name not in FUNCTIONS[kind]:
        raise ValueError(
            f"from_neat: node {key} has the custom {kind} {name!r}. Only neat-python's own can be "
            f"imported: {', '.join(FUNCTIONS[kind])}."
        )
    return FUNCTIONS[kind][name]


def _arguments(
    inputs: list[Any],
    outputs: list[Any],
    nodes: dict[Any, Node],
    links: list[tuple[Any, Any, float]],
) -> dict[str, Any]:
    """An output that neat-python never evaluates stays zero."""
    ends = {*inputs, *outputs}
    if len(ends) < len(inputs) + len(outputs):
        raise ValueError(f"from_neat: expected distinct keys, got {inputs} and {outputs}.")
    labels = [*inputs, *sorted(key for key in nodes if key not in ends), *outputs]
    units = {key: unit for unit, key in enumerate(labels)}
    for source, target, _ in links:
        if source not in units or (target not in nodes and target not in inputs):
            raise ValueError(
                f"from_neat: the connection from {source} to {target} names a node that is missing."
            )
    columns = zip(*(nodes.get(key, Node()) for key in labels), strict=True)
    return {
        **dict(zip(Node._fields, columns, strict=False)),
        "n_inputs": len(inputs),
        "n_outputs": len(outputs),
        "n_units": len(labels),
        "labels": labels,
        "edges": [(units[source], units[target]) for source, target, _ in links],
        "weight": [weight for _, _, weight in links],
    }


def _read_genome(genome: Any, config: Any) -> dict[str, Any]:
    if not hasattr(config, "genome_config"):
        raise TypeError("from_neat: expected a genome's neat.Config as the second argument.")
    if not config.genome_config.feed_forward:
        raise _recurrent("a genome whose config has feed_forward = False")
    # neat-python would leave the nodes of a cycle out, and say nothing.
    order: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for (source, target), gene in genome.connections.items():
        if gene.enabled:
            order.add(target, source)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        raise _recurrent(
            "a genome with the cycle " + " -> ".join(map(str, error.args[1]))
        ) from None
    network = importlib.import_module("neat.nn").FeedForwardNetwork.create(genome, config)
    return _read_network(network, genome.nodes)


def _read_network(network: Any, genes: Mapping[Any, Any] | None = None) -> dict[str, Any]:
    def name_of(kind: str, key: Any, function: Any) -> str:
        name = getattr(function, "__name__", repr(function))
        if getattr(function, "__module__", None) == f"neat.{kind}s":
            return _function(kind, key, name.removesuffix("_" + kind), False)
        return _function(kind, key, name if genes is None else getattr(genes[key], kind), True)

    nodes, links = {}, []
    pending = {key for key, *_ in network.node_evals}
    for key, activation, aggregation, bias, response, reads in network.node_evals:
        for source, weight in reads:
            if source in pending:
                raise _recurrent(f"one whose node {key} reads the previous value of node {source}")
            links.append((source, key, weight))
        pending.discard(key)
        functions = name_of("activation", key, activation), name_of("aggregation", key, aggregation)
        nodes[key] = Node(*functions, bias, response)
    return _arguments(list(network.input_nodes), list(network.output_nodes), nodes, links)


def _load(source: str | bytes | os.PathLike[str]) -> Any:
    if isinstance(source, str) and source.lstrip("\ufeff \t\r\n")[:1] in ("{", "[", ""):
        source = source.encode()
    name, text = (
        ("the text", source) if isinstance(source, bytes) else (source, Path(source).read_bytes())
    )
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"from_neat: {name} is not valid JSON: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"an object has two values for {name!r}")
        fields[name] = value
    return fields


_KINDS: dict[str, Any] = {
    "an object": Mapping,
    "a list": list | tuple,
    "a string": str,
    "true or false": bool,
    "an integer": numbers.Integral,
    "a finite number": numbers.Real,
}


def _checked(value: Any, kind: str, place: str) -> Any:
    if kind == "an integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    fits = isinstance(value, _KINDS[kind]) and isinstance(value, bool) == (_KINDS[kind] is bool)
    if not fits or (kind == "a finite number" and not abs(value) <= sys.float_info.max):
        raise ValueError(f"from_neat: expected {kind} for {place}, got {value!r:.60}.")
    return value


def _field(owner: Any, place: str, name: str, kind: str) -> Any:
    if name not in _checked(owner, "an object", place):
        raise ValueError(
            f"from_neat: {place} lacks {name!r}. Expected what export_network_json writes."
        )
    return _checked(owner[name], kind, f"{name!r} of {place}")


def _exported_keys(topology: Any, side: str) -> list[int]:
    keys = _field(topology, "the topology", f"{side}_keys", "a list")
    count = _field(topology, "the topology", f"num_{side}s", "an integer")
    if count != len(keys):
        raise ValueError(
            f"from_neat: num_{side}s is {count}, but there are {len(keys)} {side}_keys."
        )
    return [_checked(key, "an integer", f"each of the {side}_keys") for key in keys]


def _exported_node(node: Any, key: int) -> Node:
    def function(kind: str) -> str:
        given, place = _field(node, f"node {key}", kind, "an object"), f"the {kind} of node {key}"
        name = _field(given, place, "name", "a string")
        return _function(kind, key, name, _field(given, place, "custom", "true or false"))

    values = (_field(node, f"node {key}", name, "a finite number") for name in ("bias", "response"))
    return Node(function("activation"), function("aggregation"), *values)


def _read_export(data: Any) -> dict[str, Any]:
    version = _field(data, "the export", "format_version", "a string")
    if version.split(".")[0] != "1":
        raise ValueError(f"from_neat: expected format_version 1.x, got {version!r}.")
    kind = _field(data, "the export", "network_type", "a string")
    if kind in ("recurrent", "ctrnn", "iznn"):
        raise _recurrent(f"the network_type {kind!r}")
    if kind != "feedforward":
        raise ValueError(f"from_neat: expected the network_type 'feedforward', got {kind!r}.")
    topology = _field(data, "the export", "topology", "an object")
    inputs, outputs = _exported_keys(topology, "input"), _exported_keys(topology, "output")
    nodes, links, is_input = {}, [], set(inputs)
    for i, node in enumerate(_field(data, "the export", "nodes", "a list")):
        if (key := _field(node, f"nodes[{i}]", "id", "an integer")) in nodes:
            raise ValueError(f"from_neat: node {key} is listed twice.")
        nodes[key] = Node() if key in is_input else _exported_node(node, key)
    if missing := [key for key in outputs if key not in nodes]:
        raise ValueError(f"from_neat: the output {missing[0]} is missing from the nodes.")
    for i, link in enumerate(_field(data, "the export", "connections", "a list")):
        place = f"connections[{i}]"
        if _field(link, place, "enabled", "true or false"):
            source, target = (_field(link, place, end, "an integer") for end in ("from", "to"))
            links.append((source, target, _field(link, place, "weight", "a finite number")))
    return _arguments(inputs, outputs, nodes, links)


def write(net: DagNet, genome: Any) -> None:
    """Afterwards the genome computes what `net` does. All that can fail comes before any change."""
    if not hasattr(genome, "connections") or not hasattr(genome, "nodes"):
        raise TypeError(f"write_to_genome: expected a genome, got {type(genome).__name__}.")
    if net.labels is None:
        raise ValueError(
            "write_to_genome: expected a network that from_neat made, with its labels."
        )
    keys = net.labels
    nodes = [_node_gene(genome, *unit) for unit in _units_of(net, keys)]
    pairs = [(keys[source], keys[target]) for source, target in net.edges.tolist()]
    for pair in pairs:
        if pair not in genome.connections:
            raise ValueError(
                f"write_to_genome: the genome has no connection {pair}. Only neat-python can add "
                "genes, so write to the genome that was imported, before adding edges."
            )
    connections = [genome.connections[pair] for pair in pairs]
    changes = [
        *_changes(connections, "weight", net.weight),
        *_changes(nodes, "bias", net.bias[net.n_inputs :]),
    ]
    for gene, name, value in changes:
        setattr(gene, name, value)
    present, units = set(pairs), set(keys)
    for pair, gene in genome.connections.items():
        if pair[1] in units:
            gene.enabled = pair in present


def _units_of(net: DagNet, keys: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return list(zip(keys, net.activation, net.aggregation, net.response, strict=True))[
        net.n_inputs :
    ]


def _node_gene(genome: Any, key: Any, *own: Any) -> Any:
    if (gene := genome.nodes.get(key)) is None:
        what = "a unit that was added later" if key is None else f"node {key!r}"
        raise ValueError(
            f"write_to_genome: the genome lacks {what}. Write to the genome that was imported."
        )
    theirs = FUNCTIONS["activation"].get(gene.activation), gene.aggregation, gene.response
    if theirs != own:
        raise ValueError(
            f"write_to_genome: expected node {key} to have the functions and response "
            f"{own}, got {theirs}. Write to the genome that was imported."
        )
    return gene


def _changes(genes: list[Any], name: str, values: Tensor) -> list[tuple[Any, str, float]]:
    """A gene keeps its own digits if the network holds just their rounding."""
    if not values.isfinite().all():
        raise ValueError(f"write_to_genome: expected a finite {name}, but training has diverged.")
    before = torch.tensor([getattr(gene, name) for gene in genes], dtype=values.dtype, device="cpu")
    rows = zip(genes, before.tolist(), values.tolist(), strict=True)
    return [(gene, name, new) for gene, old, new in rows if new != old]
