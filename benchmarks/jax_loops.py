"""Workloads rewritten in JAX, with `scan` or `fori_loop` wherever an iteration needs the last one.

Loops whose iterations are independent become `vmap`. Each program takes the workload's inputs and
then its parameters.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from .step import Step, Stepper, output_weights
from .workloads import Workload
from .workloads import lateral_planes as planes
from .workloads import neuron_dag as dag
from .workloads import normed_gru as gru
from .workloads import soft_dtw as dtw
from .workloads import spiking_layers as spiking

# Every step is waited for, and handing it to another thread would only add to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def garch_likelihood(returns: Array, raw: Array) -> Array:
    floor, news, fear, memory = jax.nn.sigmoid(raw[1:])
    shocks = returns - raw[0]

    def day(variance: Array, shock: Array) -> tuple[Array, Array]:
        return floor + (news + fear * (shock < 0)) * shock**2 + memory * variance, variance

    _, variances = lax.scan(day, returns.var(ddof=1), shocks)
    return 0.5 * jnp.mean(math.log(2 * math.pi) + jnp.log(variances) + shocks**2 / variances)


def neuron_dag(x: Array, weight: Array, bias: Array) -> Array:
    count = len(bias)
    sources = np.array(list(dag.wiring((count - dag.INPUTS) // dag.NEURONS).values()))

    def neuron(units: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        i, reads, weights, offset = row
        total = offset + (weights[:, None] * units[reads]).sum(0)
        return units.at[i].set(jnp.where(i < count - dag.OUTPUTS, jnp.tanh(total), total)), None

    units = jnp.zeros((count, len(x))).at[: dag.INPUTS].set(x.T)
    rows = jnp.arange(dag.INPUTS, count), sources, weight.reshape(sources.shape), bias[dag.INPUTS :]
    return lax.scan(neuron, units, rows)[0][-dag.OUTPUTS :].T


def copy_attention(generated: Array, words: Array, attention: Array, gate: Array) -> Array:
    def mix(generated: Array, words: Array, attention: Array, gate: Array) -> Array:
        def copy(s: Array, mixed: Array) -> Array:
            return mixed.at[words[s]].add((1 - gate[0]) * attention[s])

        return lax.fori_loop(0, len(words), copy, generated * gate)

    return jax.vmap(jax.vmap(mix, in_axes=(0, None, 0, 0)))(generated, words, attention, gate)


@jax.custom_vjp
def grid_cut(field: Array) -> Array:
    def step(t: Array, v: Array) -> Array:
        rows, columns = jnp.vstack([v[:1], v, v[-1:]]), jnp.hstack([v[:, :1], v, v[:, -1:]])
        around = rows[:-2], rows[2:], columns[:, :-2], columns[:, 2:]
        target = field - planes.PULL * sum(jnp.sign(v - other) for other in around)
        rate = jnp.where(t % 2, 0.5, 0.25)
        return jnp.round(((1 - rate) * v + rate * target) * 4096) / 4096

    return lax.fori_loop(0, planes.STEPS, step, field)


grid_cut.defvjp(lambda field: (grid_cut(field),) * 2, lambda v, grad: (grad * jax.nn.sigmoid(v),))


def lateral_planes(x: Array) -> Array:
    return jax.vmap(jax.vmap(grid_cut))(x)


@jax.vmap
def soft_dtw(forecast: Array, truth: Array) -> Array:
    def cell(left: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
        gap, above, diagonal = column
        before = jnp.stack([above, left, diagonal])
        cost = gap - dtw.SOFTNESS * jax.nn.logsumexp(-before / dtw.SOFTNESS)
        return cost, cost

    def row(last: Array, gaps: Array) -> tuple[Array, None]:
        _, costs = lax.scan(cell, jnp.float32(dtw.INF), (gaps, last[1:], last[:-1]))
        return jnp.pad(costs, (1, 0), constant_values=dtw.INF), None

    gaps = jnp.square(forecast[:, None] - truth).sum(-1)
    return lax.scan(row, jnp.full(len(truth) + 1, dtw.INF).at[0].set(0), gaps)[0][-1]


def normed_gru(sequences: Array, lengths: Array, *params: Array) -> Array:
    inner, gain, outer, outer_bias, norm_scale, norm_shift = params

    def step(h: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        (t, new), old = now, h @ inner
        gates = jax.nn.standardize(new[:, gru.WIDTH :] + old[:, gru.WIDTH :], epsilon=1e-5)
        keep, consult = jnp.split(jax.nn.sigmoid(gates * norm_scale + norm_shift), 2, axis=1)
        draft = new[:, : gru.WIDTH] + consult * old[:, : gru.WIDTH]
        spread = draft.std(1, ddof=1, keepdims=True) + 1e-5
        draft = (draft - draft.mean(1, keepdims=True)) / spread
        h = jnp.where((t < lengths)[:, None], keep * h + (1 - keep) * jnp.tanh(gain * draft), h)
        return h, h

    inputs = jnp.arange(len(sequences)), sequences @ outer.T + outer_bias
    return lax.scan(step, jnp.zeros((len(lengths), gru.WIDTH)), inputs)[1]


@jax.custom_vjp
def fire(excess: Array) -> Array:
    return (excess > 0).astype(excess.dtype)


fire.defvjp(
    lambda excess: (fire(excess), excess),
    lambda excess, grad: (jnp.where(excess < -1, 0, grad / (1 + 4 * jnp.abs(excess)) ** 2),),
)


def spiking_layers(events: Array, *params: Array) -> Array:
    def step(leak: Array, voltage: Array, current: Array) -> tuple[Array, Array]:
        voltage = leak * voltage + current
        fired = fire(voltage - spiking.THRESHOLD)
        return voltage * (1 - lax.stop_gradient(fired)), fired

    spikes = events.swapaxes(0, 1)
    for leak, synapses in zip(params[::2], params[1::2], strict=True):
        currents = spikes @ synapses.T
        _, spikes = lax.scan(partial(step, leak), jnp.zeros_like(currents[0]), currents)
    return spikes.mean(0)


PROGRAMS: dict[str, Callable[..., Array]] = {
    "copy_attention": copy_attention,
    "garch_likelihood": garch_likelihood,
    "lateral_planes": lateral_planes,
    "neuron_dag": neuron_dag,
    "normed_gru": normed_gru,
    "soft_dtw": soft_dtw,
    "spiking_layers": spiking_layers,
}


def to_jax(tensor: torch.Tensor) -> Array:
    return jnp.array(tensor.detach().numpy()).block_until_ready()


def stepper(name: str, workload: Workload, _scale: int) -> Stepper:
    """Both passes are one compiled call, on arrays that JAX already holds."""
    # After making the inputs, PyTorch's other threads would spin on the cores that JAX needs.
    torch.set_num_threads(1)
    program = PROGRAMS[name]
    example = (*workload.inputs(0), *workload.params)
    leaves = [i for i, tensor in enumerate(example) if tensor.requires_grad]
    shape = jax.eval_shape(program, *map(to_jax, example)).shape
    weights = to_jax(output_weights(shape, torch.float32))

    @jax.jit
    def both_passes(arguments: list[Array], weights: Array) -> list[Array]:
        output, backward = jax.vjp(program, *arguments)
        gradients = backward(weights)
        return [output, *(gradients[i] for i in leaves)]

    def step(seed: int) -> Step:
        arguments = [to_jax(tensor) for tensor in (*workload.inputs(seed), *workload.params)]
        started = time.perf_counter()
        results = jax.block_until_ready(both_passes(arguments, weights))
        return Step(time.perf_counter() - started, [np.asarray(x) for x in results])

    return step
