import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from tests.docs.pages import DOCS, ROOT, tokens


@cache
def anchors(page):
    """As GitHub makes them: lower case, without punctuation, and numbered if they repeat."""
    titles = (text for opening, text in pairwise(tokens(page)) if opening.type == "heading_open")
    texts = ("".join(part.content for part in title.children).lower() for title in titles)
    counts = Counter(re.sub(r"[^\w\- ]", "", text).replace(" ", "-") for text in texts)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def broken_links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        address = urlsplit(unquote(link))
        if address.scheme:
            continue
        target = (page.parent / address.path).resolve() if address.path else page
        if not target.exists() or (address.fragment and address.fragment not in anchors(target)):
            yield link


def test_every_relative_link_and_anchor_resolves():
    pages = [ROOT / "README.md", *DOCS.rglob("*.md")]
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)] == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A model's `run.json`\n\n## Twice\n\n## Twice\n\n```\n# Comment\n```\n\n"
        "[a](#a-models-runjson) [b](page.md#twice-1) [c](https://example.com) [d](#comment) ![e](gone.png)\n\n"
        "| table |\n|---|\n| [f](gone.md) |\n"
    )
    assert list(broken_links(page)) == ["#comment", "gone.png", "gone.md"]
