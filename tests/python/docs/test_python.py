"""The Python examples of each page run in order, as one script, and print what the page shows."""

import sys

import pytest

from .pages import blocks, check_outputs
from .programs import run

EXAMPLES = [block for block in blocks("python") if not block.file_name]

# What a page asks its reader to bring.
GIVEN = {
    "docs/dagnet.md": "from benchmarks import genomes\n"
    "config = genomes.configure(num_inputs=2, num_outputs=1)\n"
    "genome = genomes.evolve(config, 3)[0]\n"
}


@pytest.mark.parametrize("page", sorted({block.page for block in EXAMPLES}))
def test_the_examples_run(page, tmp_path):
    examples = [block for block in EXAMPLES if block.page == page]
    script = "".join(f"{block.code}print(end='\\f')\n" for block in examples)
    (tmp_path / "example.py").write_text(GIVEN.get(page, "") + script, encoding="utf-8")
    check_outputs(examples, run([sys.executable, "example.py"], tmp_path))
