"""NVRTC, its cache, and the commands for a GPU, on any machine."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from finegrad import _cuda
from finegrad._native import Nvrtc

ROOT = Path(__file__).parents[3]
SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'


@pytest.fixture
def nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return mock.Mock(wraps=Nvrtc(_cuda.find_nvrtc()))


def test_a_source_is_compiled_once_for_each_architecture(nvrtc):
    codes = [_cuda.compile_cached(nvrtc, SOURCE, target) for target in (90, 80, 90)]
    assert codes[0] == codes[2] != codes[1]
    assert nvrtc.compile.call_count == 2


def test_a_damaged_entry_is_compiled_anew(nvrtc, tmp_path):
    code = _cuda.compile_cached(nvrtc, SOURCE, 90)
    (entry,) = (tmp_path / "finegrad" / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert _cuda.compile_cached(nvrtc, SOURCE, 90) == code


def test_a_cache_that_cannot_be_written_is_no_obstacle(nvrtc, tmp_path):
    (tmp_path / "finegrad").write_text("a file")
    assert _cuda.compile_cached(nvrtc, SOURCE, 90).startswith(b"\x7fELF")


def test_an_error_has_the_compilers_log(nvrtc):
    with pytest.raises(RuntimeError, match=r'sm_90.*identifier "nothing" is undefined'):
        nvrtc.compile(SOURCE.replace("1", "nothing"), 90)


@pytest.mark.skipif(torch.cuda.is_available(), reason="they would run")
def test_the_command_for_a_gpu_says_that_it_is_skipped(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    output = subprocess.check_output(["bash", ROOT / "scripts" / "check_gpu.sh"], text=True)
    assert output.startswith("SKIPPED")
