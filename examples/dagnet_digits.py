"""Trains a random DAG on scikit-learn's digits with pruning and regrowth, and plots the result."""

import argparse
import graphlib
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.nn.functional import cross_entropy

from finegrad import DagNet

PIXELS, HIDDEN, CLASSES = 64, 80, 10
UNITS = PIXELS + HIDDEN + CLASSES
EDGES, BATCH = 700, 32
REWIRE_EVERY, FIRST_SHARE = 3, 0.3
BLUE, ORANGE, GREY = "#2a6fbb", "#d9730d", "#555555"


class Epoch(NamedTuple):
    train_error: float
    test_error: float
    rewired: bool


def new_edges(count: int, taken: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each runs from a lower number to a higher one, so that none closes a cycle."""
    found: dict[tuple[int, int], None] = {}
    while len(found) < count:
        is_output = random.random() < 0.3
        target = random.randrange(*((UNITS - CLASSES, UNITS) if is_output else (PIXELS, UNITS)))
        edge = random.randrange(min(target, UNITS - CLASSES)), target
        if edge not in taken:
            found[edge] = None
    return list(found)


def rewire(net: DagNet, optimizer: torch.optim.Optimizer, share: float) -> None:
    """Replace the weakest edges with random ones. Adam's state follows those that stay."""
    weakest = net.edges[net.weight.abs().argsort()[: round(share * net.n_edges)]]
    taken = set(map(tuple, net.edges.tolist()))
    net.remove_edges(weakest, optimizer=optimizer)
    net.add_edges(new_edges(len(weakest), taken), optimizer=optimizer)


@torch.no_grad()
def error(net: DagNet, images: Tensor, labels: Tensor) -> float:
    return (net(images).argmax(1) != labels).float().mean().item()


def train(epochs: int, share: float, seed: int) -> tuple[DagNet, list[Epoch]]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    train_x, test_x, train_y, test_y = map(torch.tensor, parts)
    random.seed(seed)
    torch.manual_seed(seed)
    net = DagNet(PIXELS, CLASSES, new_edges(EDGES, set()), n_units=UNITS)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02, weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    history = []
    for epoch in range(epochs):
        # Less is replaced each time, and nothing in the last quarter.
        due = share * (1 - epoch / (0.75 * epochs))
        rewired = epoch > 0 and epoch % REWIRE_EVERY == 0 and due > 0
        if rewired:
            rewire(net, optimizer, due)
        for rows in torch.randperm(len(train_x)).split(BATCH):
            optimizer.zero_grad()
            cross_entropy(net(train_x[rows]), train_y[rows]).backward()
            optimizer.step()
        schedule.step()
        history.append(Epoch(error(net, train_x, train_y), error(net, test_x, test_y), rewired))
    return net, history


def places(net: DagNet) -> dict[int, tuple[float, float]]:
    """Each unit in the column of its depth, and the outputs in a last one."""
    sources: dict[int, list[int]] = {unit: [] for unit in range(net.n_units)}
    for source, target in net.edges.tolist():
        sources[target].append(source)
    depth: dict[int, int] = {}
    for unit in graphlib.TopologicalSorter(sources).static_order():
        depth[unit] = (
            0 if unit < PIXELS else 1 + max(map(depth.__getitem__, sources[unit]), default=0)
        )
    last = 1 + max(depth[unit] for unit in range(UNITS - CLASSES))
    columns: dict[int, list[int]] = {}
    for unit in sources:
        columns.setdefault(last if unit >= UNITS - CLASSES else depth[unit], []).append(unit)
    return {
        unit: (column, 1 - (i + 0.5) / len(units))
        for column, units in columns.items()
        for i, unit in enumerate(units)
    }


def draw_network(axes: Axes, net: DagNet) -> None:
    at, weight = places(net), net.weight.detach()
    strength = (weight.abs() / weight.abs().max()).tolist()
    axes.add_collection(
        LineCollection(
            [(at[source], at[target]) for source, target in net.edges.tolist()],
            colors=[BLUE if value > 0 else ORANGE for value in weight],
            linewidths=[0.15 + 1.6 * value**2 for value in strength],
            alpha=[0.15 + 0.7 * value for value in strength],
        )
    )
    for units, size in ((range(PIXELS), 9), (range(PIXELS, UNITS), 32)):
        axes.scatter(*zip(*map(at.__getitem__, units), strict=True), size, GREY, zorder=3)
    for digit in range(CLASSES):
        axes.annotate(str(digit), at[UNITS - CLASSES + digit], (8, -3), textcoords="offset points")
    last = int(at[UNITS - 1][0])
    axes.set_xticks(range(last + 1), ["pixels", *map(str, range(1, last)), "digit"])
    axes.set(yticks=[], xlabel="depth", title=f"{net.n_units} units and {net.n_edges} edges")
    axes.spines[:].set_visible(False)
    keys = [Line2D([], [], color=BLUE), Line2D([], [], color=ORANGE)]
    names = ["positive weight", "negative weight"]
    axes.legend(keys, names, loc="upper center", ncols=2, frameon=False)
    axes.set_ylim(-0.02, 1.08)


def draw_curves(axes: Axes, history: list[Epoch], fixed: list[Epoch]) -> None:
    epochs = range(1, len(history) + 1)
    for run, colour, name in ((fixed, GREY, "first wiring"), (history, BLUE, "rewired")):
        test, train = ([100 * epoch[part] for epoch in run] for part in (1, 0))
        axes.plot(epochs, test, color=colour, label=f"{name}, test: {test[-1]:.1f}%")
        axes.plot(epochs, train, ":", color=colour, label=f"{name}, training: {train[-1]:.1f}%")
    marks = [number for number, epoch in enumerate(history) if epoch.rewired]
    axes.plot(marks, [0] * len(marks), "^", color=ORANGE, clip_on=False, label="prune and regrow")
    axes.set(xlabel="epoch", ylabel="digits misread (%)", ylim=(0, 12), title="Learning curve")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("dagnet_digits.png"))
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    runs = {}
    for name, share in (("first wiring kept", 0), ("pruned and regrown", FIRST_SHARE)):
        start = time.perf_counter()
        net, runs[share] = train(options.epochs, share, options.seed)
        accuracy, seconds = 1 - runs[share][-1].test_error, time.perf_counter() - start
        print(f"{name}: test accuracy {accuracy:.1%} in {seconds:.1f} s")
    figure = Figure((12, 5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    draw_network(left, net)
    draw_curves(right, runs[FIRST_SHARE], runs[0])
    figure.savefig(options.plot, dpi=100)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
