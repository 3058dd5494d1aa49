"""Includes run one way between the folders of the core, which knows neither Python nor PyTorch."""

import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[2] / "src" / "finegrad"
LAYERS = [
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
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
HOST_HEADER = re.compile(r"(^|/)Python\.h$|^(nanobind|pybind11|native|torch|ATen|c10)/")


def includes(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [(path.name, header) for path in files for header in INCLUDE.findall(path.read_text())]


def test_every_folder_has_a_place_in_the_order():
    assert {path.name for path in CORE.iterdir() if path.is_dir()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_itself_and_those_below(layer):
    allowed = tuple(f"finegrad/{name}/" for name in LAYERS[: LAYERS.index(layer) + 1])
    upward = [
        (file, header)
        for file, header in includes(CORE / layer)
        if ".." in header or (header.startswith("finegrad/") and not header.startswith(allowed))
    ]
    assert upward == []


def test_the_core_includes_neither_python_nor_pytorch():
    assert [(file, header) for file, header in includes(CORE) if HOST_HEADER.search(header)] == []
