"""Every relative link in the docs leads to a file that exists, and to a heading that the file has."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """The targets of the page's links and images."""
    for block in parse(page):
        for token in block.children or []:
            if token.type == "link_open":
                yield token.attrs["href"]
            elif token.type == "image":
                yield token.attrs["src"]


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    blocks = parse(page)
    seen = Counter()
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            title = "".join(token.content for token in blocks[index + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    broken = []
    for link in links(page):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = set(links(ROOT / "README.md"))
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - listed == set()


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `prism top`\n\n[a](#prism-top) [b](page.md#top) ![c](gone.svg) [d](https://example.com/x)\n\n"
        "```sh\n# top\n[e](in-code.md)\n```\n"
    )
    assert broken_links(page) == ["page.md#top", "gone.svg"]
