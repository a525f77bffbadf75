"""Summaries, comparisons and tables on standard output."""

import os
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Any

import click

from evalmill._util.jsonio import encode, indented
from evalmill.aggregate.layout import Page, Sentence, Table, one_line
from evalmill.aggregate.types import Summary

_COLOURS = {"good": "green", "bad": "red", "warning": "yellow", "plain": None}
_C1 = re.compile("[\x7f-\x9f]")
_MAX_GROUPS = 20
_CELL_LENGTH = 100
_PAGE_WIDTH = 100
_NARROWEST_NAMES = 24


def show_summary(summary: Summary, *, as_json: bool) -> None:
    if as_json:
        show_json(summary)
    else:
        from evalmill.aggregate.summary_page import summary_page

        show_page(summary_page(summary, _MAX_GROUPS))


def show_json(value: Any) -> None:
    text = indented(encode(value)).decode()
    # JSON leaves the C1 controls raw, and some terminals obey them.
    click.echo(_C1.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def show_page(page: Page) -> None:
    """Print a page. The verdict comes last, where the eye lands."""
    blocks = ["\n".join(_table_lines(_with_narrow_variants(table))) for table in page.tables]
    ending = [*map(_styled, page.notes), _styled(page.verdict, bold=True)]
    _echo("\n\n".join([*blocks, "\n".join(ending)]))


def show_table(table: Table) -> None:
    _echo("\n".join(_table_lines(table)))


def _echo(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(
        text.encode(encoding, "backslashreplace").decode(encoding),
        color=False if os.environ.get("NO_COLOR") else None,
    )


def _styled(line: Sentence, *, bold: bool = False) -> str:
    return click.style(one_line(line.text), fg=_COLOURS[line.tone], bold=bold)


def _with_narrow_variants(table: Table) -> Table:
    """The table with a variant's name wrapped to fit the page, and written once above its rows."""
    if "variant" not in table.columns or len(table.rows) < 2:
        return table
    at, names = table.columns.index("variant"), [name for name, _ in table.headings]
    widths = [max(map(len, column)) + 2 for column in zip(names, *table.rows, strict=True)]
    room = max(_NARROWEST_NAMES, _PAGE_WIDTH - 2 - sum(widths) + widths[at])
    rows = []
    for name, own in groupby(table.rows, lambda row: row[: at + 1]):
        lines = textwrap.wrap(one_line(name[-1]), room, break_long_words=False, break_on_hyphens=False)
        for row, line in zip_longest(own, lines):
            cells = row or [""] * len(names)
            rows.append([*cells[:at], line or "", *cells[at + 1 :]])
    return table._replace(rows=rows)


def _table_lines(table: Table) -> Iterator[str]:
    # Laid out here because importing Rich takes longer than a small run's whole summary.
    names, to_the_right = zip(*table.headings, strict=True)
    rows = [[one_line(cell, _CELL_LENGTH) for cell in row] for row in (names, *table.rows)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    if table.title:
        yield click.style(one_line(table.title), bold=True)
    for index, row in enumerate(rows):
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            gap + cell if right else cell + gap
            for cell, gap, right in zip(row, gaps, to_the_right, strict=True)
        ]
        text = "  " * bool(table.title) + "  ".join(cells).rstrip()
        yield text if index else click.style(text, dim=True)
    if table.footnote:
        yield click.style("  " * bool(table.title) + one_line(table.footnote), dim=True)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
