"""Draws each contender's speed-up over PyTorch's loops, for the README."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import COMPILE, CPP, EAGER, JAX, JIT, VECTORISED, Results
from .tables import speed_ups

# The background is clear, and each colour is dark enough for a white page and light enough for a
# black one.
INK = "#747d88"
BARS = {
    JIT: ("finegrad", "#2f81f7", 0.7),
    EAGER: ("finegrad, replay=False", "#a5cdff", 0.26),
}
MARKS = {
    VECTORISED: ("vectorised by hand", "#e8890c", "o"),
    JAX: ("JAX scan", "#d957b5", "D"),
    CPP: ("C++ by hand", "#2da44e", "s"),
    COMPILE: ("torch.compile", "#e5484d", "X"),
}
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "finegrad",  # so that equal results give an equal file
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}

SpeedUps = dict[str, float]
"""By contender."""


def rows_of(results: Results, scale: int) -> dict[str, SpeedUps]:
    """The workloads with the largest gain first, and then finegrad's means."""
    rows = {}
    for name in results.loop_workloads(scale):
        found = {who: results.speed_up(name, scale, who) for who in (*BARS, *MARKS)}
        rows[name] = {who: ratio for who, ratio in found.items() if ratio}
    rows = dict(sorted(rows.items(), key=lambda row: -row[1].get(JIT, 0)))
    ratios = {who: speed_ups(results, scale, who) for who in BARS}
    means = {who: statistics.geometric_mean(found) for who, found in ratios.items() if found}
    return rows | {"geometric mean": means}


def plot(axes: Axes, rows: dict[str, SpeedUps]) -> None:
    places = [*range(len(rows) - 1), len(rows) - 0.5]
    handles = []
    for who, (label, colour, shape) in (BARS | MARKS).items():
        points = [(y, row[who]) for y, row in zip(places, rows.values(), strict=True) if who in row]
        if not points:
            continue
        ys, ratios = zip(*points, strict=True)
        style = {"color": colour, "label": label}
        if who in BARS:
            handles.append(axes.barh(ys, [r - 1 for r in ratios], shape, left=1, **style))
        else:
            handles.append(axes.scatter(ratios, ys, 42, marker=shape, zorder=3, **style))
            handles[-1].set(edgecolor="white", linewidth=0.6)
        if who == JIT:
            for y, ratio in points:
                axes.text(
                    1.11,
                    y,
                    f"{ratio:,.0f}x",
                    transform=axes.get_yaxis_transform(),
                    ha="right",
                    va="center",
                    color=colour,
                    weight="bold",
                )
    axes.set_yticks(places, rows)
    axes.get_yticklabels()[-1].set_weight("bold")
    axes.set_ylim(places[-1] + 0.7, -0.7)
    axes.figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)


def draw(results: Results, path: Path) -> None:
    """At the smallest scale, in the format that the path's suffix names."""
    rows = rows_of(results, results.scales()[0])
    ratios = [1, *(ratio for row in rows.values() for ratio in row.values())]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.4, 1.3 + 0.27 * len(rows)), layout="constrained")
        axes = figure.add_subplot(xscale="log", frame_on=False, axisbelow=True)
        axes.set_xlim(1 if min(ratios) >= 1 else min(ratios) / 1.3, max(ratios) * 1.3)
        axes.set_xlabel("Speed-up over the same loops in PyTorch, forward and backward")
        axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:,g}x")
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(axis="x", color=INK, alpha=0.3)
        plot(axes, rows)
        figure.savefig(path, transparent=True, metadata={"Date": None})
