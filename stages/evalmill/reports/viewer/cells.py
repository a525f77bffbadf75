"""Rows and figures as the page shows them. Figures are worded here, as they are in every report."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from evalmill.aggregate import layout
from evalmill.aggregate.sql import Connection, literal

Row = dict[str, Any]

PREVIEW_LENGTH = 200
_BEFORE_MATCH = 16

WORDS: dict[str, Callable[[Any], str]] = {
    "score": lambda score: layout.number(score, ".2f"),
    "latency_s": layout.seconds,
    "first_token_s": layout.seconds,
    "cost_usd": layout.dollars,
    "judge_cost_usd": layout.dollars,
    "input_tokens": layout.number,
    "output_tokens": layout.number,
    "cached_tokens": layout.number,
    "reasoning_tokens": layout.number,
}

PLACE = "(file_index::BIGINT << 32) + file_row_number"
"""Where a row is: its part, and its number in that part."""

PLACED = (
    "variant, task_id, repeat, status, category, error_kind, score, latency_s, cost_usd, output_tokens, "
    f"{PLACE} AS place"
)
"""The columns that the table filters and sorts by."""

# Of a list of messages, the last one says the most.
INPUT = """coalesce(CASE WHEN input ^@ '[{"' THEN try(input ->> '$[#-1].content') END, input)"""


def select(db: Connection, query: str) -> list[Row]:
    rows: list[Row] = db.sql(query).to_arrow_table().to_pylist()
    return rows


def listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


def read_at(db: Connection, results: str, columns: str, places: Iterable[int]) -> list[Row]:
    """These rows of the results. Given a range in each part, DuckDB leaves the other pages compressed."""
    parts = defaultdict(list)
    for place in places:
        part, number = divmod(place, 1 << 32)
        parts[part].append(number)
    scans = [
        f"""FROM {results} WHERE file_index = {part} AND list_contains([{listed(numbers)}], file_row_number)
            AND file_row_number BETWEEN {min(numbers)} AND {max(numbers)}"""
        for part, numbers in parts.items()
    ]
    return select(db, f"SELECT {columns} FROM ({' UNION ALL '.join(scans)})") if scans else []


def worded(row: Row) -> Row:
    """The row with its figures as text."""
    return row | {name: words(row[name]) for name, words in WORDS.items() if name in row}


def preview(text: str, search: str = "") -> str:
    """SQL for the start of a text, or for the stretch where it holds the search."""
    start = f"left({text}, {PREVIEW_LENGTH})"
    if not search:
        return start
    at = f"strpos(lower({text}), lower({literal(search)})) - {_BEFORE_MATCH}"
    return f"CASE WHEN {at} > 1 THEN '…' || substr({text}, {at}, {PREVIEW_LENGTH}) ELSE {start} END"


def page_data(page: layout.Page, without: Iterable[str]) -> Row:
    """A report's sentences and tables, less the tables that the viewer draws in its own way."""
    tables = [
        {
            "title": table.title,
            "headings": table.headings,
            "rows": [list(map(str, row)) for row in table.rows],
            "footnote": table.footnote,
        }
        for table in page.tables
        if table.title not in without
    ]
    return {
        "verdict": page.verdict._asdict(),
        "notes": [note._asdict() for note in page.notes],
        "tables": tables,
    }
