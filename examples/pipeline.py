"""Trains a two-stage pipeline on two processes, whose idle time goes to the weights' gradients.

A stage's neighbour waits only for activations and for their gradients. So each stage sends those
first, and runs `backward_weight` whenever nothing has arrived.

    python examples/pipeline.py
"""

import collections
import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn

import finegrad

WIDTH, ROWS, MICRO_BATCHES = 256, 64, 8


def make_stages() -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return first, nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))


def make_batches(step: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(MICRO_BATCHES, ROWS, 8, generator=torch.Generator().manual_seed(step))
    return x, x.sin().mean(-1, keepdim=True)


class Stage:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.passes = finegrad.split(module)
        self.peer = 1 - dist.get_rank()
        self.owed: collections.deque[finegrad.Saved] = collections.deque()
        self.idle_slots_filled = 0
        self.loss = 0.0

    def arrivals(self) -> Iterator[Tensor]:
        """What the other stage sends for each micro-batch. Waiting for it pays what is owed."""
        inbox: queue.Queue[Tensor] = queue.Queue()

        def receive() -> None:
            for _ in range(MICRO_BATCHES):
                dist.recv(message := torch.empty(ROWS, WIDTH), self.peer)
                inbox.put(message)

        threading.Thread(target=receive, daemon=True).start()
        for _ in range(MICRO_BATCHES):
            while self.owed and inbox.empty():
                self.pay_one()
                self.idle_slots_filled += 1
            yield inbox.get()

    def pay_one(self) -> None:
        for name, gradient in self.passes.backward_weight(self.owed.popleft()).items():
            weight = self.module.get_parameter(name)
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def run_first(self, inputs: Tensor) -> list[dist.Work]:
        results = [self.passes.forward(x) for x in inputs]
        sends = [dist.isend(hidden, self.peer) for hidden, _ in results]
        for (_, saved), gradient in zip(results, self.arrivals(), strict=True):
            self.passes.backward_input(saved, gradient)
            self.owed.append(saved)
        return sends

    def run_last(self, targets: Tensor) -> list[dist.Work]:
        sends, self.loss = [], 0.0
        for target, hidden in zip(targets, self.arrivals(), strict=True):
            out, saved = self.passes.forward(hidden.requires_grad_())
            error = out - target
            self.loss += float(error.square().sum()) / targets.numel()
            (gradient,) = self.passes.backward_input(saved, 2 * error / targets.numel())
            sends.append(dist.isend(gradient, self.peer))
            self.owed.append(saved)
        return sends

    def find_gradients(self, step: int) -> None:
        """Of the mean squared error over all micro-batches."""
        self.module.zero_grad()
        inputs, targets = make_batches(step)
        sends = self.run_first(inputs) if self.peer == 1 else self.run_last(targets)
        while self.owed:
            self.pay_one()
        for send in sends:
            send.wait()


def train(rank: int, folder: Path, steps: int) -> None:
    """Leaves the last step's gradients in `folder`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
    stage = Stage(make_stages()[rank])
    optimizer = torch.optim.SGD(stage.module.parameters(), lr=0.05)
    for step in range(steps):
        stage.find_gradients(step)
        optimizer.step()
        if rank == 1 and step % 10 == 0:
            print(f"step {step}: loss {stage.loss:.4f}")
    total = steps * MICRO_BATCHES
    print(f"stage {rank}: {stage.idle_slots_filled} of {total} weight passes ran in idle slots")
    torch.save([weight.grad for weight in stage.module.parameters()], folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (Path(scratch), 51), nprocs=2)
