"""The measured parts of the README and of docs/performance.md, as Markdown."""

import math
import re
import statistics
from collections.abc import Callable

from .results import (
    COMPILE,
    CPP,
    EAGER,
    JAX,
    JIT,
    LARGE_OPS,
    OVER_THE_LIMIT,
    PYTORCH,
    VECTORISED,
    Measurement,
    Results,
    Table,
)

LONGEST_FAILURE = 110
README_WORKLOAD = "copy_attention"


def number(value: float) -> str:
    """Three digits, or all of those before the point."""
    digits = math.floor(math.log10(float(f"{value:.3g}"))) + 1 if value else 1
    return f"{value:,.{max(0, 3 - digits)}f}"


def times(ratio: float | None) -> str:
    return f"{number(ratio)}x" if ratio else ""


def markdown(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def feature_table(table: Table) -> str:
    header = list(table.rows[0]) if table.rows else []
    parts = [markdown(header, [[row[title] for title in header] for row in table.rows])]
    if not table.is_complete:
        parts.append("This benchmark failed before its end.")
    return "\n\n".join(filter(None, parts))


def for_each_scale(table: Callable[[Results, int], str], results: Results) -> str:
    tables = {scale: table(results, scale) for scale in results.scales()}
    return "\n\n".join(f"At scale {scale}:\n\n{text}" for scale, text in tables.items() if text)


def step(results: Results, name: str, scale: int, contender: str) -> str:
    """The median in milliseconds and the spread, or why there are none."""
    m = results.find(name, scale, contender)
    if m is None:
        return ""
    if m.failure == OVER_THE_LIMIT:
        return f"over the limit of {results.limit:g} s"
    if m.failure:
        return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", m.failure[:LONGEST_FAILURE])
    return number(m.seconds * 1e3) + ("" if m.spread is None else f" ±{m.spread:.0%}")


def figure(m: Measurement | None, read: Callable[[Measurement], float]) -> str:
    return number(read(m)) if m else ""


def slowest_warm_up_ms(m: Measurement) -> float:
    return max(m.warm_up) * 1e3


def whole_warm_up_seconds(m: Measurement) -> float:
    return sum(m.warm_up)


def peak_mib(m: Measurement) -> float:
    return m.peak_bytes / 2**20


def peak(m: Measurement | None) -> str:
    return f"{peak_mib(m):,.0f}" if m else ""


def median(m: Measurement) -> float:
    return m.seconds


def ratio(
    top: Measurement | None, bottom: Measurement | None, read: Callable[[Measurement], float]
) -> str:
    return times(read(top) / read(bottom)) if top and bottom and read(bottom) else ""


def speed_up(results: Results, name: str, scale: int, contender: str) -> str:
    """A lower bound where PyTorch was stopped."""
    loops, other = results.find(name, scale, PYTORCH), results.timed(name, scale, contender)
    if other and loops and loops.failure == OVER_THE_LIMIT:
        return f"over {times(results.limit / other.seconds)}"
    return times(results.speed_up(name, scale, contender))


def speed_ups(results: Results, scale: int, contender: str) -> list[float]:
    """Of the workloads on which both PyTorch and the contender have figures."""
    found = (results.speed_up(name, scale, contender) for name in results.loop_workloads(scale))
    return [ratio for ratio in found if ratio]


def mean_speed_up(results: Results, scale: int, contender: str) -> str:
    ratios = speed_ups(results, scale, contender)
    return f"{times(statistics.geometric_mean(ratios))} (n={len(ratios)})" if ratios else ""


def steps(results: Results, scale: int) -> str:
    rewrites = VECTORISED, EAGER, JIT
    rows = [
        [
            f"`{name}`",
            *(step(results, name, scale, who) for who in (PYTORCH, *rewrites)),
            *(speed_up(results, name, scale, who) for who in rewrites),
        ]
        for name in results.loop_workloads(scale)
    ]
    if rows:
        means = [mean_speed_up(results, scale, who) for who in rewrites]
        rows.append(["Geometric mean", *[""] * 4, *means])
    titles = ["Vectorised", "`replay=False`", "`jit`"]
    header = ["Workload", "PyTorch", *titles, *(f"{title} speed-up" for title in titles)]
    return markdown(header, rows)


def rivals(results: Results, scale: int) -> str:
    rows = []
    for name in results.loop_workloads(scale):
        if results.find(name, scale, JAX) or results.find(name, scale, CPP):
            ours, jax, cpp = (results.timed(name, scale, who) for who in (JIT, JAX, CPP))
            rows.append(
                [
                    f"`{name}`",
                    *(step(results, name, scale, who) for who in (JIT, JAX, CPP)),
                    ratio(ours, jax, median),
                    ratio(ours, cpp, median),
                    figure(jax, whole_warm_up_seconds),
                ]
            )
    ratios = ["`jit` ÷ JAX", "`jit` ÷ C++"]
    return markdown(["Workload", "`jit`", "JAX", "C++", *ratios, "JAX compiles in (s)"], rows)


def compiled(results: Results, scale: int) -> str:
    rows = [
        [
            f"`{m.workload}`",
            *(step(results, m.workload, scale, who) for who in (PYTORCH, JIT, COMPILE)),
            *(
                figure(results.timed(m.workload, scale, who), whole_warm_up_seconds)
                for who in (JIT, COMPILE)
            ),
            m.mode or "",
        ]
        for m in results.measurements
        if (m.scale, m.contender) == (scale, COMPILE)
    ]
    rest = ["`jit` warms up in (s)", "Compiles in (s)", "Compiled"]
    return markdown(["Workload", "PyTorch", "`jit`", "`torch.compile`", *rest], rows)


def paired_ratio(m: Measurement | None, reference: Measurement | None) -> str:
    """The median and quartiles over the rounds, in each of which both took a turn."""
    if not (m and reference):
        return ""
    ratios = [mine / theirs for mine, theirs in zip(m.turns, reference.turns, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def large_ops(results: Results, scale: int) -> str:
    reference = results.timed(LARGE_OPS, scale, PYTORCH)
    rows = []
    for who in PYTORCH, EAGER, JIT, COMPILE:
        if results.find(LARGE_OPS, scale, who):
            m = results.timed(LARGE_OPS, scale, who)
            relative = "" if who == PYTORCH else paired_ratio(m, reference)
            title = who if who == PYTORCH else f"`{who}`"
            rows.append([title, step(results, LARGE_OPS, scale, who), relative, peak(m)])
    return markdown(["Run by", "Step", "Time ÷ PyTorch's (quartiles)", "Peak MiB"], rows)


def costs(results: Results, scale: int) -> str:
    rows = []
    for name in results.loop_workloads(scale):
        found = [results.timed(name, scale, who) for who in (PYTORCH, VECTORISED, EAGER, JIT)]
        loops, _, eager, jit = found
        rows.append(
            [
                f"`{name}`",
                jit.mode if jit else "",
                *(figure(m, slowest_warm_up_ms) for m in (loops, eager, jit)),
                *map(peak, found),
            ]
        )
    warm_ups = [f"Warm-up: {who}" for who in ("PyTorch", "`replay=False`", "`jit`")]
    peaks = [f"MiB: {who}" for who in ("PyTorch", "vectorised", "`replay=False`", "`jit`")]
    return markdown(["Workload", "`jit` runs by", *warm_ups, *peaks], rows)


def growth(results: Results) -> str:
    scales = results.scales()
    if len(scales) < 2:
        return ""
    small, large = scales[0], scales[-1]
    columns = {
        "PyTorch's step": (PYTORCH, median),
        "`replay=False` step": (EAGER, median),
        "`jit` step": (JIT, median),
        "`jit` warm-up": (JIT, slowest_warm_up_ms),
        "`jit` memory": (JIT, peak_mib),
    }
    rows = [
        [
            f"`{name}`",
            *(
                ratio(results.timed(name, large, who), results.timed(name, small, who), read)
                for who, read in columns.values()
            ),
        ]
        for name in results.loop_workloads(large)
    ]
    return f"From scale {small} to {large}:\n\n{markdown(['Workload', *columns], rows)}"


def conditions(results: Results) -> str:
    """The machine, and how well the results agreed."""
    checked = [m for m in results.measurements if m.checked_against and not m.failure]
    lines = [f"Measured on {results.machine}."]
    if checked:
        worst = max(m.error for m in checked)
        lines.append(f"The largest error of any timed contender was {worst:.0e}.")
    stand_ins = {(m.workload, m.scale): m.checked_against for m in checked}
    lines += [
        f"At scale {scale}, `{name}` was checked against {who}, as PyTorch's loops did not finish."
        for (name, scale), who in stand_ins.items()
        if who != PYTORCH
    ]
    return "\n".join(lines)


def headline(results: Results) -> str:
    """Of the README's example, and of all loops."""
    loops, jit = (results.timed(README_WORKLOAD, 1, who) for who in (PYTORCH, JIT))
    ratios = {who: speed_ups(results, 1, who) for who in (JIT, EAGER)}
    if not (loops and jit and ratios[EAGER]):
        return ""
    means = {who: f"{statistics.geometric_mean(found):,.0f}" for who, found in ratios.items()}
    return (
        f"Forward and backward, this loop takes **{number(loops.seconds * 1e3)} ms in PyTorch and "
        f"{number(jit.seconds * 1e3)} ms with the decorator**.\n"
        f"Over {len(ratios[JIT])} loops as users write them, the geometric mean of the gain is "
        f"**{means[JIT]}x**, and {means[EAGER]}x without replay\n"
        "([figures and method](docs/performance.md))."
    )


def sections(results: Results) -> dict[str, str]:
    """By the names that mark their places in the pages. Empty where nothing was measured."""
    return {
        "Headline": headline(results),
        "Conditions": conditions(results),
        "Steps": for_each_scale(steps, results),
        "JAX and C++": for_each_scale(rivals, results),
        "torch.compile": for_each_scale(compiled, results),
        "Large ops": for_each_scale(large_ops, results),
        "Warm-up and memory": for_each_scale(costs, results),
        "Growth": growth(results),
    }
