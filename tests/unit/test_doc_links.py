"""Every relative link in the Markdown pages leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from dev.tools import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/**/*.md"), *ROOT.glob(".github/**/*.md")])


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, and a number after a repeated heading."""
    seen = Counter()
    for before, token in pairwise(tokens(page)):
        if before.type == "heading_open":
            text = "".join(each.content for each in token.children if each.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def broken_links(page):
    for token in (child for block in tokens(page) for child in block.children or ()):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
                yield link


def test_every_link_resolves():
    assert {ROOT / "README.md", ROOT / "docs/guides/install.md"} <= set(PAGES)
    assert [f"{page.relative_to(ROOT)}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# A node's `state`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[a](other.md#a-nodes-state) [b](other.md#twice-1) [c](#top) [d](https://example.com/x)\n"
        "`[e](code.md)` [f](gone.md) ![g](gone.svg) [h](other.md#comment)\n\n"
        "| Table |\n|---|\n| [i](#bottom) |\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.svg", "other.md#comment", "#bottom"]
