"""The page on tracking is current, and its benchmark tracks a whole step."""

from pathlib import Path

from track_models import transformer

from benchmarks.features import tracking
from finegrad import _native

PAGE = (Path(__file__).parents[3] / "docs/tracking.md").read_text()


def test_the_page_states_the_cap():
    assert f"after {_native.MAX_EVENTS:,} events" in PAGE


def test_the_benchmark_times_a_forward_a_backward_and_the_analysis():
    model, x = transformer()
    assert {t.kind for t in tracking.tracked(model, x)} >= {"activation", "gradient"}
    row = tracking.compare("`finegrad.track`", model, x, rounds=1)
    assert row["Target"].startswith("1.1x: ")
