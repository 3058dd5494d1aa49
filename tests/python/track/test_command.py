"""`finegrad track` runs a script as Python would, and reports on a few of its steps."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import finegrad
from finegrad._track import command, pytorch

SCRIPT = """\
import os, sys
import torch
from helper import WIDTH
from finegrad._track.pytorch import is_watching

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        for _ in range(40):
            h = torch.tanh(self.cell(h))
        return h

if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    os.chdir(os.path.dirname(__file__))
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(int(sys.argv[1])):
        optimizer.zero_grad()
        net(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    print("still watched:", is_watching())
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "helper.py").write_text("WIDTH = 3\n")
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield Path("code/train.py")
    sys.modules.pop("helper", None)
    assert not pytorch.is_watching()


def track(*arguments):
    command.main(["track", *map(str, arguments)])


def test_the_command_runs_the_script_and_reports_its_slow_loop(script, tmp_path):
    script.write_text(SCRIPT + "    sys.exit(7)\n")
    package = str(Path(finegrad.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, "-m", "finegrad", "track", str(script), "6", "--steps", "--", "-o"],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": package},
    )
    assert done.returncode == 7, done.stderr
    assert "arguments ['6', '--steps', '--', '-o']" in done.stdout
    assert "train.py:13" in done.stdout and "forward (" in done.stdout
    assert "Net.cell" in done.stdout
    assert done.stdout.endswith("still watched: False\n")
    assert "train.py" in (tmp_path / "train.track.html").read_text()


@pytest.mark.parametrize(("taken", "watched"), [(1, 1), (2, 1), (9, 2)])
def test_it_watches_the_steps_after_the_first_if_there_are_any(script, tmp_path, taken, watched):
    track("--steps", 2, "-o", "log.csv", "-o", "log.json", script, taken)
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert sum(row.startswith(("Net:tanh", '"Net:tanh')) for row in rows) == 40 * watched
    assert json.loads((tmp_path / "log.json").read_text())


def test_exit_ends_the_script_once_the_report_is_written(script, tmp_path, capfd):
    track("--exit", script, 10**9)
    assert "still watched" not in capfd.readouterr().out
    assert (tmp_path / "train.track.html").exists()


def test_a_script_that_fails_is_still_reported(script, tmp_path, capfd):
    script.write_text("import torch\ntorch.ones(3).exp()\nraise MemoryError('full')\n")
    with pytest.raises(MemoryError, match="full"):
        track(script)
    assert "no call of backward()" in capfd.readouterr().err
    assert (tmp_path / "train.track.html").exists()


def test_hooks_that_the_script_holds_throughout_stay_in_place(script, capfd):
    script.write_text(
        "import torch\n"
        "x, packed = torch.ones(2, requires_grad=True), []\n"
        "hooks = lambda t: packed.append(1) or t, lambda t: t\n"
        "with torch.autograd.graph.saved_tensors_hooks(*hooks):\n"
        "    for _ in range(6):\n"
        "        x.sin().sum().backward()\n"
        "print('packed', len(packed))\n"
    )
    track(script)
    assert "packed 6" in capfd.readouterr().out


def test_the_script_is_run_as_python_runs_it_and_stays_the_main_module(script):
    script.write_text("import sys\nclass Net: pass\nseen = sys.argv[0], __builtins__.__name__\n")
    track(script)
    module = sys.modules["__main__"]
    assert module.seen == (str(script), "builtins")
    assert pickle.loads(pickle.dumps(module.Net)) is module.Net


def test_a_script_may_track_itself(script, capfd):
    script.write_text(
        "import torch, finegrad\n"
        "with finegrad.track() as log:\n"
        "    torch.ones(2, requires_grad=True).exp().sum().backward()\n"
        "print('saved', [t.name for t in log.tensors if t.saved])\n"
    )
    track(script)
    assert "saved ['exp']" in capfd.readouterr().out


def test_a_report_that_cannot_be_written_does_not_end_the_training(script, tmp_path, capfd):
    (tmp_path / "taken.html").mkdir()
    with pytest.raises(SystemExit, match="1"):
        track("-o", "taken.html", script, 6)
    out, err = capfd.readouterr()
    assert "still watched" in out and "taken.html" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script"),
        (["missing.py"], "is not a file"),
        (["--steps", "0", "code/train.py"], "positive whole number"),
        (["--exi", "code/train.py"], "unrecognized arguments"),
        (["-o", "log.txt", "code/train.py"], "expected one of .html"),
        (["-o", "nowhere/log.csv", "code/train.py"], "does not exist"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(script, capfd, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        track(*arguments)
    out, err = capfd.readouterr()
    assert out == "" and message in err
