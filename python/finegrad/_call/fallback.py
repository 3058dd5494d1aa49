"""PyTorch's side of an op that finegrad lacks: a call as a pure function of its tensors."""

from __future__ import annotations

import enum
import numbers
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegrad._call.encoding import EncodedInputs, Sparse, can_hold, decode, encode
from finegrad._call.engine import differentiate
from finegrad._call.templates import Hole, fill, hole_positions, hollow, is_flat
from finegrad._call.traits import NORMS, SOMETIMES_RANDOM, traits_of
from finegrad._call.transfers import DeviceGenerator, on_device

_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), numbers.Number, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.Generator),
)


def is_constant(value: object) -> bool:
    """Whether a plan may keep `value` for later calls."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def _dense(tensor: Tensor) -> Tensor:
    """Without gaps or overlaps, which `clone` removes while it keeps the order of dimensions."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() else tensor.clone()


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _is_plain_write(original: Tensor, copy: Tensor, decoded: Tensor) -> bool:
    """Whether an op changed only the elements of `copy`, under the caller's gradient mode."""
    return (
        (decoded is copy or _shares_memory(copy, decoded))
        and encode(decoded).shape == original.shape
        and encode(decoded).stride() == torch.empty_like(original).stride()
        and (copy.grad_fn is None or copy.grad_fn.name() != "CloneBackward0")
    )


