"""`DagNet.from_neat` refuses JSON only with a ValueError, and otherwise gives the file's network.

As a program it runs under atheris, which is libFuzzer for Python, and takes libFuzzer's options.
"""

import json
import random
import sys
from pathlib import Path

import torch

from finegrad import DagNet
from finegrad._dag import edits, neat

ODD_VALUES = (
    *(None, True, False, "", "sum", "median", "sigmoid", "2.0", "\0", "\ud800", [], {}, [0], [[]]),
    *(-2, -1, 0, 1, 2, 7, 1.0, 0.5, 2**63, 10**400, 1e308, float("inf"), float("nan")),
)


def seeds():
    def node(key, activation, aggregation):
        functions = {"activation": activation, "aggregation": aggregation}
        named = {kind: {"name": name, "custom": False} for kind, name in functions.items()}
        return {"id": key, "bias": key / 4, "response": 1.5, **named}

    export = {
        "format_version": "1.0",
        "network_type": "feedforward",
        "topology": {"num_inputs": 2, "num_outputs": 1, "input_keys": [-1, -2], "output_keys": [0]},
        "nodes": [node(0, "tanh", "sum"), node(7, "relu", "max"), {"id": -1}],
        "connections": [
            {"from": source, "to": target, "weight": source + 0.5, "enabled": source != 0}
            for source, target in [(-1, 7), (-2, 7), (7, 0), (0, 7)]
        ],
    }
    return [json.dumps(export).encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]


def check(data):
    """Whether it is accepted."""
    try:
        net = DagNet.from_neat(data, dtype=torch.float64)
    except ValueError as error:
        assert str(error).startswith(("from_neat: ", "DagNet: "))
        return False
    export, keys = json.loads(data), net.labels
    assert list(keys[: net.n_inputs]) == export["topology"]["input_keys"]
    assert list(keys[-net.n_outputs :]) == export["topology"]["output_keys"]
    links = [link for link in export["connections"] if link["enabled"]]
    pairs = [(keys[source], keys[target]) for source, target in net.edges.tolist()]
    assert pairs == [(link["from"], link["to"]) for link in links]
    assert net.weight.tolist() == [float(link["weight"]) for link in links]
    nodes = {node["id"]: node for node in export["nodes"]}
    for unit in range(net.n_inputs, net.n_units):
        node = nodes[keys[unit]]
        assert net.bias[unit].item() == float(node["bias"])
        assert net.response[unit] == float(node["response"])
        assert net.activation[unit].removeprefix("neat_") == node["activation"]["name"]
        assert net.aggregation[unit] == node["aggregation"]["name"]
    assert net(torch.ones(net.n_inputs, dtype=torch.float64)).shape == (net.n_outputs,)
    return True


def with_a_value_changed(data, rng):
    """Changing bytes seldom leaves JSON, so this replaces, removes or repeats one of its values."""
    owner = root = [json.loads(data)]
    key = 0
    while isinstance(owner[key], dict | list) and owner[key] and rng.random() < 0.9:
        owner = owner[key]
        key = rng.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
    choice = rng.random()
    if choice < 0.15 and owner is not root:
        del owner[key]
    elif choice < 0.4 and isinstance(owner, list):
        owner.append(owner[key])
    else:
        owner[key] = rng.choice(ODD_VALUES)
    return json.dumps(root[0]).encode()


def main():
    import atheris

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        try:
            if rng.random() < 0.7:
                return with_a_value_changed(data, rng)[:max_size]
        except (ValueError, RecursionError):
            pass
        return atheris.Mutate(data, max_size)

    for module in neat, edits:
        for function in vars(module).values():
            if hasattr(function, "__code__") and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    Path("corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(f"corpus/seed{number}").write_bytes(seed)
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
