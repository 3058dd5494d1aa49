"""What users store names only public paths, and their tools see a version and useful types."""

import ast
import copy
import io
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch
from torch import nn

import finegrad
from finegrad import _native

PACKAGE = Path(finegrad.__file__).parent


def double(x):
    return x * 2


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = finegrad.jit(nn.Linear(2, 2), replay=False)
        self.function = finegrad.jit(double)
        self.method = finegrad.jit(self.shift)

    def shift(self, x):
        return x + self.layer.bias

    @finegrad.jit
    def forward(self, x):
        return self.method(self.function(self.layer(x)))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("name", finegrad.__all__)
def test_a_public_name_pickles_by_its_public_path(name):
    item = getattr(finegrad, name)
    assert pickle.dumps(item, protocol=0).startswith(f"cfinegrad\n{name}\n".encode())


@pytest.mark.parametrize(
    "make",
    [lambda: finegrad.jit(double), lambda: finegrad.jit(nn.Linear(2, 2)), Holder],
    ids=["function", "module", "holder"],
)
def test_what_is_decorated_is_stored_without_private_names(make):
    f, x = make(), torch.randn(2)
    expected = [f(x) for _ in range(3)][-1]
    assert b"finegrad._" not in saved(f)
    for restored in torch.load(io.BytesIO(saved(f)), weights_only=False), copy.deepcopy(f):
        torch.testing.assert_close(restored(x), expected)
        assert finegrad.explain(restored).calls == 1


def test_a_stored_decoration_keeps_its_options():
    stored = b"cfunctools\npartial\n(cfinegrad\njit\ntR(cfinegrad\njit\n(t(dVreplay\nI00\nsNtb"
    f = pickle.loads(stored + b"(coperator\nneg\ntR.")
    assert f(torch.ones(())) == -1
    assert "replay=False" in finegrad.explain(f).reason


def test_an_explanation_is_stored_without_private_names():
    account = finegrad.Explanation(
        "replay",
        unbatched=[finegrad.Explanation.Unbatched("train.py:3", 20, 10)],
        regions=[finegrad.Explanation.Region("step", 2, 5, None)],
    )
    assert b"finegrad._" not in saved(account)
    assert torch.load(io.BytesIO(saved(account)), weights_only=False) == account
    assert typing.get_type_hints(finegrad.Explanation)["calls"] is int


def test_the_version_is_that_of_the_package():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert re.search(r'^version = "(.*)"', project, re.MULTILINE)[1] == finegrad.__version__


def declared(body):
    """The names in a stub's module or class, each with what is declared inside it."""
    for node in body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            yield node.name, node.body
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield node.target.id, []


def test_the_extension_has_all_that_its_stub_declares():
    stub = dict(declared(ast.parse((PACKAGE / "_native.pyi").read_text()).body))
    assert stub.keys() <= vars(_native).keys()
    for name, body in stub.items():
        assert [m for m, _ in declared(body) if not hasattr(getattr(_native, name), m)] == []


USER_CODE = """
import finegrad

@finegrad.jit
def bare(x: float, *, steps: int = 1) -> list[float]: ...

class Model:
    @finegrad.jit(replay=False)
    def step(self, x: float) -> str: ...
    def __call__(self, x: int) -> int: ...

reveal_type(bare)
reveal_type(Model().step)
reveal_type(finegrad.jit(Model()))
reveal_type(finegrad.explain(bare).regions[0].paths)
reveal_type(finegrad.__version__)
"""
# Following PyTorch's types would take minutes.
MYPY_SETTINGS = """
[mypy]
strict = True
disable_error_code = empty-body
follow_imports = silent
no_site_packages = True
ignore_missing_imports = True
"""


def test_a_type_checker_sees_through_the_decorator(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER_CODE)
    (tmp_path / "mypy.ini").write_text(f"{MYPY_SETTINGS}mypy_path = {PACKAGE.parent}")
    command = [sys.executable, "-m", "mypy", "user.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True).replace("builtins.", "")
    assert re.findall(r'Revealed type is "(.*)"', output) == [
        "def (x: float, *, steps: int =) -> list[float]",
        "def (x: float) -> str",
        "user.Model",
        "int",
        "str",
    ]


def test_an_import_before_torch_leaves_pytorch_its_own_openmp():
    def runtimes(imports):
        code = f"import {imports}; print(open('/proc/self/maps').read())"
        maps = subprocess.check_output([sys.executable, "-c", code], text=True)
        return set(re.findall(r"/.*/lib[gi]?omp\b.*", maps))

    (own,) = runtimes("torch")
    assert runtimes("finegrad, torch") == {own}
