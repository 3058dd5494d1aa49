"""The process in which `benchmarks.suite` runs a feature's benchmark, given its name and file."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from ..results import Row, Table


def record(rows: Iterable[Row], path: Path) -> None:
    """Saves each row as it comes, so that a crash loses none."""
    table = Table()
    for row in rows:
        table.rows.append(row)
        table.save(path)
        print(" | ".join(row.values()), flush=True)
    table.is_complete = True
    table.save(path)


if __name__ == "__main__":
    name, file = sys.argv[1:]
    record(importlib.import_module(f"{__package__}.{name}").measure(), Path(file))
