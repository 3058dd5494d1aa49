"""The example of the page on tracking runs, and its benchmark tracks a whole step."""

import re
from pathlib import Path

from track_models import transformer

from benchmarks import tracking
from finegrad import _native

PAGE = (Path(__file__).parents[3] / "docs/tracking.md").read_text()


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, {})


def test_the_page_states_the_cap():
    assert f"after {_native.MAX_EVENTS:,} events" in PAGE


def test_the_benchmark_times_a_forward_a_backward_and_the_analysis(capsys):
    model, x = transformer()
    assert {t.kind for t in tracking.tracked(model, x)} >= {"activation", "gradient"}
    tracking.compare("tool", tracking.tracked, model, x, rounds=1)
    assert capsys.readouterr().out.startswith("| tool |")
