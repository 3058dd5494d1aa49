"""Trains several models, either as one of torchrun's ranks or alone on all ranks' data."""

import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import finegrad

RANKS, STEPS, ROWS = 2, 6, 4


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(3 + 2, 2), nn.Linear(2, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = x[:, :2]
        for t in range(5):
            h = torch.tanh(self.cell(torch.cat([x * t, h], 1)))
        return torch.stack([self.head(row) for row in h]) / self.calls


class WithDecoratedMethod(Recurrent):
    forward = finegrad.jit(Recurrent.forward)


class WithSpare(Recurrent):
    """One parameter is never used, and one only for a result that the loss leaves out."""

    def __init__(self):
        super().__init__()
        self.spare, self.side = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return super().forward(x), (x * self.side).detach()


class DagInLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = dag_net()

    def forward(self, x):
        return sum(self.net(x * t) for t in range(3))


def dag_net():
    return finegrad.DagNet(3, 2, [(0, 5), (1, 5), (2, 6), (5, 6), (5, 3), (6, 4), (0, 4)])


def exported(model):
    return finegrad.export(model, batch(0, 0))


def as_it_is(model):
    return model


# How to make the model, how to prepare it, and the options of DistributedDataParallel.
CASES = {
    "module": (Recurrent, finegrad.jit, {}),
    "method": (WithDecoratedMethod, as_it_is, {}),
    "bucket views": (Recurrent, finegrad.jit, {"gradient_as_bucket_view": True}),
    "static graph": (Recurrent, finegrad.jit, {"static_graph": True}),
    "unused parameters": (WithSpare, finegrad.jit, {"find_unused_parameters": True}),
    "accumulation": (Recurrent, finegrad.jit, {}),
    "decorated outside": (Recurrent, as_it_is, {}),
    "dag": (dag_net, as_it_is, {}),
    "dag, searched": (dag_net, as_it_is, {"find_unused_parameters": True}),
    "dag in a loop": (DagInLoop, finegrad.jit, {}),
    "exported": (Recurrent, exported, {}),
}


def batch(step, rank):
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    return torch.randn(ROWS, 3, generator=generator)


def train(name, model, batch_at):
    """The gradients of each step that updates the model."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    found = []
    for step in range(STEPS):
        waits = name == "accumulation" and step % 2 == 0
        with model.no_sync() if waits and dist.is_initialized() else contextlib.nullcontext():
            result = model(batch_at(step))
            (result[0] if isinstance(result, tuple) else result).square().mean().backward()
        if not waits:
            found.append([p.grad if p.grad is None else p.grad.clone() for p in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
    return found


def train_alone(name):
    """In plain PyTorch, apart from a DagNet."""
    torch.manual_seed(0)
    make = CASES[name][0]
    model = Recurrent() if make is WithDecoratedMethod else make()
    return train(name, model, lambda step: torch.cat([batch(step, rank) for rank in range(RANKS)]))


def train_as_rank(name, rank):
    make, prepare, options = CASES[name]
    # Only rank 0 starts from the right weights, and the others must be sent them.
    torch.manual_seed(rank)
    model = prepare(make())
    parallel = DistributedDataParallel(model, **options)
    if name == "decorated outside":
        parallel = finegrad.jit(parallel)
    gradients = train(name, parallel, lambda step: batch(step, rank))
    is_decorated = prepare is finegrad.jit or name == "method"
    return gradients, finegrad.explain(model).mode if is_decorated else None


def main(folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    torch.save({name: train_as_rank(name, rank) for name in CASES}, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
