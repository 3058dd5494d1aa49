"""The documented table of native ops is the one in the code."""

from .table import PAGE, current_page


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run python -m tests.python.ops.table"
