"""Runs the manual's examples: each page's blocks in order, in one empty folder, against the stand-in."""

import re
from pathlib import Path

import pytest

from support.manual import BLOCK, has_examples, run_examples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LINK = re.compile(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.+)$", re.M)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, provider):
    provider()
    run_examples(page)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in HEADING.findall(prose(page))
    }


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [link for link in LINK.findall(prose(page)) if not leads_somewhere(page, *link)] == []


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    listed = {ROOT / path for path, _ in LINK.findall(prose(readme))}
    assert [page.name for page in manual if page not in listed] == []
