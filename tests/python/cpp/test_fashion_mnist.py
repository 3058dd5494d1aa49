"""From the same weights, the C++ example's first losses are those of plain PyTorch."""

import gzip

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks.workloads.lateral_planes import GridCut

from . import run_program

BATCH, BATCHES = 20, 5


def first_items(name, header_bytes, *shape):
    with gzip.open(f"/usr/share/datasets/fashion-mnist/train-{name}-ubyte.gz") as file:
        file.read(header_bytes)
        data = bytearray(file.read(torch.Size((BATCHES, BATCH, *shape)).numel()))
    return torch.frombuffer(data, dtype=torch.uint8).view(BATCHES, BATCH, *shape)


class CutPlanes(nn.Module):
    def forward(self, x):
        return GridCut.apply(x)


def test_the_first_losses_are_pytorchs(tmp_path):
    torch.manual_seed(0)
    first, second = nn.Conv2d(1, 32, 7, stride=2, padding=1), nn.Conv2d(32, 10, 7, padding=1)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LogSoftmax(1))
    net = nn.Sequential(first, CutPlanes(), second, CutPlanes(), head)
    weights = tmp_path / "weights.safetensors"
    save_file(net.state_dict(), weights)
    done = run_program(
        "examples/fashion_mnist", f"--batches={BATCHES}", "--load", weights, "--save", weights
    )

    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    expected = []
    images, labels = first_items("images-idx3", 16, 1, 28, 28), first_items("labels-idx1", 8)
    for x, y in zip(images / 255, labels.long()):
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(net(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = [float(word) for word in done.stdout.split("first losses")[1].split()]
    # A convolution's last bit can turn a vote in a plane, so the losses drift apart.
    assert losses == pytest.approx(expected, rel=1e-3)
    assert f"{BATCHES}/{BATCHES}" in done.stderr
    net.load_state_dict(load_file(weights))
