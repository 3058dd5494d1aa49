"""Prints the tables and draws the chart of saved results, without measuring again."""

import argparse
import re
from pathlib import Path

from .results import Results
from .tables import sections

DOCS = Path(__file__).parents[1] / "docs"
CHART = "speed.svg"
PLACE = re.compile(r"(<!-- measured: (?P<name>.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(page: str, results: Results) -> str:
    """Puts each section between its marks in the page."""
    texts = sections(results)
    return PLACE.sub(lambda m: f"{m[1]}\n{texts[m['name']] or 'Not measured.'}\n\n{m[3]}", page)


def main() -> None:
    from .chart import draw  # the tests use `fill` without matplotlib

    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file; the chart is put beside it")
    parser.add_argument(
        "--publish", action="store_true", help="put the results, tables and chart in docs/"
    )
    options = parser.parse_args()
    if not options.results.is_file():
        parser.error(f"{options.results} is not a file; `make bench` saves one")
    results = Results.load(options.results)

    for name, text in sections(results).items():
        if text:
            print(f"## {name}\n\n{text}\n")
    if options.publish:
        results.save(DOCS / "performance.json")
        page = DOCS / "performance.md"
        page.write_text(fill(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    chart = (DOCS if options.publish else options.results.parent) / CHART
    draw(results, chart)
    print(f"The chart is {chart}.")


if __name__ == "__main__":
    main()
