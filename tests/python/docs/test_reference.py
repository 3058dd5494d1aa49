"""The API reference has each public Python name with its signature, and nothing that is gone."""

import ast
import inspect
import re

import pytest
import torch

import finegrad
from finegrad._track import command

from .pages import ROOT, reference

PUBLIC = {name: getattr(finegrad, name) for name in finegrad.__all__}
CLASSES = {name: value for name, value in PUBLIC.items() if isinstance(value, type)}


def members(kind):
    """Less those that only override a base class's, as `extra_repr` does."""
    own = {*vars(kind), *inspect.get_annotations(kind)}
    if kind is finegrad.DagNet:
        own |= vars(kind(1, 1, [])).keys() - vars(torch.nn.Module()).keys()
    inherited = {name for base in kind.__bases__ for name in dir(base)} - {"forward"}
    return {name for name in own - inherited if not name.startswith("_")}


def entries(heading):
    return {code.partition("(")[0]: code for code in reference(f"### {heading}")}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def has_signature(function, code):
    names = {"torch": torch}
    exec(f"def {code}: pass", names)
    return parameters(names[code.partition("(")[0]]) == parameters(function)


def test_each_function_is_there_with_its_signature():
    listed = entries("Functions")
    assert set(listed) == set(PUBLIC) - set(CLASSES)
    assert [code for name, code in listed.items() if not has_signature(PUBLIC[name], code)] == []


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_has_its_members_with_their_signatures(name):
    kind, listed = CLASSES[name], entries(name)
    assert members(kind) == set(listed) - {name}
    for member, code in listed.items():
        found = kind if member == name else getattr(kind, member, None)
        assert has_signature(found, code) if "(" in code else not inspect.isroutine(found), code


def test_the_objects_that_public_calls_return_have_their_members():
    x = torch.ones(4, requires_grad=True)
    with finegrad.track() as log:
        sum(x[i % 4].exp() for i in range(100)).backward()
    origins = finegrad.DagNet(1, 1, []).add_edges([(0, 1)])
    for kind in map(type, (log.tensors[0], log.slow_lines[0], log.offload(1.0), origins)):
        assert members(kind) == set(entries(kind.__name__))


def test_each_option_of_the_command_is_there():
    source = ast.parse(inspect.getsource(command))
    texts = (str(node.value) for node in ast.walk(source) if isinstance(node, ast.Constant))
    options = {text for text in texts if re.fullmatch(r"--?[a-z][a-z-]*", text)}
    assert options == {code.split()[0] for code in reference("## The command")}


def test_each_environment_variable_is_there():
    sources = [path for kind in ("py", "cpp", "h") for path in ROOT.glob(f"python/**/*.{kind}")]
    read = {name for path in sources for name in re.findall(r'"(FINEGRAD_\w+)"', path.read_text())}
    listed = {code.partition("=")[0] for code in reference("## Environment variables")}
    assert read == {name for name in listed if name.startswith("FINEGRAD_")}
