"""PyTorch's side of an op that finegrad lacks: a call as a pure function of its tensors."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_RANK = 8
_DTYPES = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}
_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), numbers.Number, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.Generator),
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These depend on shapes, strides and dtypes, never on values.
_QUERIES = _names(
    """__get__ __len__ __dlpack_device__ _parse_to dense_dim dim dim_order element_size get_device
    is_coalesced is_complex is_conj is_contiguous is_distributed is_floating_point is_inference
    is_neg is_pinned is_same_size is_signed ndimension nelement numel result_type size sparse_dim
    stride"""
)
# These read or change which tensor an operand is, or its storage beyond its own elements.
_BY_IDENTITY = _names(
    """__deepcopy__ __delete__ __reduce_ex__ __set__ __setstate__ _backward_hooks _base _cdata
    _grad _grad_fn _is_view _post_accumulate_grad_hooks _typed_storage _version as_strided
    as_strided_ as_strided_copy as_strided_scatter as_subclass detach_ is_set_to is_shared output_nr
    register_post_accumulate_grad_hook set_ share_memory_ storage storage_offset
    untyped_storage"""
)
_IN_PLACE = _names(
    """__iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__
    __irshift__ __isub__ __itruediv__ __ixor__ __setitem__"""
)
# Whether these draw random numbers depends on the values that they are given.
_SOMETIMES_RANDOM = ("rrelu", "poisson", "binomial")


class _Hole(NamedTuple):
    position: int


def _map(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `leaf` applied to everything else in them."""
    kind = type(value)
    if kind is dict:
        return {key: _map(item, leaf) for key, item in value.items()}
    if kind is slice:
        return slice(*_map((value.start, value.stop, value.step), leaf))
    if kind is list or (issubclass(kind, tuple) and kind not in (torch.Size, _Hole)):
        return getattr(kind, "_make", kind)([_map(item, leaf) for item in value])
    return leaf(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(value, found.append)
    return found


def _is_tensor(value: object) -> bool:
    return hasattr(type(value), "__torch_function__")


def _hollow(value: Any) -> tuple[Any, list[Any]]:
    """`value` with holes for its tensors, and those tensors, each once."""
    holes: dict[int, _Hole] = {}
    tensors: list[Any] = []

    def replace(item: Any) -> Any:
        if not _is_tensor(item):
            return item
        if id(item) not in holes:
            holes[id(item)] = _Hole(len(tensors))
            tensors.append(item)
        return holes[id(item)]

    return _map(value, replace), tensors


def _fill(template: Any, tensors: Sequence[Any]) -> Any:
    return _map(template, lambda item: tensors[item.position] if type(item) is _Hole else item)


def _holes(template: Any) -> list[int]:
    return sorted({item.position for item in _leaves(template) if type(item) is _Hole})


def is_constant(value: object) -> bool:
    """Whether a plan may keep `value` for later calls."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANTS)


def _can_hold(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.dim() <= _MAX_RANK
    )


def _dense(tensor: Tensor) -> Tensor:
    """Without gaps or overlaps, which `clone` removes while it keeps the order of dimensions."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() else tensor.clone()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.data_ptr() else 0


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return str(name).partition(".")[0]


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


class Outcome(NamedTuple):
    outputs: list[Tensor]
    # For each tensor in the result: ("operand", i), ("output", i), ("leaf", i) for an output that
    # requires a gradient of its own, or ("view", i, sizes, strides, offset) of an operand.
    places: list[tuple[Any, ...]]
    template: Any

    def assemble(self, tensors: Sequence[Any]) -> Any:
        return _fill(self.template, tensors)


class Operation(_Recorded):
    """One call of a PyTorch function. It writes only to copies, which lead its outputs."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        (self.args, self.kwargs), self._operands = _hollow((args, kwargs))
        self.input_count = len(self._operands)
        kind = _name_of(function)
        is_property = kind in ("__get__", "__set__", "__delete__")
        self.name = getattr(function.__self__, "__name__", kind) if is_property else kind
        constants = [item for item in _leaves((self.args, self.kwargs)) if type(item) is not _Hole]
        self.generators = [torch.default_generator]
        self.generators += [item for item in constants if isinstance(item, torch.Generator)]

        by_identity = kind in _BY_IDENTITY or self.name in _BY_IDENTITY
        self.is_query = kind in _QUERIES and not by_identity
        self.written = self._targets(kind)
        self.writes_unversioned = False
        is_opaque = getattr(getattr(function, "_schema", None), "is_mutable", False) or any(
            kwargs.get(name) for name in ("max_norm", "sparse", "sparse_grad")
        )
        self.may_change_operands = bool(self.written) or by_identity or is_opaque
        self.needs_real_tensors = by_identity or is_opaque or not all(map(is_constant, constants))

    def take_operands(self) -> list[Any]:
        operands, self._operands = self._operands, []
        return operands

    def _targets(self, kind: str) -> list[int]:
        in_place = kind in _IN_PLACE or (kind.endswith("_") and not kind.endswith("__"))
        targets = [self.kwargs.get("out")]
        if in_place or self.kwargs.get("inplace") is True:
            targets += [*self.args, *self.kwargs.values()][:1]
        return _holes(targets)

    def _run(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any, list[Tensor]]:
        """The tensors that the function got, its result with holes, and the tensors in that."""
        given = list(inputs)
        for i in self.written:
            given[i] = inputs[i].clone()
        result = self.function(*_fill(self.args, given), **_fill(self.kwargs, given))
        return given, *_hollow(result)

    def start(self, inputs: Sequence[Tensor], is_traced: bool) -> Outcome | None:
        """Run it for the first time. None, with no effect, if it needs PyTorch's own tensors."""
        if "batch_norm" in self.name or "instance_norm" in self.name:
            # These update their running statistics without advancing a version.
            self.written = [i for i, t in enumerate(inputs) if t.dim() == 1 and not t.requires_grad]
            self.writes_unversioned = True
        before = [] if self.is_query else [g.get_state() for g in self.generators]
        given, self.template, results = self._run(inputs)
        places = self._locate(inputs, given, results)
        if places is None:
            for generator, state in zip(self.generators, before, strict=False):
                generator.set_state(state)
            return None

        self.fresh = [k for k, place in enumerate(places) if place[0] in ("output", "leaf")]
        outputs = [_dense(t) for t in self._outputs(given, results)]
        is_random = any(word in self.name for word in _SOMETIMES_RANDOM) or not all(
            torch.equal(generator.get_state(), state)
            for generator, state in zip(self.generators, before, strict=False)
        )
        if is_random and any(output.grad_fn for output in outputs):
            self.state_count = len(before)
            outputs += [state.view(torch.int64) for state in before]
        values = [item for item in _leaves(self.template) if type(item) is not _Hole]
        reads_values = bool(inputs) and not self.is_query and (any(v is not None for v in values) or not (results or outputs))
        self.has_effects = is_random or reads_values
        self.is_recorded = bool(outputs) or self.has_effects
        self.is_counted = not self.is_query and (self.is_recorded or bool(results))
        self.can_replay = not is_traced or all(map(is_constant, values))
        outcome = Outcome(outputs, places, self.template)
        if not (is_traced and self.can_replay):
            self.template = None
        return outcome

    def _locate(
        self, inputs: Sequence[Tensor], given: Sequence[Tensor], results: Sequence[Tensor]
    ) -> list[tuple[Any, ...]] | None:
        for i in self.written:
            was, now = inputs[i], given[i]
            reshaped = now.shape != was.shape or now.stride() != torch.empty_like(was).stride()
            unrecorded = now.grad_fn is not None and now.grad_fn.name() == "CloneBackward0"
            if reshaped or unrecorded or not _can_hold(now):
                return None
        if not all(map(_can_hold, results)):
            return None
        places: list[tuple[Any, ...]] = []
        count = len(self.written)
        for result in results:
            memory = _memory(result)
            same = [i for i, t in enumerate(given) if t is result]
            viewed = [i for i, t in enumerate(given) if memory and _memory(t) == memory]
            if same:
                places.append(("operand", same[0]))
            elif not viewed:
                is_leaf = result.requires_grad and result.is_leaf and not result._is_view()
                places.append(("leaf" if is_leaf else "output", count))
                count += 1
            elif (view := self._view(result, given, viewed)) is not None:
                places.append(view)
            else:
                return None
        return places

    def _view(
        self, result: Tensor, given: Sequence[Tensor], candidates: Sequence[int]
    ) -> tuple[Any, ...] | None:
        # Operands may start at one address, but each is its own base.
        exact = [i for i in candidates if result._base is given[i]]
        if not exact or exact[0] in self.written:
            return None
        base = given[exact[0]]
        if (result.dtype, result.requires_grad) != (base.dtype, base.requires_grad):
            return None
        return "view", exact[0], tuple(result.shape), result.stride(), result.storage_offset()

    def _outputs(self, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return [given[i] for i in self.written] + [results[k] for k in self.fresh]

    def evaluate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        states = [g.get_state().view(torch.int64) for g in self.generators[: self.state_count]]
        given, template, results = self._run(inputs)
        if self.template is not None and repr(_leaves(template)) != repr(_leaves(self.template)):
            raise RuntimeError(f"{self.name} gave another value")
        return self._outputs(given, results) + states

    def recompute(self, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        drawn = [(g, g.get_state()) for g in self.generators[: self.state_count]]
        for (generator, _), state in zip(drawn, states, strict=True):
            generator.set_state(state.contiguous().view(torch.uint8).clone())
        try:
            given, _, results = self._run(inputs)
        finally:
            for generator, state in drawn:
                generator.set_state(state)
        return self._outputs(given, results)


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
            outputs = self.base.recompute(operands, inputs[count:first_seed])
        seeds = zip((outputs[k] for k in self.seeded), inputs[first_seed:], strict=True)
        starts = [(output, seed) for output, seed in seeds if output.requires_grad]
        if not starts:
            return {}
        gradients = torch.autograd.grad(
            [output for output, _ in starts],
            [operands[i] for i in self.wanted],
            [seed for _, seed in starts],
            create_graph=create_graph,
            allow_unused=True,
        )
        return {i: g for i, g in zip(self.wanted, gradients, strict=True) if g is not None}
