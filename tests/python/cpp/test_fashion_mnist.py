"""From the same weights, the C++ example's first losses are those of plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.fashion_mnist import DATA, make_net, read_batches, train
from tests.python.workloads.test_fashion_mnist import AllPlanesAtOnce

from . import run_program

BATCHES = 5


def test_the_first_losses_are_pytorchs(tmp_path):
    torch.manual_seed(0)
    net = make_net(lambda _: AllPlanesAtOnce())
    weights = tmp_path / "weights.safetensors"
    save_file(net.state_dict(), weights)
    done = run_program(
        "examples/fashion_mnist", f"--batches={BATCHES}", "--load", weights, "--save", weights
    )

    expected = list(train(net, read_batches(DATA / "train")[:BATCHES]))
    losses = [float(word) for word in done.stdout.split("first losses")[1].split()]
    # A convolution's last bit can turn a vote in a plane, so the losses drift apart.
    assert losses == pytest.approx(expected, rel=1e-3)
    assert f"{BATCHES}/{BATCHES}" in done.stderr
    net.load_state_dict(load_file(weights))
