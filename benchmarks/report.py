"""Prints the tables and draws the chart of a saved run, without measuring again."""

import argparse
import re
import shutil
from pathlib import Path

from . import features
from .results import BENCHMARKS, LATEST, ROOT, WORKLOADS, Results, Table, file_of
from .tables import feature_table, sections

PUBLISHED = Path("docs/results")
PAGES = Path("README.md"), Path("docs/performance.md")
CHART = Path("docs/speed.svg")
PLACE = re.compile(r"(<!-- measured: (?P<name>.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def texts_of(folder: Path) -> dict[str, str]:
    """All that a run gives, by the names that mark the places in the pages."""
    tables = {name: feature_table(Table.load(file_of(name, folder))) for name in features.NAMES}
    return sections(Results.load(file_of(WORKLOADS, folder))) | tables


def fill(page: str, texts: dict[str, str]) -> str:
    """Puts each text between its marks in the page."""
    return PLACE.sub(lambda m: f"{m[1]}\n{texts[m['name']] or 'Not measured.'}\n\n{m[3]}", page)


def draw_chart(folder: Path, path: Path) -> None:
    from .chart import draw  # matplotlib is slow to import, and only this needs it

    draw(Results.load(file_of(WORKLOADS, folder)), path)
    print(f"The chart is {path}.")


def publish(folder: Path, root: Path) -> None:
    """Puts the run into the pages and the chart of the checkout at `root`, with its files."""
    texts = texts_of(folder)
    for page in PAGES:
        filled = fill((root / page).read_text(encoding="utf-8"), texts)
        (root / page).write_text(filled, encoding="utf-8")
    if not folder.samefile(root / PUBLISHED):
        for name in BENCHMARKS:
            shutil.copy(file_of(name, folder), root / PUBLISHED)
    draw_chart(folder, root / CHART)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=LATEST, help="of the run; default: build/bench")
    add("--publish", action="store_true", help="put the run in the README and the docs")
    options = parser.parse_args(arguments)
    if missing := [name for name in BENCHMARKS if not file_of(name, options.folder).is_file()]:
        remedy = f'make bench OPTIONS="--only {" ".join(missing)}"'
        parser.error(f"{options.folder} lacks the results of some benchmarks. Run {remedy}")

    for name, text in texts_of(options.folder).items():
        print(f"## {name}\n\n{text}\n")
    if options.publish:
        publish(options.folder, ROOT)
    else:
        draw_chart(options.folder, options.folder / CHART.name)


if __name__ == "__main__":
    main()
