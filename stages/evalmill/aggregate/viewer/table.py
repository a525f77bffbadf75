"""A page of the task table. Rows are chosen by their short columns, and only that page's text is read."""

import threading
from pathlib import Path

from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.reports.rows import why
from evalmill.aggregate.sql import Connection, literal, source
from evalmill.aggregate.viewer.cells import INPUT, PREVIEW_LENGTH, Row, preview, select, worded
from evalmill.aggregate.viewer.questions import PAGE_ROWS, OfRows, paging
from evalmill.aggregate.viewer.runs import stamp
from evalmill.errors import UsageError

_KEYS = ("variant", "task_id", "repeat")
_SHORT = f"{', '.join(_KEYS)}, status, category, error_kind, score, latency_s, cost_usd, output_tokens"
_SEARCHED = ("task_id", "input", "output", "expected", "category", "metadata", "error_kind", "error_message")
_PLACE = "(file_index::BIGINT << 32) + file_row_number"

# Digits count as numbers, so that task-9 comes before task-10.
_ORDERS = {
    "task_id": ["rtrim(task_id, '0123456789')", "length(task_id)", "task_id", "variant", "repeat"],
}


class TaskTable:
    """Keeps the rows that the latest search found, so that sorting and paging them reads no text again."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._one_at_a_time = threading.Lock()
        self._searched: tuple[Path, str, str] | None = None

    def page(self, folder: Path, asked: OfRows) -> Row:
        if not list_parts(folder, "results"):
            return {**paging(0, 1), "rows": []}
        with self._one_at_a_time:
            now, results = stamp(folder), source(folder, "results")
            rows = f"(SELECT {_SHORT}, {_PLACE} AS place FROM {results})"
            if asked.search:
                rows = self._search(results, (folder, now, asked.search))
            chosen = f"FROM {rows} WHERE {' AND '.join(asked.conditions())}"
            [(total,)] = self._db.execute(f"SELECT count(*) {chosen}").fetchall()
            pages = paging(total, asked.page)
            listed = select(
                self._db, f"{chosen} ORDER BY {_order(asked)} LIMIT {PAGE_ROWS} OFFSET {pages['start']}"
            )
            return {**pages, "rows": self._with_text(results, listed, asked.search) if listed else []}

    def _search(self, results: str, key: tuple[Path, str, str]) -> str:
        if key != self._searched:
            holds = f"regexp_matches({{}}, {literal(key[-1])}, 'il')".split("{}", 1)
            tests = [column.join(holds) for column in _SEARCHED]
            tests.append(f"list_bool_or([{'s.reason'.join(holds)} FOR s IN scores])")
            self._db.execute(f"""
                CREATE OR REPLACE TEMP TABLE found AS
                SELECT {_SHORT}, {_PLACE} AS place FROM {results} WHERE {" OR ".join(tests)}
            """)
            self._searched = key
        return "found"

    def _with_text(self, results: str, listed: list[Row], search: str) -> list[Row]:
        places = [row["place"] for row in listed]
        query = f"""
            SELECT {", ".join(_KEYS)}, {preview(INPUT, search)} AS input, {preview("output", search)} AS output,
                {preview("expected")} AS expected, error_message, scores
            FROM {results}
            WHERE file_index IN ({", ".join(str(place >> 32) for place in places)})
                AND {_PLACE} IN ({", ".join(map(str, places))})
        """
        texts = {_key(row): row for row in select(self._db, query)}
        if any(_key(row) not in texts for row in listed):
            raise UsageError("The run's rows moved as they were read. Reload the page.")
        return [_shown(row | texts[_key(row)]) for row in listed]


def _order(asked: OfRows) -> str:
    direction = "DESC" if asked.descending else "ASC"
    terms = _ORDERS.get(asked.sort, [asked.sort])
    return ", ".join([*(f"{term} {direction} NULLS LAST" for term in terms), "place"])


def _key(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in _KEYS)


def _shown(row: Row) -> Row:
    reason = "" if row["status"] == "passed" else why(row)[:PREVIEW_LENGTH]
    kept = {name: value for name, value in row.items() if name not in ("place", "scores", "error_message")}
    return worded(kept) | {"why": reason}
