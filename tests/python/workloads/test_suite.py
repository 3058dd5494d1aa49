"""The suite keeps what each benchmark found, whatever becomes of the others."""

import sys

import pytest
import torch
from torch import nn

from benchmarks import suite
from benchmarks.features import eager_ops, export, fashion_mnist, libtorch, split
from benchmarks.features.__main__ import record
from benchmarks.features.instruments import at_least, at_most, duration
from benchmarks.results import Table


def test_a_failure_does_not_stop_the_next_benchmark_nor_leave_older_results(
    tmp_path, monkeypatch, capsys
):
    def succeeds(command, limit):
        if "export" in command:
            record([{"a": "new"}], command[-1])
        return "export" in command

    for name in ("workloads", "split", "dagnet"):
        record([{"a": "old"}], tmp_path / f"{name}.json")
    monkeypatch.setattr(suite, "succeeds", succeeds)
    assert suite.main(["--folder", str(tmp_path), "--only", "workloads", "split", "export"]) == 1
    assert {path.stem: Table.load(path) for path in tmp_path.iterdir()} == {
        "split": Table([], is_complete=False),
        "export": Table([{"a": "new"}], is_complete=True),
        "dagnet": Table([{"a": "old"}], is_complete=True),
    }
    assert 'OPTIONS="--only workloads split"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "limit", "succeeds"),
    [("pass", 60, True), ("raise SystemExit(3)", 60, False), ("while True: pass", 0.01, False)],
)
def test_a_process_fails_by_its_status_or_the_limit(code, limit, succeeds):
    assert suite.succeeds([sys.executable, "-c", code], limit) is succeeds


def test_rows_before_a_crash_are_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        record(({"a": str(1 / n)} for n in (1, 0)), tmp_path / "a.json")
    assert Table.load(tmp_path / "a.json") == Table([{"a": "1.0"}], is_complete=False)


def test_times_have_a_unit_and_targets_a_verdict():
    assert list(map(duration, (2, 0.0123, 4.5e-6, 8e-8))) == [
        "2.00 s",
        "12.3 ms",
        "4.50 µs",
        "80.0 ns",
    ]
    assert (at_least(30, 31), at_least(30, 29)) == ("30x: met", "30x: **missed**")
    assert (at_most(1.2, 1.1), at_most(1.2, 1.3)) == ("1.2x: met", "1.2x: **missed**")


def test_the_chain_of_eager_ops_is_read_from_its_program():
    (row,) = eager_ops.chains("mul", repetitions=2)
    assert (row["Op"], row["Ops in the chain"]) == ("`mul`", "1,000")


def test_the_libtorch_benchmarks_lines_become_rows():
    printed = "neuron_dag median ms least ms speed-up\nfinegrad, eager   1.430   1.2   70.0x\n"
    assert [list(row.values()) for row in libtorch.rows_in(printed)] == [
        ["finegrad, eager", "1.43 ms", "1.20 ms", "70.0x", "30x: met"]
    ]


def test_both_fashion_mnist_examples_print_what_the_benchmark_reads():
    rows = list(fashion_mnist.measure("--batches", "1"))
    assert [(row["Program"], row["Test accuracy"][-1]) for row in rows] == [
        ("C++", "%"),
        ("Python", "%"),
    ]


def test_split_passes_are_checked_before_they_are_timed(monkeypatch):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.rand(())

    cases = [("right", nn.Linear(3, 3), (2, 3), 0), ("wrong", Noisy(3, 3), (2, 3), 0)]
    monkeypatch.setattr(split, "cases", lambda: cases)
    monkeypatch.setattr(split, "ROUNDS", 1)
    torch.manual_seed(0)
    rows = split.measure()
    assert next(rows)["Target"] == "0x: met"
    with pytest.raises(AssertionError):
        next(rows)


def test_an_export_is_compared_with_its_rewrite():
    assert export.compare("column_layers", seconds=0)["Target"].startswith("2x: ")
