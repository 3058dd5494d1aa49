"""How long each output of a log of a million events takes to make, and how large it is."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import finegrad
from finegrad._track.recording import Log


def long_log() -> Log:
    """Of a small recurrence over many sequences. Each turn is over forty events."""
    weight = torch.full((16,), 0.5, requires_grad=True)
    with finegrad.track() as log:
        loss = 0
        for state in torch.ones(60, 16):
            for _ in range(400):
                state = torch.tanh(state * weight + 1)
            loss = loss + state.sum()
        loss.backward()
    return log


def seconds(work: Callable[[], object]) -> str:
    began = time.perf_counter()
    work()
    return f"{time.perf_counter() - began:5.2f} s"


def main() -> None:
    log = long_log()
    print(f"analysis  {seconds(log._report)}  {log._report().events} events")
    print(f"table     {seconds(log.__str__)}  {len(str(log).splitlines())} lines")
    with tempfile.TemporaryDirectory() as folder:
        for extension in (".json", ".csv", ".html"):
            path = Path(folder, f"log{extension}")
            taken = seconds(partial(log.save, path))
            print(f"{extension:9} {taken}  {path.stat().st_size / 1e6:.0f} MB")
    print(f"offload   {seconds(partial(log.offload, 0.5))}")


if __name__ == "__main__":
    main()
