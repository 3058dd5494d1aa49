"""The decorator, and how what it returns binds, copies and pickles."""

from __future__ import annotations

import functools
import os
import pkgutil
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn
from torch.compiler import is_compiling

from finegrad._jit.check import checked_call
from finegrad._native import Runner

F = TypeVar("F", bound=Callable[..., Any])


@overload
def jit(function: F, /, *, replay: bool | None = None, check: bool = False) -> F: ...
@overload
def jit(*, replay: bool | None = None, check: bool = False) -> Callable[[F], F]: ...
def jit(function: Any = None, /, *, replay: bool | None = None, check: bool = False) -> Any:
    """Run a function, a method or an `nn.Module` on finegrad, with PyTorch's results.

    By default a call is replayed from a plan where that is known to be safe, and runs eagerly
    elsewhere. `replay=False` is always eager, and `replay=True` raises where it cannot replay.
    `check=True` compares each call's values and gradients with PyTorch's, which is slow.
    """
    if function is None:
        return functools.partial(jit, replay=replay, check=check)
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(jit(function.__func__, replay=replay, check=check))
    if isinstance(function, type) or not callable(function):
        raise TypeError(
            f"jit: expected a function, a method or a module, got {function!r}. "
            "For a class, decorate one of its methods or instances."
        )
    if isinstance(function, nn.Module):
        return _decorate_module(function, replay, check)
    return Jitted(function, replay, check)


class Jitted:
    """A decorated function. The guard of a plan skips attributes that start with `_finegrad`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], replay: bool | None, check: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        disabled = os.environ.get("FINEGRAD_DISABLE", "") not in ("", "0")
        self._finegrad_runner = None if disabled else Runner(replay)
        self._finegrad_replay = replay
        self._finegrad_check = check
        self._finegrad_methods: dict[int, tuple[Jitted, object]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or self._finegrad_runner is None:
            return self.__wrapped__(*args, **kwargs)
        if self._finegrad_check:
            return checked_call(self._finegrad_runner, self.__wrapped__, args, kwargs)
        return self._finegrad_runner.call(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None or not isinstance(self.__wrapped__, (types.FunctionType, Jitted)):
            return self
        return types.MethodType(self if is_compiling() else self._method_of(instance), instance)

    def _method_of(self, instance: object) -> Jitted:
        """A copy with plans and a report of its own, which lives as long as `instance`."""
        methods, key = self._finegrad_methods, id(instance)
        if key not in methods:
            if self._finegrad_runner is None or not type(instance).__weakrefoffset__:
                return self
            method = object.__new__(Jitted)
            vars(method).update(vars(self), _finegrad_runner=self._finegrad_runner.sibling())
            methods[key] = method, weakref.ref(instance, functools.partial(methods.pop, key))
        return methods[key][0]

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        except (AttributeError, ImportError, ValueError):
            pass  # It has no importable name, so it is saved as the function that it wraps.
        return _decorator_of(self), (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"finegrad.jit({self.__wrapped__!r})"


def _decorator_of(jitted: Jitted) -> Callable[..., Any]:
    """`jit` with the same options. A pickle of it has only public names."""
    return functools.partial(jit, replay=jitted._finegrad_replay, check=jitted._finegrad_check)


def _decorate_module(module: nn.Module, replay: bool | None, check: bool) -> nn.Module:
    """An instance of a subclass that has its own `forward` and shares all else with `module`."""
    module = getattr(module, "_finegrad_original", module)
    base: type = type(module)
    twin: nn.Module = object.__new__(_twin_class(base))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "forward", Jitted(module.forward, replay, check))
    object.__setattr__(twin, "_finegrad_original", module)
    return twin


def _reduce_twin(twin: Any, _protocol: int) -> tuple[Any, ...]:
    return _decorator_of(twin.forward), (twin._finegrad_original,)


@functools.lru_cache(maxsize=256)
def _twin_class(base: type) -> Any:
    namespace = {
        "__slots__": ("forward", "_finegrad_original"),
        "__module__": base.__module__,
        "__reduce_ex__": _reduce_twin,
    }
    return type(base.__name__, (base,), namespace)


def undecorated(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `jit` was given, if it returned `function`."""
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Jitted):
        return types.MethodType(undecorated(function.__func__), function.__self__)
    if isinstance(function, Jitted):
        return undecorated(function.__wrapped__)
    return getattr(function, "_finegrad_original", function)


def runner_of(decorated: object) -> Runner | None:
    """The runner behind a decorated function, method or module; None if finegrad is disabled."""
    target = decorated.forward if isinstance(decorated, nn.Module) else decorated
    target = getattr(target, "__func__", target)
    if not isinstance(target, Jitted):
        raise TypeError(f"explain: expected what finegrad.jit returned, got {decorated!r}.")
    return target._finegrad_runner
