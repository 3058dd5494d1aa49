"""Networks that a release stored open in every later one. Never write those in stored/ again."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from finegrad import DagNet
from finegrad._dag import pickles

from .networks import random_net

STORED = Path(__file__).parent / "stored"
# The files hold their numbers.
ACTIVATIONS = """identity tanh sigmoid relu leaky_relu elu selu gelu silu softplus sin exp abs
square cube clamped hat inv neat_sigmoid neat_tanh neat_sin neat_gauss neat_lelu neat_softplus
neat_exp neat_log""".split()
AGGREGATIONS = "sum mean product max min maxabs median".split()


def the_stored_network():
    """Two inputs, and an output of each activation."""
    count = len(ACTIVATIONS)
    return DagNet(
        2,
        count,
        [(source, 2 + unit) for unit in range(count) for source in (1, 0)],
        [None, None, *ACTIVATIONS],
        aggregation=["sum", "sum", *(AGGREGATIONS * 4)[:count]],
        response=[1, 1, *(1 + unit / 32 for unit in range(count))],
        weight=torch.arange(2 * count) / 64 - 0.25,
        bias=torch.arange(2 + count) / 128,
        labels=["x", "é", *range(count)],
    )


def assert_is_the_stored_network(net):
    expected, x = the_stored_network(), torch.tensor([[0.5, -1.0], [2.0, 0.25]])
    for name in ("n_inputs", "n_outputs", "activation", "aggregation", "response"):
        assert getattr(net, name) == getattr(expected, name)
    assert torch.equal(net.edges, expected.edges)
    assert torch.equal(net(x), expected(x))


def test_a_state_dict_of_format_1():
    net = DagNet(2, len(ACTIVATIONS), [])
    net.load_state_dict(safetensors.torch.load_file(STORED / "state_1.safetensors"))
    assert_is_the_stored_network(net)


def test_a_whole_module_of_format_1_needs_trust_only_in_its_class():
    with torch.serialization.safe_globals([DagNet]):
        net = torch.load(STORED / "module_1.pt", weights_only=True)
    assert_is_the_stored_network(net)
    assert net.labels == the_stored_network().labels
    assert net.add_units().units[2] == -1


def test_a_pickle_names_nothing_private():
    net = random_net()
    assert b"finegrad._" not in pickle.dumps((net, net.add_units()))


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "FORMAT", 2)
        stored = pickle.dumps(random_net())
    with pytest.raises(ValueError, match="got one of format 2. Load it with the newer finegrad"):
        pickle.loads(stored)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_does_not_lay_the_wiring_out_again(duplicate):
    net = random_net()
    assert duplicate(net)._wiring is net._wiring
