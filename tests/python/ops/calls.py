"""Expands the cases into one call for each spelling and each list of arguments."""

import ast
import inspect
from typing import NamedTuple

import torch

from finegrad import _native

from .cases import GROUPS, READS
from .rows import ROWS


class Call(NamedTuple):
    name: str  # as `_native.op_rows` spells it
    arguments: str
    reads_values: bool

    @property
    def source(self):
        owner, name = self.name.split(".")
        if owner != "Tensor":
            return f"{self.name}({self.arguments})"
        call = ast.parse(f"f({self.arguments})", mode="eval").body
        first, *rest = map(ast.unparse, call.args + call.keywords)
        member = f"({first}).{name}"
        if inspect.isdatadescriptor(getattr(torch.Tensor, name)):
            return member
        if name == "__iter__":
            return f"list({member}())"
        if writes_in_place(name):
            return f"t = ({first}).clone(); t.{name}({', '.join(rest)}) is t, t"
        return f"{member}({', '.join(rest)})"


def writes_in_place(name):
    if name.startswith("__i"):
        return hasattr(torch.Tensor, "__r" + name[3:])
    return name.endswith("_") and not name.endswith("__")


def spellings(word):
    name = word.rstrip("+")
    if name.startswith("."):
        return ["Tensor" + name]
    if "." in name:
        return [name]
    return [f"torch.{name}", f"Tensor.{name}"] + [f"Tensor.{name}_"] * word.endswith("+")


def expand(group, reads_values=False):
    return [
        Call(name, arguments, reads_values)
        for words, argument_lists in group.items()
        for word in words.split()
        for name in spellings(word)
        for arguments in argument_lists
    ]


def default_calls(covered):
    """For each spelling of a row of the core's table that no case names."""
    arguments = {row.name: row.arguments for row in ROWS}
    names = {name for names, _ in _native.op_rows() for name in names} - covered
    stems = {name: name.partition(".")[2].removesuffix("_") for name in sorted(names)}
    return [Call(name, arguments[stem], False) for name, stem in stems.items() if stem in arguments]


CALLS = [call for group in GROUPS for call in expand(group)] + expand(READS, reads_values=True)
CALLS += default_calls({call.name for call in CALLS})
