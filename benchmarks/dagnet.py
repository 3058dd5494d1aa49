"""Measures DagNet against its targets: `python -m benchmarks.dagnet`."""

import argparse
import functools
import multiprocessing
import random
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import neat
import torch

from finegrad import DagNet

from . import genomes
from .workloads import neuron_dag
from .workloads.neuron_dag import FAN_IN, INPUTS, OUTPUTS

PROGRAM = Path(__file__).parents[1] / "build/dev/benchmarks/cpp/dagnet_benchmark"
TURN_SECONDS = 0.02
SAMPLES = 256


class Row(NamedTuple):
    what: str
    rival: str
    own: str
    ratio: str = ""
    target: str = ""


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def faster(what: str, rival: float, own: float, least: float | None = None) -> Row:
    target = "" if least is None else f"{least:g}x: {'met' if rival / own >= least else 'MISSED'}"
    return Row(what, duration(rival), duration(own), f"{rival / own:,.2f}x faster", target)


def within(what: str, rival: float, own: float, most: float | None = None) -> Row:
    target = "" if most is None else f"{most:g}x: {'met' if own / rival <= most else 'MISSED'}"
    return Row(what, duration(rival), duration(own), f"{own / rival:.2f}x the time", target)


def in_turns(seconds: float, *steps: Callable[[], object]) -> list[float]:
    """The median time of each. Taking turns exposes all to the same changes in machine speed."""
    times: list[list[float]] = [[] for _ in steps]
    end = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end:
        for step, own in zip(steps, times, strict=True):
            start = last = time.perf_counter()
            while last < start + TURN_SECONDS:
                step()
                before, last = last, time.perf_counter()
                own.append(last - before)
    return [statistics.median(own) for own in times]


def all_needed(sources: dict[int, list[int]]) -> dict[int, list[int]]:
    """A wiring in which the outputs depend on every unit, so that a DagNet can skip none."""
    return {
        unit: reads if unit - OUTPUTS in reads else [unit - OUTPUTS, *reads[1:]]
        for unit, reads in sources.items()
    }


def in_cpp(seconds: float) -> Iterator[Row]:
    random_wiring = neuron_dag.wiring(1)
    for name, wiring in (("random", random_wiring), ("all needed", all_needed(random_wiring))):
        for batch in (1, 32, 1024):
            arguments = [seconds, batch, *(j for reads in wiring.values() for j in reads)]
            printed = subprocess.check_output([PROGRAM, *map(str, arguments)], text=True)
            by_hand, one, two, bare = map(float, printed.split())
            what = f"C++, {name}, batch {batch:,}"
            yield within(f"{what}: by hand", by_hand, one, 1.2)
            if batch == 1:
                yield within(f"{what}, without the tape: by hand", by_hand, bare)
        yield faster(f"{what}: one thread, two", one, two, 1.7)


def in_python(seconds: float) -> Iterator[Row]:
    workload = neuron_dag.build()
    edges = [(j, i) for i, reads in neuron_dag.wiring(1).items() for j in reads]
    x, weight, bias = workload.inputs(0)
    net = DagNet(INPUTS, OUTPUTS, edges, weight=weight, bias=bias)
    seed = torch.randn(len(x), OUTPUTS)

    def loop() -> object:
        return torch.autograd.grad(workload.loops(x, weight, bias), (x, weight, bias), seed)

    def own() -> object:
        return torch.autograd.grad(net(x), (x, net.weight, net.bias), seed)

    torch.testing.assert_close(own(), loop(), rtol=1e-3, atol=1e-4)
    yield faster("Python, batch 32: the loop over edges", *in_turns(2 * seconds, loop, own), 400)


def activate_on(
    samples: list[list[float]], network: neat.nn.FeedForwardNetwork
) -> list[list[float]]:
    return [network.activate(sample) for sample in samples]


@torch.no_grad()
def beside_neat(seconds: float) -> Iterator[Row]:
    for n_inputs, n_outputs, generations in (
        (2, 1, 1),
        (2, 1, 8),
        (8, 4, 1),
        (8, 4, 30),
        (8, 4, 100),
    ):
        config = genomes.configure(30, num_inputs=n_inputs, num_outputs=n_outputs)
        x = torch.randn(SAMPLES, n_inputs)
        population = genomes.evolve(config, generations)
        theirs = [neat.nn.FeedForwardNetwork.create(genome, config) for genome in population]
        nets = [DagNet.from_neat(network) for network in theirs]
        activate = functools.partial(activate_on, x.tolist())
        first = functools.partial(activate, theirs[0]), functools.partial(nets[0], x)
        torch.testing.assert_close(torch.tensor(first[0]()), first[1](), rtol=1e-3, atol=1e-4)
        size = f"{nets[0].n_units} units and {nets[0].n_edges} edges"
        yield faster(f"Forward, {size}: neat-python", *in_turns(seconds, *first), 200)
    times = in_turns(
        seconds, lambda: list(map(activate, theirs)), lambda: DagNet.population(nets, x)
    )
    yield faster(f"Forward, a population of {len(nets)} such: neat-python", *times, 200)


def million_edges() -> tuple[DagNet, list[list[int]]]:
    rng = random.Random(0)
    units = range(INPUTS, INPUTS + 1_000_000 // FAN_IN)
    edges = [[j, i] for i in units for j in rng.sample(range(i), FAN_IN)]
    rng.shuffle(edges)
    return DagNet(INPUTS, OUTPUTS, edges), edges


def growth_in_a_step(edges: torch.Tensor, batch: int) -> int:
    """In bytes of resident memory, for a new process that builds the network and runs all of it."""
    DagNet(1, 1, [(0, 1)])(torch.ones(1)).backward()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    net = DagNet(INPUTS, OUTPUTS, edges)
    net(torch.ones(batch, INPUTS)).sum().backward()
    peak = next(row for row in Path("/proc/self/status").read_text().split("\n") if "VmHWM" in row)
    return int(peak.split()[1]) * 1024 - pages * resource.getpagesize()


def at_scale(seconds: float) -> Iterator[Row]:
    net, listed = million_edges()
    edges = net.edges
    for form, given in (("a tensor", edges), ("a list", listed)):
        (took,) = in_turns(seconds, lambda given=given: DagNet(INPUTS, OUTPUTS, given))
        target = f"1 s: {'met' if took < 1 else 'MISSED'}"
        yield Row(f"Build a million edges from {form}", "", duration(took), "", target)
    (took,) = in_turns(seconds, lambda: net.remove_edges(torch.arange(net.n_edges) % 1000 == 0))
    yield Row("Remove a thousand of them", "", duration(took))
    for batch in (32, 256):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            growth = pool.submit(growth_in_a_step, edges, batch).result()
        sizes = f"{net.n_units * batch * 4 / 1e6:,.0f} MB of values"
        yield Row(f"Memory of a build and a step, batch {batch}", sizes, f"{growth / 1e6:,.0f} MB")


PARTS = {"cpp": in_cpp, "python": in_python, "neat": beside_neat, "scale": at_scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="the parts to measure")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each comparison")
    options = parser.parse_args()
    torch.set_num_threads(1)
    layout = "{:<56}{:>18}{:>12}{:>19}  {}"
    print(layout.format("Measurement: rival", "Rival", "DagNet", "Ratio", "Target"))
    for part in options.only or PARTS:
        for row in PARTS[part](options.seconds):
            print(layout.format(*row), flush=True)


if __name__ == "__main__":
    main()
