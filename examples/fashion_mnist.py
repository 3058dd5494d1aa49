"""Trains a conv net on Fashion-MNIST, with a custom Function applied to each feature plane."""

import argparse
import gzip
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import finegrad

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, STEPS, PULL = 20, 20, 0.25
PIXEL_MEAN, PIXEL_SPREAD = 0.286, 0.353


class GridCut(torch.autograd.Function):
    """Frank-Wolfe steps that pull each cell of a plane towards its neighbours."""

    @staticmethod
    def forward(ctx: Any, field: Tensor) -> Tensor:
        v = field
        for step in range(STEPS):
            rows = torch.cat([v[:1], v, v[-1:]], dim=0)
            columns = torch.cat([v[:, :1], v, v[:, -1:]], dim=1)
            around = rows[:-2], rows[2:], columns[:, :-2], columns[:, 2:]
            target = field - PULL * sum(torch.sign(v - neighbour) for neighbour in around)
            rate = 0.5 if step % 2 else 0.25
            v = torch.round(((1 - rate) * v + rate * target) * 4096) / 4096
        return v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # The votes are constant between ties, so but for rounding each cell moves one for one with
        # its input.
        return grad


class CutPlanes(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        for b in range(x.shape[0]):
            for c in range(x.shape[1]):
                out[b, c] = GridCut.apply(x[b, c])
        return out


def make_net(decorate: Callable[[nn.Module], nn.Module]) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 7, stride=2, padding=1),
        decorate(CutPlanes()),
        nn.Conv2d(32, 10, 7, padding=1),
        decorate(CutPlanes()),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LogSoftmax(1)),
    )


def read_batches(prefix: Path) -> list[tuple[Tensor, Tensor]]:
    """Standardised images and their labels, in the files' order, which is random already."""

    def read(name: str, header_bytes: int) -> Tensor:
        data = gzip.decompress(Path(f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)

    images, labels = read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8)
    images = (images / 255 - PIXEL_MEAN) / PIXEL_SPREAD
    return list(zip(images.split(BATCH), labels.long().split(BATCH), strict=True))


def train(net: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> Iterator[float]:
    """Yields each batch's loss."""
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(batches))
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(net(images), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def accuracy(net: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    hits = [net(images).argmax(1) == labels for images, labels in batches]
    return torch.cat(hits).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="Debian's dataset-fashion-mnist")
    parser.add_argument("--batches", type=int, help="at most, of training and of testing")
    parser.add_argument("--plain", action="store_true", help="leave the decorator out")
    options = parser.parse_args()
    if options.batches is not None and options.batches < 1:
        parser.error(f"--batches: expected a positive number, got {options.batches}")
    try:
        training, testing = (
            read_batches(options.data / name)[: options.batches] for name in ("train", "t10k")
        )
    except FileNotFoundError as error:
        parser.error(f"{error}. On Debian: sudo apt-get install dataset-fashion-mnist")

    torch.manual_seed(0)
    net = make_net((lambda module: module) if options.plain else finegrad.jit)
    start = time.perf_counter()
    losses = list(tqdm(train(net, training), total=len(training), unit="batch"))
    seconds = time.perf_counter() - start
    first = " ".join(f"{loss:.5f}" for loss in losses[:5])
    print(f"{seconds:.1f} s, test accuracy {accuracy(net, testing):.1%}, first losses {first}")


if __name__ == "__main__":
    main()
