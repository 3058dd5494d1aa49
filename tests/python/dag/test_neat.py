"""Networks that neat-python evolved compute the same here, and go back to it trained."""

import copy
import json
import random

import neat
import pytest
import torch
from neat.export import export_network_json
from neat.nn import FeedForwardNetwork

from benchmarks.genomes import configure, evolve
from finegrad import DagNet
from tests.fuzz import neat_fuzzer

ACTIVATIONS = list(neat.activations.ActivationFunctionSet().functions)
AGGREGATIONS = list(neat.aggregations.AggregationFunctionSet().functions)
X = torch.randn(11, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SIZES = {"num_inputs": 3, "num_outputs": 2}


@pytest.fixture(scope="module")
def config():
    """Functions that amplify rounding, such as `inv`, are tested on their own."""
    return configure(
        activation_options="sigmoid tanh gauss relu elu lelu selu softplus identity clamped hat",
        aggregation_options=" ".join(AGGREGATIONS),
        response_init_stdev=0.5,
        initial_connection="partial_direct 0.5",
        conn_delete_prob=0.3,
        node_add_prob=0.7,
        enabled_mutate_rate=0.05,
        **SIZES,
    )


@pytest.fixture(scope="module")
def genomes(config):
    return [*evolve(config, 2, seed=1), *evolve(config, 40, seed=2)]


@pytest.fixture
def genome(genomes, config):
    return copy.deepcopy(max(genomes, key=lambda g: DagNet.from_neat(g, config).n_edges))


@pytest.fixture
def export(genome, config):
    return json.loads(export_network_json(FeedForwardNetwork.create(genome, config)))


def activate(genome, config, x=X):
    network = FeedForwardNetwork.create(genome, config)
    return torch.tensor([network.activate(row) for row in x.tolist()], dtype=torch.float64)


def imported(*source):
    return DagNet.from_neat(*source, dtype=torch.float64)


def test_evolved_genomes_as_objects_and_as_json(genomes, config, tmp_path):
    seen, has_bare_node = set(), False
    for genome in genomes:
        network, path = FeedForwardNetwork.create(genome, config), tmp_path / "network.json"
        text = export_network_json(network, str(path))
        for source in (
            (genome, config),
            [network],
            [text],
            [json.loads(text)],
            [path],
            [str(path)],
        ):
            net = imported(*source)
            torch.testing.assert_close(net(X), activate(genome, config))
        assert (net.labels[:3], net.labels[-2:]) == ((-1, -2, -3), (0, 1))
        seen.update(net.aggregation)
        has_bare_node |= any(not links for *_, links in network.node_evals)
    assert seen == set(AGGREGATIONS)
    assert has_bare_node


def test_a_generation_in_one_call(genomes, config):
    results = DagNet.population([imported(genome, config) for genome in genomes], X)
    torch.testing.assert_close(results, torch.stack([activate(g, config) for g in genomes]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_over_its_whole_range(name):
    function = getattr(neat.activations, name + "_activation")
    node = 0, function, neat.aggregations.sum_aggregation, 0.0, 1.0, [(-1, 1.0)]
    network = FeedForwardNetwork([-1], [0], [node])
    values = [0.0, 1e-9, 11.9, 12.1, 59.0, 61.0, 500.0, *(i / 7 for i in range(30))]
    x = torch.tensor([[sign * value] for value in values for sign in (1, -1)], dtype=torch.float64)
    expected = torch.tensor([network.activate(row) for row in x.tolist()], dtype=torch.float64)
    torch.testing.assert_close(imported(network)(x), expected, rtol=1e-12, atol=1e-15)
    torch.testing.assert_close(DagNet.from_neat(network)(x.float()), expected.float())


@pytest.mark.parametrize("name", AGGREGATIONS)
@pytest.mark.parametrize("degree", range(4))
def test_each_aggregation_of_few_or_no_inputs(name, degree):
    links = [(-1, 1.0), (-2, -1.0), (-3, 0.5)][:degree]
    function = getattr(neat.aggregations, name + "_aggregation")
    node = 0, neat.activations.identity_activation, function, 0.25, -2.0, links
    network = FeedForwardNetwork([-1, -2, -3], [0, 1], [node])
    x = torch.cat([X, X.new_ones(1, 3)])
    expected = torch.tensor([network.activate(row) for row in x.tolist()], dtype=torch.float64)
    torch.testing.assert_close(imported(network)(x), expected)


def test_trained_weights_go_back_to_the_genome(genomes, config):
    gains = []
    for genome in copy.deepcopy(genomes[::3]):
        net, before = imported(genome, config), activate(genome, config).square().mean()
        optimizer = torch.optim.Adam(net.parameters(), 0.02)
        for _ in range(15):
            optimizer.zero_grad()
            net(X).square().mean().backward()
            optimizer.step()
        net.write_to_genome(genome)
        torch.testing.assert_close(activate(genome, config), net(X))
        gains.append(before - net(X).square().mean())
        assert all(type(gene.weight) is float for gene in genome.connections.values())
    assert torch.stack(gains).median() > 0


def test_writing_back_untrained_float32_changes_nothing(genome, config, export):
    before = str(genome)
    DagNet.from_neat(export).write_to_genome(genome)
    assert str(genome) == before


def test_removals_disable_connections(genome, config):
    net = imported(genome, config)
    net.remove_edges(net.edges[::3])
    net.remove_units([3])
    net.write_to_genome(genome)
    torch.testing.assert_close(activate(genome, config), net(X))


@pytest.mark.parametrize("fault", ["unit", "connection", "function", "nan", "labels"])
def test_a_write_that_does_not_fit_changes_nothing(genome, config, fault):
    net = imported(genome, config)
    net.weight.data += 1
    if fault == "unit":
        net.add_units()
    elif fault == "connection":
        del genome.connections[tuple(net.labels[unit] for unit in net.edges[-1])]
    elif fault == "function":
        genome.nodes[1].activation = "cube"
    elif fault == "nan":
        net.bias.data[-1] = torch.nan
    else:
        net.labels = None
    before = str(genome)
    with pytest.raises(ValueError, match="write_to_genome: "):
        net.write_to_genome(genome)
    assert str(genome) == before


def test_recurrent_networks_are_refused_by_name(genome, config):
    recurrent = neat.nn.RecurrentNetwork.create(genome, config)
    for source, message in (
        ([recurrent], "a RecurrentNetwork, which is recurrent"),
        ([neat.ctrnn.CTRNN([-1], [0], {})], "a CTRNN, which is recurrent"),
        ([export_network_json(recurrent)], "the network_type 'recurrent'"),
        ([genome, configure(feed_forward=False, **SIZES)], "feed_forward = False"),
    ):
        with pytest.raises(ValueError, match=message):
            DagNet.from_neat(*source)
    genome.connections[0, 0] = next(gene for gene in genome.connections.values() if gene.enabled)
    with pytest.raises(ValueError, match="the cycle 0 -> 0, which is recurrent"):
        DagNet.from_neat(genome, config)


def relu_activation(z):
    """Under the name of one of neat-python's own."""
    return 2 * z


@pytest.mark.parametrize("kind", ["activation", "aggregation"])
def test_a_custom_function_is_refused_by_name(genome, config, kind):
    config = copy.deepcopy(config)
    getattr(config.genome_config, "add_" + kind)("doubled", relu_activation)
    setattr(genome.nodes[1], kind, "doubled")
    with pytest.raises(ValueError, match=f"node 1 has the custom {kind} 'doubled'"):
        DagNet.from_neat(genome, config)
    network = FeedForwardNetwork.create(genome, config)
    for source in (network, export_network_json(network)):
        with pytest.raises(ValueError, match=f"node 1 has the custom {kind} 'relu"):
            DagNet.from_neat(source)


def test_a_file_reads_the_same_however_it_was_saved(export, tmp_path):
    expected = imported(export)(X)
    export["nodes"].reverse()
    export["connections"][0]["to"] *= 1.0
    export["connections"].append({"from": 0, "to": 0, "weight": 1, "enabled": False})
    export["metadata"] = {"name": "réseau"}
    text = json.dumps(export, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        (tmp_path / "réseau.json").write_bytes(text.encode(encoding))
        assert torch.equal(imported(tmp_path / "réseau.json")(X), expected)
    assert torch.equal(imported("\ufeff " + text)(X), expected)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data.pop("topology"), "the export lacks 'topology'"),
        (lambda data: data.update(format_version="2.0"), "format_version 1.x"),
        (lambda data: data.update(network_type="forward"), "network_type 'feedforward'"),
        (lambda data: data.update(nodes={}), "expected a list for 'nodes'"),
        (lambda data: data["topology"].update(num_inputs=5), "num_inputs is 5"),
        (lambda data: data["topology"].update(output_keys=[0, 0]), "distinct keys"),
        (lambda data: data["topology"].update(output_keys=[0, 999]), "output 999 is missing"),
        (lambda data: data["nodes"].append(data["nodes"][0]), "listed twice"),
        (lambda data: data["nodes"][0].update(bias="1"), "a finite number for 'bias' of node"),
        (lambda data: data["nodes"][0].update(activation="relu"), "expected an object"),
        (lambda data: data["connections"][1].update(weight=float("nan")), r"connections\[1\]"),
        (lambda data: data["connections"][1].update(weight=-(10**400)), r"connections\[1\]"),
        (lambda data: data["connections"][0].update(enabled="false"), "true or false"),
        (lambda data: data["connections"][0].update(to=999), "to 999 names a node that is missing"),
        (lambda data: data["connections"][0].update(to=-1), "leads into an input"),
        (lambda data: data["connections"].append(data["connections"][0]), "duplicate"),
        (lambda data: data["connections"][0].update({"from": 1, "to": 1}), "cycle 1 -> 1"),
    ],
)
def test_a_malformed_export_is_refused_with_the_cause(export, damage, message):
    damage(export)
    with pytest.raises(ValueError, match=message):
        DagNet.from_neat(json.dumps(export))


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "network.json is not valid JSON"),
        (b'{"format_version": "1.0", "nod', "line 1 column"),
        (b"\x80\x04pickle", "not valid JSON"),
        ('{"name": "réseau"}'.encode("cp1252"), "'utf-8' codec can't decode byte 0xe9"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"nodes": [], "nodes": [1]}', "two values for 'nodes'"),
        (b"[]", "expected an object for the export"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_export_is_refused(content, message, tmp_path):
    (tmp_path / "network.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        DagNet.from_neat(tmp_path / "network.json")


def test_an_export_with_any_value_changed_is_read_faithfully_or_refused():
    rng, seeds = random.Random(0), neat_fuzzer.seeds()
    assert all(map(neat_fuzzer.check, seeds))
    changed = (neat_fuzzer.with_a_value_changed(seeds[0], rng) for _ in range(500))
    assert set(map(neat_fuzzer.check, changed)) == {True, False}


def test_other_objects_are_refused(genome):
    with pytest.raises(TypeError, match="neat.Config as the second argument"):
        DagNet.from_neat(genome)
    with pytest.raises(TypeError, match="got int"):
        DagNet.from_neat(3)
