"""The rows of the core's table of elementwise ops, so that a new one is tested unasked."""

import re
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).parents[3] / "src/finegrad/kernels/op_table.inc"


class Row(NamedTuple):
    kind: str
    name: str
    domain: str

    @property
    def arguments(self):
        """Names from `inputs`. Reals lie between 0 and 1, where nearly every op is smooth."""
        operands = ["n", "k"] if self.domain in ("Bits", "Test") else ["p", "q"]
        return ", ".join(operands[: 1 if self.kind == "UNARY" else 2])


ROWS = [
    Row(*fields)
    for fields in re.findall(
        r"^FINEGRAD_(UNARY|BINARY)\(\w+, (\w+), (\w+),", TABLE.read_text(), re.M
    )
]