def _restore(states: Iterable[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def overlap(a: Tensor, b: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _updated_statistics(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    first = 1 if isinstance(function, types.FunctionType) else 3
    statistics = [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
    flags = [*args[5:6], kwargs.get("training"), kwargs.get("use_input_stats")]
    return [] if any(flag is False for flag in flags) else hole_positions(statistics)


class _Recorded:
    """What the tape and a plan keep. It holds no tensor of any one call."""

    name: str
    input_count: int
    state_count = 0  # outputs at the end that are states of random generators
    has_effects = False

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def recompute(self, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        """The outputs again, with the random numbers that were drawn the first time."""
        return self.evaluate(inputs)

    def replay(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for output, value in zip(outputs, self.evaluate(inputs), strict=True):
                if (value.shape, value.dtype) != (output.shape, output.dtype):
                    raise RuntimeError(f"{self.name} gave a result of another shape or dtype")
                output.copy_(value)


class _Run(NamedTuple):
    given: list[Tensor]  # the inputs, with copies of those that are written
    operands: list[Tensor]  # the same, decoded
    template: Any  # the result, with holes for its tensors
    values: list[Any]  # what it holds besides
    results: list[Tensor]
    encodings: list[Tensor]


class Place(NamedTuple):
    """Where a tensor of the result comes from."""

    kind: str  # "operand", "view" of an operand, "output", or "leaf" made of an output
    position: int
    model: Tensor | None = None  # if it is encoded, an empty tensor of its dtype
    geometry: tuple[Any, ...] = ()  # a view's sizes, strides and offset


class Outcome(NamedTuple):
    outputs: list[Tensor]
    places: list[Place]
    template: Any

    def assemble(self, tensors: Sequence[Any]) -> Any:
        return fill(self.template, tensors)


class Operation(_Recorded):
    """One call of a PyTorch function. It writes only to copies, which lead its outputs."""

    writes_unversioned = False
    is_on_device = False

    def __init__(
        self, function: Any, args: Any, kwargs: dict[str, Any], inputs: EncodedInputs | None = None
    ) -> None:
        self.function = self._call = function
        self.name, self.is_query, in_place, is_opaque = traits_of(function)
        if inputs is not None and not in_place:
            args = tuple(map(inputs.taken_apart, args))
        self.arguments, self._operands, constants = hollow((args, kwargs))
        self.input_count = len(self._operands)
        self.generators: list[Any] = [torch.default_generator]
        self.generators += [item for item in constants if type(item) is torch.Generator]
        if kwargs:
            in_place |= kwargs.get("inplace") is True
            is_opaque |= any(kwargs.get(name) for name in ("max_norm", "sparse", "sparse_grad"))
        args, kwargs = self.arguments
        self.written = self.outs = hole_positions(kwargs.get("out"))
        if in_place:
            self.written = hole_positions([kwargs.get("out"), *[*args, *kwargs.values()][:1]])
        if self.name in NORMS:
            self.written = sorted({*self.written, *_updated_statistics(function, args, kwargs)})
            self.writes_unversioned = not self.outs
        self.may_change_operands = is_opaque or bool(self.written)
        self.needs_real_tensors = is_opaque or not all(map(is_constant, constants))

    def take_operands(self) -> list[Any]:
        operands, self._operands = self._operands, []
        return operands

    def _run(self, inputs: Sequence[Tensor]) -> _Run:
        given = list(inputs)
        for i in self.written:
            given[i] = given[i].clone()
        operands = given.copy()
        for i, dtype in self.encoded:
            operands[i] = decode(given[i], dtype)
        args, kwargs = fill(self.arguments, operands)
        args = [item.build() if type(item) is Sparse else item for item in args]
        template, results, values = hollow(self._call(*args, **kwargs))
        return _Run(given, operands, template, values, results, [encode(t) for t in results])

    def _outputs(self, run: _Run) -> list[Tensor]:
        return [run.given[i] for i in self.written] + [run.encodings[k] for k in self.fresh]

    def start(
        self,
        inputs: Sequence[Tensor],
        models: Sequence[Tensor | None],
        is_traced: bool,
        device: torch.device | None,
    ) -> Outcome | None:
        """Run it for the first time. None, with no effect, if it needs PyTorch's own tensors.

        `device` is where PyTorch would run it, if not on the CPU.
        """
        self.encoded = [(i, model.dtype) for i, model in enumerate(models) if model is not None]
        # On a copy, PyTorch would not see an overlap that it refuses.
        if any(overlap(inputs[i], t) for i in self.outs for t in inputs if t is not inputs[i]):
            return None
        states, run = self._run_first(inputs, device)
        if any(not tensor.is_inference() and tensor._version for tensor in inputs):
            raise RuntimeError(
                f"{self.name}: expected an op that writes to an operand to say so by its name or "
                "its schema, got one that does not. Call it outside finegrad.jit."
            )
        places = self._locate(inputs, run, is_traced)
        if places is None:
            _restore(states)
            return None
        self.fresh = [k for k, place in enumerate(places) if place.kind in ("output", "leaf")]
        self.template, self.result_dtypes = run.template, [t.dtype for t in run.results]
        outputs = [_dense(t) for t in self._outputs(run)]
        has_history = any(output.grad_fn for output in outputs)
        is_random = self._drew(states)
        if is_random and has_history:
            self.state_count = len(states)
            outputs += [state.view(torch.int64) for _, state in states]

        # A plan runs an op that gives Python a value, or that can only raise, as a check.
        values = run.values
        is_check = any(value is not None for value in values) or not (places or outputs)
        self.has_effects = is_random or (is_check and bool(inputs) and not self.is_query)
        self.is_recorded = bool(outputs) or self.has_effects
        self.is_counted = not self.is_query and (self.is_recorded or bool(places))
        self.can_replay = not is_traced or all(map(is_constant, values))
        self.values = repr(values) if is_traced and self.can_replay else None
        self.is_plain = not values and self._is_plain(places, run.template, [*inputs, *outputs])
        return Outcome(outputs, places, run.template)

    def _run_first(self, inputs: Sequence[Tensor], device: torch.device | None) -> tuple[Any, _Run]:
        """The generators' states before it, and its run. A random op moves to the device."""

        def run() -> tuple[Any, _Run]:
            states = [] if self.is_query else [(g, g.get_state()) for g in self.generators]
            return states, self._run(inputs)

        if device is None or len(self.generators) == 1:
            states, result = run()
            if device is None or not self._drew(states):
                return states, result
            _restore(states)
        self.is_on_device = True
        self._call = on_device(self.function, device)
        self.generators.append(DeviceGenerator(device))
        return run()

    def _is_plain(self, places: list[Place], template: Any, tensors: list[Tensor]) -> bool:
        """Whether later calls of its kind can take the short way. An empty tensor shows nothing."""
        if (
            self.encoded
            or self.is_on_device
            or self.is_query
            or self.state_count
            or self.outs
            or (self.writes_unversioned and self.written)
        ):
            return False
        if self.written:
            first = self.arguments[0][:1]
            fits = first == (Hole(0),) and self.written == [0] and places == [Place("operand", 0)]
        else:
            fits = all(place.kind == "output" and place.model is None for place in places)
        return fits and is_flat(template, len(places)) and all(t.numel() for t in tensors)

    def _drew(self, states: Sequence[tuple[torch.Generator, Tensor]]) -> bool:
        return any(word in self.name for word in SOMETIMES_RANDOM) or not all(
            generator.get_state().view(torch.int64).equal(state.view(torch.int64))
            for generator, state in states
        )

    def _locate(self, inputs: Sequence[Tensor], run: _Run, is_traced: bool) -> list[Place] | None:
        if not all(_is_plain_write(inputs[i], run.given[i], run.operands[i]) for i in self.written):
            return None
        places: list[Place] = []
        count = len(self.written)
        for result, encoding in zip(run.results, run.encodings, strict=True):
            if not can_hold(encoding) or not (encoding is result or is_traced):
                return None
            model = None if encoding is result else result.new_empty(0).detach()
            same = [i for i, operand in enumerate(run.operands) if operand is result]
            if same:
                places.append(Place("operand", same[0]))
            elif any(_shares_memory(result, operand) for operand in run.operands):
                view = encoding if result.is_complex() else result
                if (i := self._viewed_by(view, run)) is None:
                    return None
                geometry = tuple(view.shape), view.stride(), view.storage_offset()
                places.append(Place("view", i, model, geometry))
            else:
                is_leaf = result.requires_grad and result.is_leaf and not result._is_view()
                if is_leaf and model is not None:
                    return None
                places.append(Place("leaf" if is_leaf else "output", count, model))
                count += 1
        return places

    def _viewed_by(self, view: Tensor, run: _Run) -> int | None:
        """The operand of which the tape can take the same view."""
        for i, (given, operand) in enumerate(zip(run.given, run.operands, strict=True)):
            # A wider encoding is a copy, whose views are those of the operand if its strides are.
            base = (
                operand
                if not operand.is_complex() and operand.stride() == given.stride()
                else given
            )
            is_alike = (view.dtype, view.requires_grad) == (base.dtype, base.requires_grad)
            if view._base is base and is_alike and i not in self.written:
                return i
        return None

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        states = [g.get_state().view(torch.int64) for g in self.generators[: self.state_count]]
        run = self._run(inputs)
        if self.values is not None and repr(run.values) != self.values:
            raise RuntimeError(f"{self.name} gave another value")
        return self._outputs(run) + states

    def recompute(self, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        if not states:
            return self._outputs(self._run(inputs))
        generators = self.generators[: self.state_count]
        current = [(generator, generator.get_state()) for generator in generators]
        _restore(zip(generators, (s.clone().view(torch.uint8) for s in states), strict=True))
        try:
            return self._outputs(self._run(inputs))
        finally:
            _restore(current)


def plain_operation(
    function: Any, args: Any, kwargs: dict[str, Any], count: int, is_sequence: bool, draws: bool
) -> Operation:
    """An operation as `start` leaves it if it is plain and gives `count` tensors."""
    operation = Operation(function, args, kwargs)
    operation.take_operands()
    operation.encoded, operation.values = [], None
    operation.fresh = [] if operation.written else list(range(count))
    operation.template = tuple(map(Hole, range(count))) if is_sequence else Hole(0)
    operation.result_dtypes, operation.has_effects = [], draws
    return operation


class Gradient(_Recorded):
    """The gradients of some inputs of `base`, from its inputs, its random states and seeds."""

    def __init__(self, base: _Recorded, wanted: Sequence[int], seeded: Sequence[int]) -> None:
        self.base, self.wanted, self.seeded = base, wanted, seeded
        self.name = f"{base.name} backward"
        self.input_count = base.input_count + base.state_count + len(seeded)
        self.reached: list[int] = []

    def start(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = self._gradients(inputs)
        self.reached = list(found)
        return [_dense(gradient.to_dense().resolve_neg()) for gradient in found.values()]

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = self._gradients(inputs)
        return [found[i].to_dense() for i in self.reached]

    def _gradients(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        create_graph = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        count, first_seed = self.base.input_count, self.input_count - len(self.seeded)
        operands = list(inputs[:count])
        for i in self.wanted:
            if not operands[i].requires_grad:
                operands[i] = operands[i].detach().requires_grad_()
        with torch.enable_grad():
            results = self.base.recompute(operands, inputs[count:first_seed])
        pairs = zip((results[k] for k in self.seeded), inputs[first_seed:], strict=True)
        starts = [(output, seed) for output, seed in pairs if output.requires_grad]
        if not starts:
            return {}
        outputs, seeds = zip(*starts, strict=True)
        gradients = differentiate(outputs, [operands[i] for i in self.wanted], seeds, create_graph)
        return {i: g for i, g in zip(self.wanted, gradients, strict=True) if g is not None}
