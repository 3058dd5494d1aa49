"""A shell command runs if it is cheap. Of any other, what it names must exist."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest

from .pages import ROOT, blocks
from .programs import run

MAKEFILE = (ROOT / "Makefile").read_text()
CMAKE = (ROOT / "CMakeLists.txt").read_text()

# These run, on the files that their page shows.
RUN = {
    "finegrad": [sys.executable, "-m", "finegrad"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
}


def has_options(source, words):
    text = source.read_text()
    return all(word.partition("=")[0] in text for word in words if word.startswith("--"))


def make(target, *settings):
    variables = (setting.partition("=")[0] for setting in settings)
    assert re.search(rf"^{target}:", MAKEFILE, re.MULTILINE)
    assert all(f"$({variable})" in MAKEFILE for variable in variables)


def sudo(*words):
    assert words[:2] == ("apt-get", "install")
    assert set(words[2:]) <= set(MAKEFILE.split())


def pip(*words):
    assert words == ("install", "."), "`make check-install` covers only this"


def cmake(*words):
    assert words[0] in ("--build", "--install") or (ROOT / words[1] / "CMakeLists.txt").is_file()
    assert all(f"option({name} " in CMAKE for name in re.findall(r"-D(FINEGRAD_\w+)", str(words)))


def python(first, *rest):
    if first != "-m":
        assert has_options(ROOT / first, rest)
    elif rest[0] == "pytest":
        assert (ROOT / rest[1]).exists()
    else:
        spec = importlib.util.find_spec(rest[0])
        is_package = spec.submodule_search_locations is not None
        source = Path(spec.origin).with_name("__main__.py") if is_package else Path(spec.origin)
        assert has_options(source, rest)


def example(path):
    return lambda *words: has_options(ROOT / path, words) or pytest.fail(f"{path} lacks an option")


# These take minutes, change the machine or need a GPU, so they are only checked.
CHECKED = {
    "make": make,
    "sudo": sudo,
    "pip": pip,
    "cmake": cmake,
    ".venv/bin/python": python,
    "build/dev/examples/fashion_mnist": example("examples/fashion_mnist.cpp"),
    "build/smoother/smoother": example("examples/libtorch/smoother.cpp"),
}


def commands(block):
    """The words of each, less the variables that it sets."""
    lines = (re.sub(r"^(\w+=(\$\(.*\)|\S*) ?)+", "", line) for line in block.code.splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def files_of(page):
    return {b.file_name: b.code for b in blocks("python") if b.file_name and b.page == page}


@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_a_command_runs_or_names_what_exists(block, tmp_path):
    for name, code in files_of(block.page).items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    printed = ""
    for program, *words in commands(block):
        if program in RUN:
            printed += run([*RUN[program], *words], tmp_path)
        else:
            CHECKED[program](*words)
    block.check_output(printed)


@pytest.mark.parametrize("script", [b for b in blocks("python") if b.file_name], ids=str)
def test_a_script_is_run_by_a_command_on_its_page(script):
    on_page = [words for b in blocks("sh") if b.page == script.page for words in commands(b)]
    assert any(words[0] in RUN and script.file_name in words for words in on_page)
