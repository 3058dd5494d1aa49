"""Tells the tracker what a frame on Python's stack is, and where in a loop a line lies."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import linecache
import os
import sysconfig
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from finegrad._call import pytorch

_autograd: Any = torch.autograd
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Role(enum.IntEnum):
    """As `Frames::Role` in the native module."""

    USER = 0
    LIBRARY = 1
    MODULE_CALL = 2
    ENGINE = 3
    SEED = 4
    CHECKPOINT = 5
    OPTIMIZER = 6


_ROLES = {
    torch.nn.Module._call_impl.__code__: Role.MODULE_CALL,
    _autograd.graph._engine_run_backward.__code__: Role.ENGINE,
    _autograd._make_grads.__code__: Role.SEED,
    torch.optim.Optimizer.profile_hook_step(print).__code__: Role.OPTIMIZER,
}


def role_of(code: CodeType) -> Role:
    file = code.co_filename
    if file == torch.utils.checkpoint.__file__:
        return Role.CHECKPOINT
    if file.startswith((pytorch.FOLDER, pytorch.OWN_FOLDER, "<frozen ")):
        return _ROLES.get(code, Role.LIBRARY)
    return Role.LIBRARY if file.startswith(_STANDARD) and "-packages" not in file else Role.USER


class Line(NamedTuple):
    file: str
    number: int
    code: str
    function: str  # empty at the top level of a file
    start: int  # the function's first line
    loop: int  # the first line of the innermost loop around it, or 0


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offsets of each loop, from the jumps that lead backwards."""
    ends: dict[int, int] = {}
    instructions = list(dis.get_instructions(code))
    for step in instructions:
        if step.opname == "FOR_ITER":
            ends[step.offset] = step.argval - 1
    # From Python 3.12, the handlers of exceptions come last and jump back without being loops.
    handlers = (step.offset for step in instructions if step.opname == "PUSH_EXC_INFO")
    last = next(handlers, len(code.co_code)) if hasattr(dis, "hasexc") else len(code.co_code)
    for step in instructions:
        if step.opcode in _JUMPS and step.argval < step.offset < last:
            ends[step.argval] = max(step.offset, ends.get(step.argval, 0))
    return sorted(ends.items(), reverse=True)


def _is_anonymous(code: CodeType) -> bool:
    """Whether it is a comprehension or a lambda, which cannot be decorated."""
    return code.co_name.startswith("<") and bool(code.co_flags & inspect.CO_NEWLOCALS)


def describe_line(code: CodeType, offset: int, callers: Sequence[CodeType]) -> Line:
    """`callers` are innermost first. Recursion counts as a loop."""
    number = _line_at(code, offset)
    loop = next((_line_at(code, a) for a, b in _loops(code) if a <= offset <= b), 0)
    if not loop and any(code is caller for caller in callers):
        loop = code.co_firstlineno
    named = (c for c in (code, *callers) if c.co_filename == code.co_filename)
    holder = next((c for c in named if not _is_anonymous(c)), code)
    name = "" if holder.co_name.startswith("<") else getattr(holder, "co_qualname", holder.co_name)
    text = linecache.getline(code.co_filename, number).strip()
    start = holder.co_firstlineno if name else 0
    return Line(code.co_filename, number, text, name.rpartition("<locals>.")[2], start, loop)
