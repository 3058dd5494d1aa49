"""How long each output of a log of a million events takes to make, and how large it is."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import finegrad

from ..results import Row
from .instruments import duration, seconds


def long_log() -> finegrad.Log:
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


def row(output: str, taken: float, size: str = "") -> Row:
    return {"Output": output, "Time to make": duration(taken), "Size": size}


def measure() -> Iterator[Row]:
    log = long_log()
    yield row(
        "The analysis that all share", seconds(log._report), f"{log._report().events:,} events"
    )
    yield row("The table", seconds(log.__str__), f"{len(str(log).splitlines())} lines")
    with tempfile.TemporaryDirectory() as folder:
        for extension in (".html", ".json", ".csv"):
            path = Path(folder, f"log{extension}")
            taken = seconds(partial(log.save, path))
            yield row(f"`{extension}`", taken, f"{path.stat().st_size / 1e6:.0f} MB")
    yield row("A plan to offload half", seconds(partial(log.offload, 0.5)))
