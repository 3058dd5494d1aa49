"""What the guard reads from bytecode is the same in each version of Python."""

import subprocess
import sys

import pytest
import torch
from replay_helpers import leaf, modes, warmed

import finegrad
from finegrad import explain, jit


def returned_name():
    return "data_ptr"


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x + getattr(x, returned_name())() % 2,
        lambda x: sum(x + getattr(x, name)() % 2 for name in {"data_ptr", "dim", "numel"}),
    ],
    ids=["returned", "in_a_set"],
)
def test_a_literal_name_counts_wherever_it_stands(body):
    f = jit(body)
    assert modes(f, [(leaf(),)] * 4) == "eeee"
    assert "data_ptr" in explain(f).reason


def test_the_annotations_of_a_class_are_guarded():
    class Settings:
        gain: float

    assert list(Settings.__annotations__) == ["gain"]
    f = warmed(jit(lambda x: x * len(Settings.__annotations__)), lambda: (torch.ones(()),))
    Settings.__annotations__["shift"] = float
    assert f(torch.ones(())) == 2


def test_a_lazy_number_that_became_a_small_int_is_freed():
    def blocks_left_by_a_recording():
        f = jit(lambda x, at: x * len([str(i) for i in at.tolist()]))
        before = sys.getallocatedblocks()
        for call in range(5):
            f(torch.ones(()), (torch.arange(3000) + call) % 7)
        del f
        return sys.getallocatedblocks() - before

    assert min(blocks_left_by_a_recording() for _ in range(2)) < 1500


RENAMED = """
import opcode, torch, finegrad
number = opcode.opmap["LOAD_NEW"] = opcode.opmap.pop("LOAD_GLOBAL")
opcode.opname[number] = "LOAD_NEW"
f = finegrad.jit(lambda x: x * gain)
for gain in (1, 1, 1, 1, 5):
    assert f(torch.ones(())) == gain
assert "an instruction that finegrad does not know" in finegrad.explain(f).reason
"""


def test_an_unknown_instruction_prevents_replay():
    subprocess.run([sys.executable, "-c", RENAMED], check=True, cwd=finegrad.__path__[0] + "/..")
