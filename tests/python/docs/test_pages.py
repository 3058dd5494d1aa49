"""Links lead somewhere, and no block of code escapes the other tests."""

import re
from urllib.parse import urlsplit

import pytest

from .pages import BLOCKS, PAGES, ROOT, anchors, links


def test_every_block_is_in_a_language_that_is_tested_or_is_the_one_diagram():
    others = [b for b in BLOCKS if b.language not in ("python", "cpp", "cmake", "sh")]
    assert [(b.page, b.language) for b in others] == [("docs/architecture.md", "plaintext")]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    def resolves(link):
        url = urlsplit(link)
        target = (ROOT / page).parent / url.path if url.path else ROOT / page
        return url.scheme or (
            target.exists() and (not url.fragment or url.fragment in anchors(target))
        )

    assert [link for link in links(page) if not resolves(link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_paths_in_the_text_exist(page):
    folders = "adapters|benchmarks|docs|examples|python|scripts|src|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./]*)`", (ROOT / page).read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))
