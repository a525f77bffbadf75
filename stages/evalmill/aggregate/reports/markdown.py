"""The summary in Markdown, short enough for a pull request's comment."""

import html
import re
from collections.abc import Iterable
from typing import BinaryIO

from evalmill.aggregate.layout import Table, by_variant, one_line
from evalmill.aggregate.reports.rows import row_name, sample_rows, why
from evalmill.aggregate.run import Run
from evalmill.aggregate.summary_page import summary_page

_MOST_ROWS = 20
_CELL_LENGTH = 200

# Markup, and what GitHub turns into a link. An underscore inside a word is neither.
_MARKUP = re.compile(r"[\\`*\[\]|~#]|\$(?!\d)|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_MENTION = re.compile(r"(?<![A-Za-z0-9])@")


def write(run: Run, file: BinaryIO) -> None:
    page = summary_page(run.summary, most_groups=50)
    blocks = [
        f"## evalmill: {_text(run.path.absolute().name)}",
        f"**{_text(page.verdict.text)}**",
        "\n".join(f"- {_text(note.text)}" for note in page.notes),
        *(_table(table) for table in (*page.tables, _failures(run)) if table.rows),
    ]
    file.write("\n\n".join(filter(None, blocks)).encode() + b"\n")


def _failures(run: Run) -> Table:
    summary = run.summary
    rows = (
        [
            row["variant"],
            row_name(row, summary),
            row["status"],
            row["expected"] or "",
            row["output"] or "",
            why(row),
        ]
        for row in sample_rows(run.path, summary, _MOST_ROWS, ("error", "failed"))
    )
    table = by_variant(summary, "Not passed", ["task", "status", "expected", "output", "why"], rows)
    count = sum(each["failed"] + each["errors"] for each in summary["variants"])
    return table._replace(footnote=f"{len(table.rows)} of {count:,}." * (count > len(table.rows)))


def _table(table: Table) -> str:
    rule = "|" + "".join("---:|" if right else "---|" for _, right in table.headings)
    lines = [
        f"### {_text(table.title)}",
        "",
        _row(name for name, _ in table.headings),
        rule,
        *map(_row, table.rows),
    ]
    return "\n".join(lines + ["", _text(table.footnote)] * bool(table.footnote))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(_text(cell, _CELL_LENGTH) for cell in cells)} |"


def _text(text: str, length: int | None = None) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(one_line(text, length), quote=False))
    return _MENTION.sub("@&#8203;", escaped)
