"""An fx graph in the making, with the tensors and submodules that it names and its comments."""

from __future__ import annotations

import collections
import functools
import importlib.resources
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from finegrad._export.text import comment_for, tidy


@functools.cache
def runtime() -> dict[str, Any]:
    """The names of `runtime.py`, made from its text so that none refers to finegrad."""
    source = importlib.resources.files(__package__).joinpath("runtime.py").read_text()
    names: dict[str, Any] = {"__name__": "exported", "SOURCE": source}
    exec(source, names)
    return names


class Draft(GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.place = ""  # of the nodes being added
        self.anchor: Callable[[], Any] = self._add_anchor
        self._root: dict[str, Any] = {}
        self._comments: dict[str, str] = {}
        self._last_place = ""
        self._parents: set[str] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    @functools.cached_property
    def device(self) -> Any:
        return self._named("device", "call_function", getattr, self.anchor(), "device")

    def argument(self, name: str) -> Any:
        return self.create_proxy("placeholder", name, (), {})

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Of a function, or of a method by its name."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self._placed(self.create_proxy(kind, target, args, kwargs))

    def call_module(self, name: str, module: nn.Module, *args: Any) -> Any:
        return self._placed(self.create_proxy("call_module", self._add(name, module), args, {}))

    def attribute(self, name: str, tensor: Tensor) -> Any:
        return self._named("own", "get_attr", self._add(name, tensor))

    def on_device(self, tensor: Any) -> Any:
        name = tensor.node.target.rpartition(".")[2]
        return self._named(name, "call_method", "to", tensor, self.device)

    def require(self, truth: Any, message: str) -> None:
        self.call(torch._assert, truth, message)

    def require_tensor(self, truth: Any, message: str) -> None:
        """It does not wait for a device, and passes on `meta`."""
        self.call(torch._assert_async, truth, message)

    def require_kind(
        self, tensor: Any, name: str, shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        # Under torch.compile, the second check would reject any sizes that it was given.
        same = self._named("shape", "call_function", getattr, tensor, "shape") == tuple(shape)
        message = f"export: shape mismatch: expected {name} to be {list(shape)}, as it was exported"
        self.call(torch.ops.aten._assert_scalar.default, same, message)
        self.call(torch.ops.aten._assert_tensor_metadata.default, tensor, dtype=dtype)

    def finish(self, result: Any) -> fx.GraphModule:
        self.graph.output(self.create_arg(result))
        self.graph.on_generate_code(lambda _: functools.partial(tidy, self._comments))
        return fx.GraphModule(self._root, self.graph)

    def _named(self, name: str, kind: str, target: Any, *args: Any) -> Any:
        return self._placed(self.create_proxy(kind, target, args, {}, name))

    def _add_anchor(self) -> Any:
        """Loading a module would work out once, for good, what depends only on buffers."""
        return self.attribute("anchor", nn.Parameter(torch.empty(0), requires_grad=False))

    def _add(self, name: str, value: Any) -> str:
        """`name` may lead through submodules, whose names no tensor or other submodule can have."""
        head, dot, rest = name.partition(".")
        if keyword.iskeyword(head) or hasattr(fx.GraphModule, head) or head in ("training", "meta"):
            head += "_"
        unique = head
        while unique in self._root or (not dot and unique in self._parents):
            self._counts[head] += 1
            unique = f"{head}_{self._counts[head]}"
        if dot:
            self._parents.add(unique)
        self._root[unique + dot + rest] = value
        return unique + dot + rest

    def _placed(self, proxy: fx.Proxy) -> fx.Proxy:
        if self.place != self._last_place:
            self._last_place = self.place
            self._comments[proxy.node.name] = comment_for(self.place) if self.place else "# results"
        return proxy
