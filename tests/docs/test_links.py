"""Links within the repository lead somewhere, and the README leads to every page."""

import re

import pytest

from tests.docs.pages import FENCED, PAGES, ROOT


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The path and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them of headings, but for the numbers that it gives to repeats."""
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {path for path, _ in links(ROOT / "README.md")} == set()
