"""A page of the task table. Rows are chosen by their short columns, and only that page's text is read."""

import threading
from pathlib import Path

from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.sql import Connection, source
from evalmill.errors import UsageError
from evalmill.reports.rows import why
from evalmill.reports.viewer.cells import (
    INPUT,
    PLACED,
    PREVIEW_LENGTH,
    Row,
    preview,
    read_at,
    select,
    worded,
)
from evalmill.reports.viewer.queries import PAGE_ROWS, RowsQuery, paging
from evalmill.reports.viewer.search import Searches

# Final digits count as a number, so that task-9 comes before task-10.
_BY_TASK = ("rtrim(task_id, '0123456789')", "length(task_id)", "task_id", "variant", "repeat")


class TaskTable:
    """Serves pages of results, filtered, searched and sorted."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._searches = Searches(db)
        self._one_at_a_time = threading.Lock()

    def page(self, folder: Path, asked: RowsQuery) -> Row:
        """One page. While `searched` is under 1, the rows are those found so far, and asking again goes on."""
        if not list_parts(folder, "results"):
            return {**paging(0, 1), "searched": 1, "rows": []}
        with self._one_at_a_time:
            search = self._searches.of(folder, asked.search) if asked.search else None
            searched = search.advance() if search else 1
            results = source(folder, "results")
            table = search.table if search else f"(SELECT {PLACED} FROM {results})"
            chosen = f"FROM {table} WHERE {' AND '.join(asked.conditions())}"
            [(total,)] = self._db.execute(f"SELECT count(*) {chosen}").fetchall()
            pages = paging(total, asked.page)
            rows = self._slice(chosen, asked, pages["start"], total)
            shown = self._with_text(results, rows, asked.search)
        return {**pages, "searched": searched, "rows": shown}

    def _slice(self, chosen: str, asked: RowsQuery, start: int, total: int) -> list[Row]:
        # Skipped rows have to be sorted too, so a late page is counted from the end.
        end = min(total, start + PAGE_ROWS)
        backwards = total - end < start
        window = f"LIMIT {end - start} OFFSET {total - end if backwards else start}"
        rows = select(self._db, f"{chosen} ORDER BY {_order(asked, backwards)} {window}")
        return rows[::-1] if backwards else rows

    def _with_text(self, results: str, rows: list[Row], search: str) -> list[Row]:
        previews = f"{preview(INPUT, search)} AS input, {preview('output', search)} AS output"
        columns = f"variant, task_id, repeat, error_message, scores, {previews}"
        texts = {
            _key(row): row for row in read_at(self._db, results, columns, (row["place"] for row in rows))
        }
        if any(_key(row) not in texts for row in rows):
            raise UsageError("The run's rows moved as they were read. Reload the page.")
        return [_shown(row | texts[_key(row)]) for row in rows]


def _order(asked: RowsQuery, backwards: bool) -> str:
    direction = (
        f"{'ASC' if asked.descending == backwards else 'DESC'} NULLS {'FIRST' if backwards else 'LAST'}"
    )
    terms = _BY_TASK if asked.sort == "task_id" else [asked.sort]
    return ", ".join([*(f"{term} {direction}" for term in terms), "place DESC" if backwards else "place"])


def _key(row: Row) -> tuple[object, ...]:
    return row["variant"], row["task_id"], row["repeat"]


def _shown(row: Row) -> Row:
    reason = "" if row["status"] == "passed" else why(row)[:PREVIEW_LENGTH]
    kept = {name: value for name, value in row.items() if name not in ("place", "scores", "error_message")}
    return worded(kept) | {"why": reason}
