"""Runs the manual's examples: each page's blocks in order, in one empty folder, against the stand-in."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.M | re.S)
LINK = re.compile(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.+)$", re.M)


def is_example(language, notes):
    return language in ("python", "sh") and "no-run" not in notes and "title=" not in notes


def has_examples(page):
    return any(is_example(language, notes) for language, notes, _ in BLOCK.findall(page.read_text()))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, provider, tmp_path):
    provider()
    for language, notes, code in BLOCK.findall(page.read_text()):
        if title := re.search(r'title="([^"]+)"', notes):
            (tmp_path / title[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title[1]).write_text(code)
        elif is_example(language, notes):
            (tmp_path / "example.py").write_text(code)
            # Exit code 1 is a missed gate. Any line that ends with a higher one ends the block.
            shell = ["bash", "-c", f"trap 'code=$?; [ $code -le 1 ] || exit $code' ERR\n{code}"]
            command = [sys.executable, "example.py"] if language == "python" else shell
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode in ((0,) if language == "python" else (0, 1)), f"{code}\n{done.stderr}"
            assert "Traceback" not in done.stderr, f"{code}\n{done.stderr}"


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
