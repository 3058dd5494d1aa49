"""How an exported module reaches the tensors that its plan takes, and checks its arguments."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from finegrad._export.listing import Refusal
from finegrad._export.module import Draft

_VALUES = (type(None), type(...), bool, int, float, str, slice, range, torch.dtype, torch.Size)


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or type(value) is types.SimpleNamespace


def _parts(value: Any) -> dict[Any, Any]:
    """What a container holds, by index, key or attribute."""
    if _is_record(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = [*(field.name for field in fields), *getattr(value, "__dict__", ())]
        return {name: getattr(value, name) for name in names}
    if isinstance(value, (tuple, list, dict)):
        return dict(value if isinstance(value, dict) else enumerate(value))
    raise Refusal(
        f"an argument holds a `{type(value).__name__}`, which the module could not check. Pass "
        "tensors, numbers, strings, and containers of them; bind the rest with functools.partial."
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) not in _VALUES and type(value) is not torch.device:
        for part in _parts(value).values():
            yield from tensors_in(part)


def stand_in(value: Any, all_require_grad: bool) -> Any:
    """A copy of an argument that a run may write to. Each of its tensors is dense, and apart."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            raise Refusal("an argument is sparse. Pass its indices and its values.")
        wanted = value.requires_grad or (all_require_grad and value.is_floating_point())
        leaf = value.detach().clone().requires_grad_(wanted)
        return leaf if value.is_leaf else leaf.clone()
    if type(value) in _VALUES or type(value) is torch.device:
        return value
    parts = {key: stand_in(part, all_require_grad) for key, part in _parts(value).items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(parts.values()))
    twin = copy.copy(value)
    store: Any = object.__setattr__ if _is_record(value) else type(twin).__setitem__
    for key, part in parts.items():
        store(twin, key, part)
    return twin


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except (TypeError, ValueError):
        signature = inspect.Signature()
    names = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    # The generated code needs these names for itself.
    taken = ("self", "torch", "getattr", "len", "slice", "inf", "nan")
    names = [f"{name}_" if name in taken else name for name in names[:count]]
    return names + [f"arg_{i}" for i in range(len(names), count)]


def _state_names(function: Any) -> dict[int, str]:
    """Those of a module's state dict, if the function is a module or one's method."""
    module = getattr(function, "__self__", function)
    if not isinstance(module, nn.Module):
        return {}
    named = [*module.named_parameters(), *module.named_buffers()]
    return {id(tensor): name for name, tensor in named}


def _identifier_for(origin: str) -> str:
    """Such as `net_0_weight` for "`net._modules['0']._parameters['weight']` at train.py:3"."""
    words = re.findall(r"\w+", origin.partition("` at ")[0], flags=re.ASCII)
    hidden = ("self", "function", "_modules", "_parameters", "_buffers")
    return "_".join(word for word in words if word not in hidden).lstrip("_0123456789") or "state"


class Inputs(Draft):
    """A draft in which a tensor of the recorded call stands for the node that has its like."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.names: dict[int, str] = {}  # for messages
        self.arguments: dict[int, Any] = {}
        self._state: dict[int, Any] = {}
        self._state_names = _state_names(function)
        names = _parameter_names(function, len(arguments))
        for proxy, value, name in zip([*map(self.argument, names)], arguments, names, strict=True):
            self._check(proxy, value, name)
        if self.arguments:
            self.anchor = functools.partial(next, iter(self.arguments.values()))

    def _check(self, proxy: Any, value: Any, name: str) -> None:
        if isinstance(value, Tensor):
            self.require_kind(proxy, f"`{name}`", value.shape, value.dtype)
            self.arguments[id(value)], self.names[id(value)] = proxy, f"`{name}`"
        elif type(value) in _VALUES:
            same = proxy != proxy if value != value else proxy == value
            self.require(same, f"export: expected `{name}` to be {value!r}, as it was exported")
        elif type(value) is not torch.device:
            parts = _parts(value)
            if not _is_record(value):
                self._check_keys(proxy, value, name)
            for key, part in parts.items():
                if _is_record(value):
                    self._check(self.call(getattr, proxy, key), part, f"{name}.{key}")
                else:
                    self._check(proxy[key], part, f"{name}[{key!r}]")

    def _check_keys(self, proxy: Any, container: Any, name: str) -> None:
        # A loop over a dict follows its order.
        is_dict = isinstance(container, dict)
        summary = self._call_as_leaf(list if is_dict else len, proxy)
        expected = list(container) if is_dict else len(container)
        what = f"the keys {expected}" if is_dict else f"length {expected}"
        self.require(summary == expected, f"export: expected `{name}` to have {what}")

    def _call_as_leaf(self, function: Any, *args: Any) -> Any:
        """Loading a module traces its code again, and must not look into this call."""
        result = self.call(function, *args)
        # fx can guard only a plain name, and it spells PyTorch's with dots.
        result.node.meta["is_wrapped"] = function.__module__.partition(".")[0] != "torch"
        return result

    def home_of(self, tensor: Tensor, origin: str = "") -> Any:
        """The argument or the attribute itself, which may be on another device."""
        key = id(tensor)
        if key in self.arguments:
            return self.arguments[key]
        if key not in self._state:
            name = self._state_names.get(key) or _identifier_for(origin)
            self._state[key] = self.attribute(name, tensor)
            self.names[key] = (
                f"`{name}`" if key in self._state_names else origin.partition(" at ")[0]
            )
        return self._state[key]

    def has_attribute_for(self, tensor: Tensor) -> bool:
        return id(tensor) in self._state

    def tensor_for(self, tensor: Tensor, origin: str = "") -> Any:
        home = self.home_of(tensor, origin)
        return home if id(tensor) in self.arguments else self.on_device(home)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, tuple) and type(value) not in (tuple, torch.Size):
            # fx spells a named tuple right only outside other containers.
            items = value if hasattr(value, "_make") else [tuple(value)]
            return self._call_as_leaf(type(value), *items).node
        return super().create_arg(self.tensor_for(value) if isinstance(value, Tensor) else value)
