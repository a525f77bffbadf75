"""Summaries, comparisons and tables on standard output."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from evalmill._util.jsonio import encode
from evalmill.aggregate.layout import Line, Page, Table, one_line

_COLOURS = {"good": "green", "bad": "red", "warning": "yellow", "plain": None}
_C1 = re.compile("[\x7f-\x9f]")
_MAX_GROUPS = 20
_CELL_LENGTH = 100


def show_summary(summary: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        show_json(summary)
    else:
        from evalmill.aggregate.summary_page import summary_page

        show_page(summary_page(summary, _MAX_GROUPS))


def show_json(value: Any) -> None:
    text = msgspec.json.format(encode(value)).decode()
    # JSON leaves the C1 controls raw, and some terminals obey them.
    click.echo(_C1.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def show_page(page: Page) -> None:
    """The verdict comes last, where the eye lands."""
    blocks = ["\n".join(_table_lines(table)) for table in page.tables]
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


def _styled(line: Line, *, bold: bool = False) -> str:
    return click.style(one_line(line.text), fg=_COLOURS[line.tone], bold=bold)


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
