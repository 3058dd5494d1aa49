"""DagNet beside a loop by hand, PyTorch and neat-python, and at a million edges."""

import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import neat
import torch

from finegrad import DagNet

from .. import genomes
from ..results import Row
from ..tables import times
from ..workloads import neuron_dag
from ..workloads.neuron_dag import FAN_IN, INPUTS, OUTPUTS
from .instruments import (
    BUILD,
    at_least,
    at_most,
    duration,
    forget_peak,
    output_of,
    status_bytes,
    verdict,
)

PROGRAM = BUILD / "benchmarks/cpp/dagnet_benchmark"
TURN_SECONDS = 0.02
SAMPLES = 256


def row(what: str, own: str, rival: str = "", ratio: str = "", target: str = "") -> Row:
    return {"Measurement": what, "DagNet": own, "Rival": rival, "Ratio": ratio, "Target": target}


def faster(what: str, rival: float, own: float, least: float) -> Row:
    ratio = rival / own
    return row(
        what, duration(own), duration(rival), f"{times(ratio)} faster", at_least(least, ratio)
    )


def within(what: str, rival: float, own: float, most: float | None = None) -> Row:
    ratio = own / rival
    return row(
        what, duration(own), duration(rival), f"{times(ratio)} the time", at_most(most, ratio)
    )


def in_turns(seconds: float, *steps: Callable[[], object]) -> list[float]:
    """The median time of each. Taking turns exposes all to the same changes in machine speed."""
    taken: list[list[float]] = [[] for _ in steps]
    end = time.perf_counter() + seconds
    while not taken[0] or time.perf_counter() < end:
        for step, own in zip(steps, taken, strict=True):
            start = last = time.perf_counter()
            while last < start + TURN_SECONDS:
                step()
                before, last = last, time.perf_counter()
                own.append(last - before)
    return [statistics.median(own) for own in taken]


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
            printed = output_of(PROGRAM, *arguments)
            by_hand, one, two, bare = map(float, printed.split())
            what = f"C++, {name}, batch {batch:,}"
            yield within(f"{what}, beside the loop by hand", by_hand, one, 1.2)
            if batch == 1:
                yield within(f"{what}, the same without the tape", by_hand, bare)
        yield faster(f"{what}, two threads beside one", one, two, 1.7)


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
    yield faster(
        "Python, batch 32, beside the loop over edges", *in_turns(2 * seconds, loop, own), 400
    )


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
        yield faster(f"Forward, {size}, beside neat-python", *in_turns(seconds, *first), 200)
    taken = in_turns(
        seconds, lambda: list(map(activate, theirs)), lambda: DagNet.population(nets, x)
    )
    yield faster(f"Forward, a population of {len(nets)} such, beside neat-python", *taken, 200)


def million_edges() -> tuple[DagNet, list[list[int]]]:
    rng = random.Random(0)
    units = range(INPUTS, INPUTS + 1_000_000 // FAN_IN)
    edges = [[j, i] for i in units for j in rng.sample(range(i), FAN_IN)]
    rng.shuffle(edges)
    return DagNet(INPUTS, OUTPUTS, edges), edges


def growth_in_a_step(edges: torch.Tensor, batch: int) -> int:
    """In bytes of resident memory, for a new process that builds the network and runs all of it."""
    DagNet(1, 1, [(0, 1)])(torch.ones(1)).backward()
    at_rest = forget_peak()
    net = DagNet(INPUTS, OUTPUTS, edges)
    net(torch.ones(batch, INPUTS)).sum().backward()
    return status_bytes("VmHWM") - at_rest


def at_scale(seconds: float) -> Iterator[Row]:
    net, listed = million_edges()
    edges = net.edges
    for form, given in (("a tensor", edges), ("a list", listed)):
        (took,) = in_turns(seconds, lambda given=given: DagNet(INPUTS, OUTPUTS, given))
        target = verdict("1 s", took < 1)
        yield row(f"Build a million edges from {form}", duration(took), target=target)
    (took,) = in_turns(seconds, lambda: net.remove_edges(torch.arange(net.n_edges) % 1000 == 0))
    yield row("Remove a thousand of them", duration(took))
    for batch in (32, 256):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            growth = pool.submit(growth_in_a_step, edges, batch).result()
        values = f"{net.n_units * batch * 4 / 1e6:,.0f} MB of values"
        yield row(
            f"Memory to build and run them, batch {batch} ({values})", f"{growth / 1e6:,.0f} MB"
        )


def measure(seconds: float = 1.5) -> Iterator[Row]:
    """`seconds` is for each comparison."""
    torch.set_num_threads(1)
    for part in in_cpp, in_python, beside_neat, at_scale:
        yield from part(seconds)
