"""Includes and imports run one way between folders, and the core knows no Python or PyTorch."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ROOT / "src" / "finegrad"
NATIVE = ROOT / "python" / "native"
ADAPTER = ROOT / "adapters" / "libtorch" / "finegrad" / "libtorch"
PACKAGE = ROOT / "python" / "finegrad"

CORE_LAYERS = [
    "tensor",
    "kernels",
    "trace",
    "tape",
    "ops",
    "autograd",
    "plan",
    "exec",
    "cuda",
    "jit",
    "region",
    "export",
    "io",
    "nn",
    "dag",
    "split",
    "track",
]
NATIVE_LAYERS = "tensor ops call slots dag listing cuda replay export track split".split()
PACKAGE_LAYERS = "_native _call _cuda _jit _dag _export _split _track _explain".split()
# Each part's folders in order, and the parts that it may use.
PARTS = {CORE: (CORE_LAYERS, []), NATIVE: (NATIVE_LAYERS, [CORE]), ADAPTER: ([], [CORE])}

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
PYTHON_HEADER = re.compile(r"(^|/)Python\.h$|^(nanobind|pybind11)/")
PYTORCH_HEADER = re.compile(r"^(torch|ATen|c10)/")


def includes(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [(path.name, header) for path in files for header in INCLUDE.findall(path.read_text())]


def own_includes(folder):
    """Each file's name with the path of a header of the project that it includes."""
    roots = {"finegrad/libtorch/": ADAPTER, "finegrad/": CORE, "native/": NATIVE}
    for file, header in includes(folder):
        assert ".." not in header, file
        if prefix := next((prefix for prefix in roots if header.startswith(prefix)), None):
            yield file, roots[prefix] / header.removeprefix(prefix)


def outside(folder, allowed):
    return [
        (file, str(path.relative_to(ROOT)))
        for file, path in own_includes(folder)
        if not path.exists() or not any(map(path.is_relative_to, allowed))
    ]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_every_folder_has_a_place_in_the_order(part):
    assert {path.name for path in part.iterdir() if path.is_dir()} == set(PARTS[part][0])


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_a_folder_includes_only_itself_and_those_below(part):
    layers, others = PARTS[part]
    assert outside(part, [part, *others]) == []
    for count, layer in enumerate(layers, 1):
        assert outside(part / layer, [*(part / name for name in layers[:count]), *others]) == []


@pytest.mark.parametrize(
    ("part", "foreign"),
    [
        (CORE, PYTHON_HEADER),
        (CORE, PYTORCH_HEADER),
        (NATIVE, PYTORCH_HEADER),
        (ADAPTER, PYTHON_HEADER),
    ],
    ids=["core-python", "core-pytorch", "extension-pytorch", "adapter-python"],
)
def test_only_the_extension_includes_python_and_only_the_adapter_pytorch(part, foreign):
    assert [(file, header) for file, header in includes(part) if foreign.search(header)] == []


def imported_layers(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            start = [node.module] if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                package, *path = ".".join([*start, alias.name]).split(".")
                if package == "finegrad":
                    yield path[0] if path else "__init__"


def test_a_subpackage_imports_only_itself_and_those_below():
    order = [*PACKAGE_LAYERS, "__init__", "__main__"]
    upward = []
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = order[: order.index(layer) + 1]
        upward += [(file.name, name) for name in imported_layers(file) if name not in allowed]
    assert upward == []
