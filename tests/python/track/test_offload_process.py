"""Offloading as the system sees it: the scratch file, forks, and the process's memory."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from offloaded_steps import LAYER_BYTES, chain, moved_with_equal_gradients, tightest_plan
from shown_logs import files_limited_to

from finegrad import _native

HERE = Path(__file__).parent


def open_in(folder):
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith(f"{folder}/"):
                found.append(descriptor)
    return found


def run_script(text, *arguments):
    paths = os.pathsep.join([str(HERE), *sys.path])
    command = [sys.executable, "-c", text, *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )


class Setting:
    def __init__(self, folder):
        self.model, self.x = chain()
        self.plan = tightest_plan(self.model, self.step, directory=folder)

    def step(self):
        return self.model(self.x).sum()

    def moved(self):
        return moved_with_equal_gradients(self.plan, self.model, self.step)


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def test_the_scratch_file_has_no_name_is_private_and_ends_with_the_plan(setting, tmp_path):
    moved = setting.moved()
    (descriptor,) = open_in(tmp_path)
    status = descriptor.stat()
    assert (status.st_nlink, stat.S_IMODE(status.st_mode), status.st_size) == (0, 0o600, moved)
    assert not os.get_inheritable(int(descriptor.name)) and list(tmp_path.iterdir()) == []
    setting.moved()
    assert descriptor.stat().st_size == moved
    del setting.plan
    assert open_in(tmp_path) == []


def test_tmpdir_is_the_default_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    setting = Setting(None)
    assert setting.moved() > 0 and len(open_in(tmp_path)) == 1


def test_a_killed_process_leaves_nothing(tmp_path):
    script = """if True:
        import os, sys
        from test_offload_process import Setting
        setting = Setting(sys.argv[1])
        with setting.plan:
            loss = setting.step()
            print(setting.plan.moved_bytes, flush=True)
            os.kill(os.getpid(), 9)"""
    done = run_script(script, tmp_path)
    assert done.returncode == -signal.SIGKILL and int(done.stdout) > 0
    assert list(tmp_path.iterdir()) == []


def test_a_directory_that_cannot_be_used_is_refused_at_once(tmp_path):
    with pytest.raises(RuntimeError, match="scratch file in .*absent: No such file"):
        Setting(tmp_path / os.fsdecode(b"\xff") / "absent")
    with pytest.raises(ValueError, match="null byte"):
        Setting(f"{tmp_path}\0absent")


def test_a_directory_in_memory_is_warned_of():
    with pytest.warns(RuntimeWarning, match="itself in memory"):
        Setting("/dev/shm")


@pytest.mark.parametrize("room", [0, 5 * LAYER_BYTES // 2])
def test_a_full_disk_keeps_tensors_in_memory_and_warns(setting, room):
    with pytest.warns(RuntimeWarning, match="stays in memory") as seen, files_limited_to(room):
        moved = setting.moved()
    assert len(seen) == 1 and moved == room // LAYER_BYTES * LAYER_BYTES
    assert setting.moved() == sum(t.nbytes for t in setting.plan.tensors)


def test_a_tensor_that_cannot_be_read_back_is_an_error(setting, tmp_path):
    with setting.plan:
        loss = setting.step()
    os.truncate(*open_in(tmp_path), 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot read a tensor back"):
            loss.backward(retain_graph=True)


def test_a_forked_process_never_uses_its_parents_file(tmp_path):
    script = """if True:
        import os, sys, pytest, torch
        torch.set_num_threads(1)
        from test_offload_process import Setting
        setting = Setting(sys.argv[1])
        weight = setting.model[0].weight
        with setting.plan:
            loss = setting.step()
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="before this process was forked"):
                loss.backward()
            setting.x = -setting.x
            setting.moved()
            sys.exit(setting.moved() == 0)
        assert os.wait()[1] == 0
        assert torch.equal(*(torch.autograd.grad(y, weight)[0] for y in (loss, setting.step())))"""
    done = run_script(script, tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_process_itself_takes_half_the_memory():
    script = """if True:
        import ctypes, contextlib, torch, finegrad
        from benchmarks.features.instruments import status_bytes
        weight = torch.ones(1 << 19, requires_grad=True)

        def step():
            h = weight
            for _ in range(80):
                h = (h * 1.5).tanh()
            h.sum().backward()

        with finegrad.track() as log:
            step()
        for context in (contextlib.nullcontext(), log.offload(0.3)):
            ctypes.CDLL(None).malloc_trim(0)
            open("/proc/self/clear_refs", "w").write("5")
            at_rest = status_bytes("VmRSS")
            with context:
                step(), step()
            print(status_bytes("VmHWM") - at_rest)"""
    done = run_script(script)
    assert done.returncode == 0, done.stderr
    plain, offloaded = map(int, done.stdout.split())
    assert offloaded < 80 * 2**21 / 2 <= plain / 2


def test_pytorchs_allocations_are_led_here_only_within_a_block(setting):
    assert _native.count_block_reusers(1) and _native.count_block_reusers(-1)
    with setting.plan:
        made = [torch.ones(size) for size in range(20_000, 20_100)]
    assert all(t.data_ptr() % 64 == 0 and t.sum() == len(t) for t in made)
    assert not _native.count_block_reusers(0)
