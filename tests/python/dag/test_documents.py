"""The DagNet's page is complete, and its benchmark measures what it says."""

from pathlib import Path

import torch

from benchmarks.features import dagnet
from benchmarks.workloads import neuron_dag
from finegrad import DagNet

from .networks import ACTIVATIONS

PAGE = (Path(__file__).parents[3] / "docs/dagnet.md").read_text()


def test_the_page_names_every_activation():
    assert [name for name in ACTIVATIONS if f"`{name}`" not in PAGE] == []


def test_the_second_wiring_of_the_benchmark_leaves_no_unit_out():
    wiring = dagnet.all_needed(neuron_dag.wiring(1))
    net = DagNet(
        16, 8, [(j, i) for i, reads in wiring.items() for j in reads], "identity", weight=0.1
    )
    net(torch.ones(16)).sum().backward()
    assert net.n_edges == 4000
    assert net.bias.grad[16:].gt(0).all()


def test_the_benchmark_finds_the_loop_by_hand_in_agreement():
    assert len(list(dagnet.in_cpp(seconds=0))) == 10
