"""The benchmark's tables say what was saved, and the published page has the published results."""

import shutil

import pytest

from benchmarks.report import CHART, PAGES, PUBLISHED, fill, main, publish, texts_of
from benchmarks.results import (
    COMPILE,
    CPP,
    EAGER,
    JAX,
    JIT,
    LARGE_OPS,
    OVER_THE_LIMIT,
    PYTORCH,
    ROOT,
    VECTORISED,
    WRONG,
    Measurement,
    Results,
    Table,
)
from benchmarks.tables import feature_table, number, sections


def timed(workload, contender, ms, scale=1, **others):
    seconds = ms / 1e3
    fields = {
        "checked_against": None if contender == PYTORCH else PYTORCH,
        "warm_up": [5 * seconds, seconds],
        "peak_bytes": scale * 2**22,
        "steps": 9,
        "quartiles": [0.9 * seconds, seconds, 1.1 * seconds],
        "mode": "replay" if contender == JIT else None,
    }
    return Measurement(workload, scale, contender, **fields | others)


RESULTS = Results(
    "a test machine",
    60,
    [
        timed("a", PYTORCH, 100),
        timed("a", JIT, 1),
        timed("a", JAX, 4),
        timed("a", CPP, 0.5),
        Measurement("a", 1, COMPILE, OVER_THE_LIMIT),
        timed("b", PYTORCH, 800),
        timed("b", JIT, 2),
        Measurement("b", 1, COMPILE, "failed: Unsupported: a | <b>"),
        timed("c", PYTORCH, 50),
        Measurement("c", 1, JIT, WRONG),
        timed(LARGE_OPS, PYTORCH, 100, turns=[0.1, 0.2, 0.1]),
        timed(LARGE_OPS, JIT, 204, turns=[0.102, 0.204, 0.204]),
        timed("a", PYTORCH, 1000, scale=10, steps=1),
        timed("a", JIT, 8, scale=10),
        Measurement("b", 10, PYTORCH, OVER_THE_LIMIT),
        timed("b", VECTORISED, 60, scale=10, checked_against=None),
        timed("b", JIT, 20, scale=10, checked_against=VECTORISED),
    ],
)


def rows(section, title):
    """The filled cells of each row that has this title."""
    lines = [line[2:-2].split(" | ") for line in sections(RESULTS)[section].splitlines()]
    return [[cell for cell in cells[1:] if cell] for cells in lines if cells[0] == title]


def test_a_step_has_its_spread_unless_it_was_timed_once():
    assert rows("Steps", "`a`") == [
        ["100 ±10%", "1.00 ±10%", "100x"],
        ["1,000", "8.00 ±10%", "125x"],
    ]


def test_a_stopped_reference_gives_a_bound_and_names_its_stand_in():
    assert rows("Steps", "`b`")[1] == [
        "over the limit of 60 s",
        "60.0 ±10%",
        "20.0 ±10%",
        "over 1,000x",
        "over 3,000x",
    ]
    assert "At scale 10, `b` was checked against vectorised" in sections(RESULTS)["Conditions"]


def test_a_wrong_result_has_no_speed_up():
    assert rows("Steps", "`c`") == [["50.0 ±10%", "WRONG"]]


def test_means_leave_out_bounds_wrong_results_and_the_large_ops():
    assert rows("Steps", "Geometric mean") == [["200x (n=2)"], ["125x (n=1)"]]


def test_rivals_are_compared_with_jit():
    assert rows("JAX and C++", "`a`") == [
        ["1.00 ±10%", "4.00 ±10%", "0.500 ±10%", "0.250x", "2.00x", "0.0240"]
    ]


def test_a_failure_is_shown_as_text():
    assert rows("torch.compile", "`b`")[0][2] == r"failed: Unsupported: a \| \<b\>"


def test_large_ops_are_compared_round_by_round():
    assert rows("Large ops", "`jit`") == [["204 ±10%", "1.02 (1.02 to 1.53)", "4"]]


def test_costs_are_the_slowest_early_step_and_the_peak():
    assert rows("Warm-up and memory", "`a`")[0] == ["replay", "500", "5.00", "4", "4"]


def test_growth_compares_the_scales():
    assert rows("Growth", "`a`") == [["10.0x", "8.00x", "8.00x", "10.0x"]]


@pytest.mark.parametrize(
    ("value", "text"), [(0.012345, "0.0123"), (9.999, "10.0"), (12345.6, "12,346"), (0, "0.00")]
)
def test_numbers_have_three_digits(value, text):
    assert number(value) == text


def test_saved_results_load_unchanged(tmp_path):
    RESULTS.save(tmp_path / "new" / "results.json")
    assert Results.load(tmp_path / "new" / "results.json") == RESULTS


def test_the_headline_is_of_the_readmes_loop_and_the_means():
    steps = {PYTORCH: 1200, EAGER: 30, JIT: 0.5}
    results = Results("", 60, [timed("copy_attention", who, ms) for who, ms in steps.items()])
    headline = sections(results)["Headline"]
    assert "1,200 ms in PyTorch and 0.500 ms with" in headline
    assert "**2,400x**, and 40x without replay" in headline


def test_a_benchmark_that_failed_says_so_after_the_rows_that_it_has():
    note = "This benchmark failed before its end."
    assert feature_table(Table()) == note
    assert feature_table(Table([{"a": "1"}])) == f"| a |\n| --- |\n| 1 |\n\n{note}"


def test_filling_a_page_replaces_only_what_is_marked():
    page = "Before\n<!-- measured: Growth -->\n{}<!-- end -->\nAfter\n"
    assert fill(page.format("old\n"), {"Growth": "new"}) == page.format("\nnew\n\n")


def test_the_published_pages_have_each_result_of_the_published_run_once():
    pages = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    texts = texts_of(ROOT / PUBLISHED)
    assert fill(pages, texts) == pages
    assert {name: pages.count(text) for name, text in texts.items()} == dict.fromkeys(texts, 1)


def test_publishing_replaces_the_figures_the_files_and_the_chart(tmp_path):
    run = shutil.copytree(ROOT / PUBLISHED, tmp_path / "run")
    RESULTS.save(run / "workloads.json")
    Table([{"Module": "a new row"}], is_complete=True).save(run / "split.json")
    (tmp_path / PUBLISHED).mkdir(parents=True)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    publish(run, tmp_path)
    readme, performance = ((tmp_path / page).read_text(encoding="utf-8") for page in PAGES)
    assert "Not measured." in readme
    assert "a test machine" in performance
    assert "| a new row |" in performance
    assert texts_of(tmp_path / PUBLISHED) == texts_of(run)
    assert (tmp_path / CHART).read_text().startswith("<?xml")


def test_a_run_that_lacks_a_benchmark_is_refused_with_the_remedy(tmp_path, capsys):
    run = shutil.copytree(ROOT / PUBLISHED, tmp_path / "run")
    (run / "split.json").unlink()
    with pytest.raises(SystemExit):
        main(["--folder", str(run)])
    assert 'make bench OPTIONS="--only split"' in capsys.readouterr().err
