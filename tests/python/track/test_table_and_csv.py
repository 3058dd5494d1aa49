"""`print(log)`, the CSV file, and what `log.save` does with a path."""

import csv
import os
import re

import pytest
from shown_logs import (
    AWKWARD_NAMES,
    awkward_log,
    cut_log,
    defining_log,
    empty_log,
    files_limited_to,
    saved,
    slow_log,
)
from track_models import BATCH, HIDDEN, gradients, named, transformer

import finegrad


def section(log, title):
    (text,) = [part for part in str(log).split("\n\n") if part.startswith(title)]
    return text.splitlines()


def transformer_log():
    model, x = transformer()
    return gradients(model, lambda: model(x).sum(), finegrad.track(model))[1]


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def test_the_table_starts_with_the_largest_bytes_times_idle_time():
    log = transformer_log()
    ranked = sorted(log.tensors, key=lambda t: -t.nbytes * (t.idle_ns or 0))
    *rows, rest = section(log, "Tensors")[2:]
    assert [row.split()[-1] for row in rows] == [t.name for t in ranked[:15]]
    assert rest == f"  ... and {len(ranked) - 15} more"


def test_a_row_gives_the_size_the_shape_and_the_op_that_saved_it():
    (row,) = [row for row in section(defining_log(), "Tensors") if row.endswith(" q")]
    assert re.fullmatch(r" *10.5 KiB +[\d.]+ .?s +activation +\[48, 56\] +relu, addmm +q", row)


def test_the_parts_of_the_peak_add_up_to_it():
    log = transformer_log()
    sizes = [re.search(r"([\d.]+) (Ki)?B", line) for line in section(log, "Peak")[:6]]
    peak, *parts = (float(size[1]) * (1024 if size[2] else 1) for size in sizes)
    assert peak == pytest.approx(log.peak_bytes, abs=52)
    assert sum(parts) == pytest.approx(peak, abs=6 * 52)


def test_modules_have_a_forward_and_a_backward_time():
    rows = [row.split() for row in section(defining_log(), "Time by module")[2:]]
    assert [row[-1] for row in rows] == ["(all)", "linear1", "relu", "linear2"]
    assert all(float(row[0]) > 0 and float(row[2]) > 0 for row in rows)


def test_the_table_names_a_slow_line_and_the_function_to_decorate():
    _, place, code, advice = section(slow_log(), "Slow loops")
    assert re.search(r"shown_logs.py:\d+: \d+% of the step, \d+ tiny ops", place)
    assert code.strip() == "total = total + x[i] * x[i]"
    assert "decorate slow_sum" in advice


def test_no_name_can_steer_the_terminal():
    text = str(awkward_log())
    assert not set(text) & set("\r\x1b\x9b\u202e")
    assert "\\u001b[2J\\u009b\\u202e\n" in text and 'a,"b"\\u000d\\u000ac\\\n' in text
    assert AWKWARD_NAMES[0] in text and AWKWARD_NAMES[-1] in text


def test_the_table_says_when_it_is_empty_or_cut_short():
    assert "0 ops, 0 tensors" in str(empty_log())
    assert "Recording stopped at the cap" in str(cut_log())


def test_the_csv_has_a_row_for_each_record(tmp_path):
    log = defining_log()
    rows = rows_of(saved(log, tmp_path / "log.csv"))
    assert [(r["name"], r["kind"], int(r["nbytes"]), r["module"], r["op"]) for r in rows] == [
        (t.name, t.kind, t.nbytes, t.module, t.op) for t in log.tensors
    ]
    p, q = (next(row for row in rows if row["name"] == name) for name in "pq")
    assert (p["saved"], p["idle_ns"], p["freed_ns"]) == ("false", "", str(named(log, "p").freed))
    assert (q["saved"], q["idle_ns"]) == ("true", str(named(log, "q").idle_ns))
    assert (q["shape"], q["read_by"]) == (f"[{BATCH}, {HIDDEN}]", "AddmmBackward0, ReluBackward0")


def test_no_name_becomes_a_formula_or_another_cell(tmp_path):
    names = {row["name"] for row in rows_of(saved(awkward_log(), tmp_path / "log.csv"))}
    assert {"'" * (name.strip()[0] in "=@") + name for name in AWKWARD_NAMES} <= names


def test_the_csv_starts_with_the_columns_of_the_first_release(tmp_path):
    header = saved(empty_log(), tmp_path / "log.csv").read_text()
    assert header.startswith(
        "name,kind,shape,dtype,device,nbytes,module,op,started_ns,finished_ns,freed_ns,saved,"
        "saved_by,read_by,idle_from_ns,idle_until_ns,idle_ns,reads,writes"
    )


def test_a_name_may_be_as_long_as_the_file_system_allows(tmp_path):
    path = tmp_path / ".csv".rjust(os.pathconf(tmp_path, "PC_NAME_MAX"), "a")
    assert rows_of(saved(empty_log(), path)) == [] and list(tmp_path.iterdir()) == [path]


def test_the_extension_may_be_in_capitals_and_the_path_a_string(tmp_path):
    assert rows_of(saved(empty_log(), str(tmp_path / "größe.CSV"))) == []


@pytest.mark.parametrize("name", ["log.txt", "log", "log.json.gz", ""])
def test_another_extension_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"ends in .json, .csv or .html"):
        empty_log().save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OSError, match=r"cannot write .*absent/log.csv: No such file"):
        empty_log().save(tmp_path / "absent" / "log.csv")


def test_a_file_that_cannot_be_finished_leaves_the_old_one(tmp_path):
    log, path = transformer_log(), tmp_path / "log.html"
    path.write_text("old")
    with files_limited_to(1000), pytest.raises(OSError, match="File too large"):
        log.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
