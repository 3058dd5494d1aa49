"""The module for unstructured networks. Plans trust this file, so it holds no state of its own."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from finegrad._call import transfers
from finegrad._dag import edits, formats, neat, node, optimizers, pickles
from finegrad._dag.edits import Origins, Values
from finegrad._jit.decorator import jit
from finegrad._native import Wiring, dag_call

Edges = Tensor | Iterable[Sequence[int]]
Names = str | Sequence[str | None] | None


def _evaluate(wirings: Wiring | list[Wiring], all_units: bool, *operands: Any) -> Tensor:
    if is_dynamo_compiling():
        compiler: Any = torch.compiler
        return cast(Tensor, compiler.disable(_evaluate)(wirings, all_units, *operands))
    result = dag_call(wirings, all_units, *operands)
    if result is not None:
        return result
    if transfers.suit_a_plan(operands):
        return _planned(wirings, all_units, *operands)
    return node.in_ops(wirings, all_units, operands)


@jit
def _planned(wirings: Wiring | list[Wiring], all_units: bool, *operands: Tensor) -> Tensor:
    """On a device, a network runs as any decorated function does."""
    result = dag_call(wirings, all_units, *operands)
    return node.in_ops(wirings, all_units, operands) if result is None else result


def _does_more(net: DagNet) -> bool:
    """Whether calling it runs code besides `DagNet.forward`, as pruning does."""
    return bool(
        net._forward_pre_hooks
        or net._forward_hooks
        or net._backward_pre_hooks
        or net._backward_hooks
        or type(net).forward is not DagNet.forward
    )


class DagNet(nn.Module):
    """A network in which any unit may read any others, as long as there is no cycle.

    `edges` holds (source, target) unit numbers. The first `n_inputs` units are the inputs and the
    last `n_outputs` the outputs; without `n_units`, the highest number in `edges` is the last. A
    unit's value is `activation(bias + response * aggregation(weight * source))`.

    `activation` is a name for the hidden units, which leaves the outputs linear, or one name for
    each unit. `aggregation` and `response` are also one for all or one for each. `weight` has an
    entry for each edge in the order given, and `bias` one for each unit. What is given for an
    input has no effect.
    """

    weight: Tensor
    bias: Tensor
    wiring_sizes, wiring_edges, wiring_functions, wiring_response = map(
        edits.wiring_entry, edits.WIRING_KEYS
    )

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        edges: Edges,
        activation: Names = "tanh",
        *,
        output_activation: Names = None,
        aggregation: str | Sequence[str] = "sum",
        response: Values = 1.0,
        n_units: int | None = None,
        weight: Values | None = None,
        bias: Values | None = None,
        labels: Iterable[Hashable] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.labels = None if labels is None else tuple(labels)
        self._wiring = Wiring.make(
            edits.whole("DagNet", "n_inputs", n_inputs),
            edits.whole("DagNet", "n_outputs", n_outputs),
            edits.plain(edges),
            None if n_units is None else edits.whole("DagNet", "n_units", n_units),
            activation,
            output_activation,
            aggregation,
            edits.listed(response),
            self.labels,
        )
        self.weight, self.bias = edits.parameters(self._wiring, weight, bias, device, dtype)
        optimizers.watch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        cast(Any, super()).__setstate__({**state, "_wiring": pickles.restore(state["_wiring"])})
        optimizers.watch()

    def forward(self, x: Tensor, all_units: bool = False) -> Tensor:
        """[..., n_inputs] to [..., n_outputs], or with `all_units` to [..., n_units]."""
        return _evaluate(self._wiring, all_units, x, *self._weight_and_bias())

    def _weight_and_bias(self) -> tuple[Any, Any]:
        """As attributes they would cost more than a small network does."""
        own = self._parameters
        if "weight" in own and "bias" in own:
            return own["weight"], own["bias"]
        return self.weight, self.bias

    @staticmethod
    def population(nets: Iterable[DagNet], x: Tensor) -> Tensor:
        """The outputs of each network on `x`, as [networks, ..., n_outputs], on all threads."""
        nets = list(nets)
        for net in nets:
            if not isinstance(net, DagNet):
                raise TypeError(f"population: expected DagNets, got {type(net).__name__}.")
        wirings, operands = [], [x]
        for net in nets:
            if _does_more(net):
                return torch.stack([member(x) for member in nets])
            wirings.append(net._wiring)
            operands += net._weight_and_bias()
        return _evaluate(wirings, False, *operands)

    def reset_parameters(self) -> None:
        """Draw each weight with a variance of one over its target's fan-in, and zero the biases."""
        with torch.no_grad():
            self.weight.copy_(edits.draw_weights(self._wiring, self.weight))
            self.bias.zero_()

    @property
    def n_inputs(self) -> int:
        return self._wiring.n_inputs

    @property
    def n_outputs(self) -> int:
        return self._wiring.n_outputs

    @property
    def n_units(self) -> int:
        return self._wiring.n_units

    @property
    def n_edges(self) -> int:
        return self._wiring.n_edges

    @property
    def edges(self) -> Tensor:
        """A copy, as [E, 2] on the CPU."""
        return self._wiring.edges()

    @property
    def activation(self) -> tuple[str, ...]:
        return self._wiring.activations()

    @property
    def aggregation(self) -> tuple[str, ...]:
        return self._wiring.aggregations()

    @property
    def response(self) -> tuple[float, ...]:
        return self._wiring.responses()

    def extra_repr(self) -> str:
        names = ("n_inputs", "n_outputs", "n_units", "n_edges")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def add_edges(
        self, edges: Edges, weight: Values = 0.0, *, optimizer: Optimizer | None = None
    ) -> Origins:
        """Append edges. Like each edit, it resizes the parameters and the state of `optimizer`."""
        edit = self._wiring.add_edges(edits.plain(edges))
        return edits.apply("add_edges", self, edit, optimizer, weight=weight)

    def remove_edges(self, edges: Edges, *, optimizer: Optimizer | None = None) -> Origins:
        """Remove (source, target) pairs, or the edges where a bool mask is true."""
        edit = self._wiring.remove_edges(edits.chosen_edges(self._wiring, edges))
        return edits.apply("remove_edges", self, edit, optimizer)

    def add_units(
        self,
        count: int = 1,
        activation: Names = "tanh",
        *,
        aggregation: str | Sequence[str] = "sum",
        response: Values = 1.0,
        bias: Values = 0.0,
        optimizer: Optimizer | None = None,
    ) -> Origins:
        """Insert hidden units before the outputs, whose numbers grow by `count`."""
        count = edits.whole("add_units", "count", count)
        edit = self._wiring.add_units(count, activation, aggregation, edits.listed(response))
        return edits.apply("add_units", self, edit, optimizer, bias=bias)

    def remove_units(
        self, units: Tensor | Iterable[int] | int, *, optimizer: Optimizer | None = None
    ) -> Origins:
        """Remove hidden units, by number or by a bool mask, with their edges. The rest close up."""
        edit = self._wiring.remove_units(edits.chosen_units(self._wiring, units))
        return edits.apply("remove_units", self, edit, optimizer)

    @classmethod
    def from_sparse(
        cls, matrix: Tensor, n_inputs: int, n_outputs: int, activation: Names = "tanh", **more: Any
    ) -> DagNet:
        """An edge from j to i for each stored `matrix[i, j]`, row by row."""
        parts = formats.read_sparse(matrix)
        return cls(n_inputs, n_outputs, activation=activation, **parts, **more)

    def to_sparse(self, layout: torch.layout = torch.sparse_coo) -> Tensor:
        """A copy of the weights, in which [i, j] is the edge from j to i."""
        return formats.write_sparse(self._wiring, self.weight, layout)

    def sparse_grad(self, layout: torch.layout = torch.sparse_coo) -> Tensor | None:
        """`weight.grad` in the pattern of `to_sparse`."""
        grad = self.weight.grad
        return None if grad is None else formats.write_sparse(self._wiring, grad, layout)

    @classmethod
    def from_networkx(
        cls,
        graph: Any,
        inputs: Iterable[Hashable] | None = None,
        outputs: Iterable[Hashable] | None = None,
        activation: str = "tanh",
        **more: Any,
    ) -> DagNet:
        """From a `DiGraph`, whose nodes become the `labels`. It reads what `to_networkx` writes."""
        return cls(**formats.read_networkx(graph, inputs, outputs, activation, more))

    def to_networkx(self) -> Any:
        """Edges get `weight`, and nodes `bias`, `activation`, `aggregation` and `response`."""
        return formats.write_networkx(self)

    @classmethod
    def from_neat(
        cls,
        source: Any | Mapping[str, Any] | str | os.PathLike[str],
        config: Any = None,
        **more: Any,
    ) -> DagNet:
        """From neat-python's genome and config, `FeedForwardNetwork`, or JSON (text or a path)."""
        return cls(**neat.read(source, config), **more)

    def write_to_genome(self, genome: Any) -> None:
        """Give the genome that it was imported from its weights, biases and removals."""
        neat.write(self, genome)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        destination.update({prefix + key: value for key, value in self._wiring.state().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _metadata, _strict, missing, _unexpected, errors = rest
        try:
            remaining = edits.load_wiring(self, state, prefix, missing)
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix[:-1]}: {error}" if prefix else str(error))
        else:
            super()._load_from_state_dict(remaining, prefix, *rest)
