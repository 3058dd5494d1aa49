"""`track`, and the log that it gives."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from finegrad import _native
from finegrad._track.cuda import DeviceClock

if TYPE_CHECKING:
    from finegrad._track.offload import OffloadPlan

T = TypeVar("T", bound=Tensor)


class Recording:
    """One native tracker, and what Python tells it of models and optimizers."""

    # Ends the recording of the `finegrad` command, for a script that makes one of its own.
    give_way: ClassVar[Callable[[], None] | None] = None

    def __init__(self, model: nn.Module | None, max_events: int, entry: FrameType | None) -> None:
        from finegrad._track import pytorch  # private names, which a later PyTorch may lack

        pytorch.claim_key()  # before the clock starts
        self.models: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self.tracker = _native.Tracker(max_events)
        self._model, self._entry = model, entry
        self._clock = DeviceClock(self.tracker.now, self.tracker.set_device_times)
        self._namesakes: collections.Counter[str] = collections.Counter()

    def start(self) -> None:
        if Recording.give_way is not None:
            Recording.give_way()
        model, self._model = self._model, None
        entry, self._entry = self._entry, None
        self.tracker.start(entry, self.discover if model is None else None, self._clock)
        self._hook = register_optimizer_step_post_hook(self._add_state)
        try:
            self.tracker.add_training_line()
            if model is not None:
                self.add_model(model, "")
        except BaseException:
            self.models.clear()
            self.stop()
            raise

    def stop(self) -> None:
        try:
            self._add_parameters()
            self._clock.settle()
        finally:
            self._hook.remove()
            self.tracker.stop()

    def report(self) -> _native.TrackReport:
        self._clock.settle()
        return self.tracker.report()

    def discover(self, model: nn.Module) -> None:
        """Without a model given, each outermost module is one, under the name of its class."""
        name = type(model).__name__
        has_state = any(True for _ in model.parameters())
        self._namesakes[name] += has_state
        count = self._namesakes[name]
        self.add_model(model, f"{name}#{count}" if has_state and count > 1 else name)

    def adopt(self, earlier: Recording) -> None:
        self._namesakes = earlier._namesakes
        for model, prefix in earlier.models.items():
            self.add_model(model, prefix)

    def add_model(self, model: nn.Module, prefix: str) -> None:
        self.models[model] = prefix
        for path, module in model.named_modules(prefix=prefix):
            self.tracker.add_module(module, path)
        for path, buffer in model.named_buffers(prefix):
            self.tracker.add_parameter(buffer, path, "")
        self._add_parameters()

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        self.tracker.add_training_line()
        yield
        self._add_parameters()
        self.tracker.end_step()

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for model, prefix in list(self.models.items()):
            yield from model.named_parameters(prefix)

    def _add_parameters(self) -> None:
        """Again whenever new gradients, or the weights of a lazy module, may have appeared."""
        for path, parameter in self._parameters():
            self.tracker.add_parameter(parameter, path, "")
            if parameter.is_leaf and parameter.grad is not None:
                self.tracker.add_parameter(parameter.grad, path, "grad")

    def _add_state(self, optimizer: optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        for path, parameter in self._parameters():
            state = optimizer.state.get(parameter)
            for part, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor):
                    self.tracker.add_parameter(value, path, str(part))


class Log:
    """What `track` gives: a context manager that records, and then the record."""

    class Access(NamedTuple):
        """One op's use of a tensor. Times are nanoseconds since tracking began."""

        phase: str  # "forward", "backward" or "optimizer"
        op: str
        module: str
        mode: str  # "read" or "write"
        start: int
        end: int

    class Save(NamedTuple):
        """One op's claim on a tensor for its backward."""

        op: str
        module: str
        time: int
        reused: int | None

    def __init__(self, model: nn.Module | None, max_events: int) -> None:
        self._arguments = model, max_events
        self._recording: Recording | None = None
        self._exit: contextlib.ExitStack | None = None
        self._final: _native.TrackReport | None = None
        self._tensors: list[_native.TensorRecord] | None = None

    @classmethod
    def _of(cls, ended: Recording) -> Log:
        log = cls(None, 0)
        log._recording = ended
        return log

    def __enter__(self) -> Log:
        from finegrad._track import pytorch  # private names, which a later PyTorch may lack

        if self._recording is not None:
            raise RuntimeError("track: a log records one block; call finegrad.track again")
        recording = Recording(*self._arguments, sys._getframe(1))
        with contextlib.ExitStack() as stack:
            recording.start()
            stack.callback(recording.stop)
            stack.enter_context(pytorch.watching(recording.around_step))
            self._recording, self._exit = recording, stack.pop_all()
        self._arguments = None, 0
        return self

    def __exit__(self, *_error: object) -> None:
        stack, self._exit = self._exit, None
        if stack is not None:
            stack.close()
        if warning := self._recorded().tracker.warning():
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def name(self, tensor: T, name: str) -> T:
        """Give a name to the storage of `tensor`, and return `tensor`."""
        if not isinstance(tensor, Tensor) or not isinstance(name, str):
            given = f"{type(tensor).__name__} and {type(name).__name__}"
            raise TypeError(f"log.name: expected a tensor and then a string, got {given}.")
        tracker = self._recorded().tracker
        text = name.encode(errors="backslashreplace").decode()  # a path may not be valid Unicode
        if not tracker.set_name(tensor, text) and not tracker.warning():
            raise ValueError(
                f"log.name: expected a tensor that the log has seen, but {name!r} is not one. "
                "Name it inside the `with` block."
            )
        self._final = self._tensors = None
        return tensor

    @property
    def tensors(self) -> list[_native.TensorRecord]:
        """A record for each storage, in the order in which they were met."""
        if self._exit is not None or self._tensors is None:
            tensors = self._report().tensors
            if self._exit is not None:
                return tensors
            self._tensors = tensors
        return self._tensors

    @property
    def slow_lines(self) -> list[_native.SlowLine]:
        """The lines that `finegrad.jit` would speed up, largest share of the step first."""
        return self._report().slow_lines

    @property
    def peak_bytes(self) -> int:
        """The most memory that the tensors took at once, on the device where that is highest."""
        return self._report().peak_bytes

    def __str__(self) -> str:
        return _native.report_table(self._report()).removesuffix("\n")

    def __reduce__(self) -> NoReturn:
        raise TypeError("track: a log cannot be pickled or copied. Write it with `log.save(path)`.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace (.json), a row for each tensor (.csv) or a page (.html)."""
        _native.save_report(self._report(), os.fsencode(path))

    def offload(
        self, budget: float, *, directory: str | os.PathLike[str] | None = None
    ) -> OffloadPlan:
        """A plan under which later steps keep at most `budget` bytes of activations in memory.

        A budget between 0 and 1 is a share of the tracked peak. Saved activations that sit idle go
        to a scratch file in `directory`, or from a CUDA device to pinned memory, and return before
        backward reads them. Raises ValueError, with the least possible, if the budget is too small.
        """
        from finegrad._track.offload import OffloadPlan  # private names, as above

        return OffloadPlan(self._report(), budget, directory)

    def _recorded(self) -> Recording:
        if self._recording is None:
            raise RuntimeError("track: nothing was recorded; use it in a `with` statement")
        return self._recording

    def _report(self) -> _native.TrackReport:
        if self._exit is not None:
            return self._recorded().report()
        if self._final is None:
            self._final = self._recorded().report()
        return self._final


def track(model: nn.Module | None = None, *, max_events: int = _native.MAX_EVENTS) -> Log:
    """Record when each tensor of a `with` block is made, saved, read again and freed.

    `model` gives the paths of modules and the names of parameters. Without one, each outermost
    module that runs is named after its class. Past `max_events`, recording stops with a warning.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"track: expected an nn.Module or None, got {type(model).__name__}. "
            "To track a function, call it inside `with finegrad.track():`."
        )
    if not isinstance(max_events, int):
        raise TypeError(f"track: expected max_events to be an int, got {max_events!r}.")
    return Log(model, max_events)
