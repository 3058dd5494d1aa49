"""Reads the README and the docs as Markdown: their examples, links and headings."""

import doctest
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


@dataclass
class Block:
    """A block of code. A `text` block straight after it is its output, and no block by itself."""

    page: str
    line: int
    language: str
    code: str
    output: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file_name(self):
        """A block that starts with `# name.py` is that file, for a command on its page to run."""
        named = re.match(r"# (\w+\.py)\n", self.code)
        return named and named[1]

    def check_output(self, printed):
        """In the page, `...` stands for any text. Blank lines at the ends do not count."""
        if self.output is not None:
            texts = self.output.strip(), printed.strip()
            is_same = doctest.OutputChecker().check_output(*texts, doctest.ELLIPSIS)
            assert is_same, f"{self} shows\n{self.output}but printed\n{printed}"


def blocks_of(page):
    found = []
    for before, token in itertools.pairwise(tokens(page)):
        if token.info == "text" and before.type == "fence":
            found[-1].output = token.content
        elif token.type in ("fence", "code_block"):
            found.append(Block(page, token.map[0] + 1, token.info, token.content, None))
    return found


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def blocks(language):
    return [block for block in BLOCKS if block.language == language]


def check_outputs(examples, printed):
    """`printed` has a form feed after the output of each example."""
    for example, output in zip(examples, printed.split("\f")[:-1], strict=True):
        example.check_output(output)


def links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    return [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]


def anchors(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    found = []
    for opening, title in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            anchor = re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-")
            numbered = itertools.chain([anchor], (f"{anchor}-{n}" for n in itertools.count(1)))
            found.append(next(each for each in numbered if each not in found))
    return found


def reference(heading):
    """What each table row under a heading of the API reference has as code in its first cell."""
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    level, _ = heading.split(" ", 1)
    section = re.split(rf"\n#{{1,{len(level)}}} ", text.split(f"\n{heading}\n")[1])[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return [code for cell in cells for code in re.findall(r"`(.+?)`", cell)]
