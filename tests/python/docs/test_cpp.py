"""A C++ example runs if it is a whole program, and is otherwise quoted from code that is tested."""

import re

import pytest

from tests.python.cpp import BUILD

from .pages import ROOT, blocks, check_outputs, reference
from .programs import run

MAIN = "int main()"
PROGRAMS = [block for block in blocks("cpp") if MAIN in block.code]
EXCERPTS = [block for block in blocks("cpp") if MAIN not in block.code] + blocks("cmake")
# `make test` builds and runs each of these.
QUOTED = [
    "examples/libtorch/smoother.cpp",
    "examples/libtorch/CMakeLists.txt",
    "tests/cpp/package/CMakeLists.txt",
    "src/finegrad/kernels/op_table.inc",
    "python/native/ops/def_elementwise.cpp",
]
INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)


def as_one_program(examples):
    """Each gets a namespace, since compiling the headers takes longer than all else."""
    includes = sorted({line for block in examples for line in INCLUDE.findall(block.code)})
    parts, calls = [], []
    for number, block in enumerate(examples):
        code = INCLUDE.sub("\n", block.code).replace(MAIN, "void run()")
        parts.append(f'namespace n{number} {{\n#line {block.line + 1} "{block.page}"\n{code}}}\n')
        calls.append(f"n{number}::run(); std::cout << '\\f';\n")
    return "".join([*includes, *parts, f"{MAIN} {{\n", *calls, "}\n"])


def test_the_programs_run_and_each_name_in_the_reference_is_declared(tmp_path):
    names = [
        f"namespace u{n} {{ using finegrad::{x}; }}\n" for n, x in enumerate(reference("## C++"))
    ]
    assert len(names) > 100
    (tmp_path / "examples.cpp").write_text(as_one_program(PROGRAMS) + "".join(names))
    libraries = BUILD / "libfinegrad.a", "-lhwy", "-ldnnl", "-fopenmp"
    run(["c++", "-std=c++20", f"-I{ROOT / 'src'}", "examples.cpp", *libraries], tmp_path)
    check_outputs(PROGRAMS, run(["./a.out"], tmp_path))


@pytest.mark.parametrize("block", EXCERPTS, ids=str)
def test_an_excerpt_is_verbatim(block):
    """A line `// ...` stands for lines that are left out."""
    pattern = ".*".join(map(re.escape, block.code.split("// ...\n")))
    assert any(re.search(pattern, (ROOT / path).read_text(), re.DOTALL) for path in QUOTED)
