"""What the native exporter gives: the objects of `src/finegrad/export/listing.h`."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from typing import Any, NamedTuple


class Refusal(Exception):
    """Why something cannot be exported, in words that can follow "because"."""


@dataclasses.dataclass(frozen=True, slots=True)
class Name:
    """The result of an earlier statement."""

    number: int


DEVICE = Name(-1)


class Statement(NamedTuple):
    kind: str
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int
    place: str  # "file:line", if it is known
    detail: Any


class Listing(NamedTuple):
    statements: list[Statement]
    results: tuple[Any, ...]


@functools.cache
def find(path: str) -> Any:
    return pkgutil.resolve_name(path) if path else DEVICE
