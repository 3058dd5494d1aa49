"""The trace as Perfetto reads it, and the page as Chromium shows it."""

import contextlib
import json

import pytest
import viewers
from shown_logs import (
    AWKWARD_NAMES,
    awkward_log,
    cut_log,
    defining_log,
    empty_log,
    saved,
    slow_log,
)
from track_models import named

from benchmarks.features.log_outputs import long_log

ARROWS = """select save.name as a, save.category as b, reuse.name, reuse.category from flow
  join slice save on save.id = slice_out join slice reuse on reuse.id = slice_in"""
MEMORY = """select max(value) from counter join counter_track track on track.id = track_id
  where name = 'memory bytes'"""


@pytest.fixture(scope="module")
def browser():
    with viewers.chromium() as browser:
        yield browser


@pytest.fixture
def traced(browser, tmp_path):
    """Opens a log's trace, of which Perfetto must have understood everything."""
    with contextlib.ExitStack() as stack:

        def load(log):
            path = saved(log, tmp_path / "log.json")
            trace = stack.enter_context(viewers.perfetto(browser, path))
            assert trace.complaints() == []
            return trace

        yield load


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a log's page, which must ask for nothing else and raise no error."""
    path, requests, errors = tmp_path / "log.html", [], []
    with browser.new_page(viewport={"width": 1280, "height": 1000}) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))

        def load(log):
            page.goto(saved(log, path).as_uri())
            drawn(page)
            return page

        yield load
    assert (requests, errors) == ([path.as_uri()], [])


def drawn(page, chart="lifetimes"):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(resolve))")
    return page.evaluate("(id) => document.getElementById(id).toDataURL()", chart)


def column(page, number, table="tensors"):
    return page.locator(f"#{table} tbody td:nth-child({number})").all_text_contents()


def test_an_arrow_leads_from_each_save_to_its_reuse(traced):
    log = defining_log()
    arrows = traced(log).query(ARROWS)
    assert len(arrows) == sum(len(t.saved_by) for t in log.tensors)
    assert set(arrows) == {
        ("addmm", "forward", "AddmmBackward0", "backward"),
        ("relu", "forward", "ReluBackward0", "backward"),
        ("mse_loss", "forward", "MseLossBackward0", "backward"),
    }


def test_the_trace_has_the_logs_memory_and_times(traced):
    log = defining_log()
    trace, q = traced(log), named(log, "q")
    assert trace.query(MEMORY) == [(log.peak_bytes,)]
    (life,) = trace.query("select id, ts, dur from slice where name = 'q'")
    assert life[1:] == pytest.approx((q.started, q.freed - q.started), abs=1)
    (idle,) = trace.query(f"select dur from slice where parent_id = {life[0]}")
    assert idle == pytest.approx((q.idle_ns,), abs=1)


def test_names_stay_text_in_the_trace(traced, tmp_path):
    shown = traced(awkward_log()).query("select name from slice where category = 'activation'")
    events = json.loads((tmp_path / "log.json").read_bytes())["traceEvents"]
    written = [event["name"] for event in events if event.get("cat") == "activation"]
    assert set(AWKWARD_NAMES) <= set(written) and len(shown) == len(written)
    # Perfetto leaves JSON's escapes as they are written, so only these come out the same.
    assert {(AWKWARD_NAMES[0],), (AWKWARD_NAMES[-1],)} <= set(shown)


@pytest.mark.parametrize("make_log", [empty_log, cut_log])
def test_an_empty_or_unfinished_log_opens_everywhere(make_log, traced, opened, tmp_path):
    log, is_cut = make_log(), make_log is cut_log
    traced(log)
    assert json.loads((tmp_path / "log.json").read_text())["otherData"]["truncated"] == is_cut
    assert opened(log).locator("#truncated").is_visible() == is_cut


def test_the_page_sorts_its_table_by_any_column(opened):
    log = defining_log()
    page = opened(log)
    assert column(page, 1)[0] == max(log.tensors, key=lambda t: t.nbytes * (t.idle_ns or 0)).name
    sizes = {t.name: t.nbytes for t in log.tensors}
    for descending in (True, False):
        page.get_by_role("button", name="Size", exact=True).click()
        assert [sizes[name] for name in column(page, 1)] == sorted(
            sizes.values(), reverse=descending
        )
    page.get_by_role("button", name="Name").click()
    assert column(page, 1) == sorted(sizes)


def test_filters_narrow_the_table_and_the_chart(opened):
    page = opened(defining_log())
    whole = drawn(page)
    page.get_by_label("saved only").check()
    for kind in ("input", "parameter"):
        page.get_by_label(kind, exact=True).uncheck()
    assert sorted(column(page, 1)) == ["q", "r"] and drawn(page) != whole
    page.get_by_label("Filter tensors").fill("RELU")
    assert column(page, 1) == ["q"]


def test_the_charts_zoom_and_pan_together_and_reset(opened):
    page = opened(slow_log())

    def charts():
        return drawn(page, "memory"), drawn(page, "lifetimes")

    whole = charts()
    page.locator("#lifetimes").hover()
    page.mouse.wheel(0, -600)
    page.wait_for_function("() => !time.isWhole")
    zoomed = charts()
    page.mouse.down()
    page.mouse.move(300, 600)
    page.mouse.up()
    assert all(len(set(views)) == 3 for views in zip(whole, zoomed, charts()))
    page.get_by_role("button", name="Reset").click()
    assert charts() == whole


def test_a_tensor_in_the_chart_tells_of_its_accesses(opened):
    page = opened(defining_log())
    page.get_by_label("Filter tensors").fill("q")
    page.locator("#lifetimes").click(position={"x": 600, "y": 10})
    assert page.locator("#details h3").text_content() == "q"
    assert column(page, 3, "accesses") == ["relu", "addmm", "AddmmBackward0", "ReluBackward0"]
    page.locator("#lifetimes").hover(position={"x": 610, "y": 10})
    assert "saved by relu, addmm" in page.locator("#tooltip").text_content()


def test_the_page_shows_modules_and_slow_loops(opened):
    page = opened(slow_log())
    assert "decorate slow_sum" in page.locator("#slow").inner_text()
    assert column(page, 1, "modules") == ["(all)"]


def test_names_stay_text_in_the_page(opened):
    page = opened(awkward_log())
    assert set(AWKWARD_NAMES) <= set(column(page, 1))
    assert AWKWARD_NAMES[2] in column(page, 1, "modules")
    page.get_by_role("cell", name=AWKWARD_NAMES[0]).click()
    assert page.locator("#details h3").text_content() == AWKWARD_NAMES[0]
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_million_events_stay_usable_in_every_output(traced, opened, tmp_path):
    log = long_log()
    assert log._report().events > 1_000_000
    assert len(str(log).splitlines()) < 60
    assert len(saved(log, tmp_path / "log.csv").read_text().splitlines()) == len(log.tensors) + 1

    trace = traced(log)
    assert trace.query(MEMORY) == [(log.peak_bytes,)]
    assert trace.query("select count(*) from flow") == [
        (sum(len(t.saved_by) for t in log.tensors),)
    ]
    assert trace.query("select count(*) < 300 from track") == [(1,)]

    page = opened(log)
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    first = column(page, 1)
    page.locator("#tensors").get_by_role("button", name="Next").click()
    assert not set(first) & set(column(page, 1))
    page.get_by_label("Filter tensors").fill("tanh#23999")
    assert column(page, 1) == ["tanh#23999"]
