"""Two sides' rows, matched task by task in DuckDB."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from evalmill.aggregate.parts import steadily
from evalmill.aggregate.side import Side, baseline_for
from evalmill.aggregate.sql import Connection, connect, literal, source

_TOOL_CHANGES_LISTED = 1000

# Lists are costly, so sequences of tool calls are compared by a digest and listed only where they are shown.
# A try's tool calls have consecutive steps.
_DIGESTS = """
    SELECT task_id, repeat, bit_xor(hash(name || ' ' || (step - start))) AS digest FROM calls_{0}
    JOIN (SELECT task_id, repeat, min(step) AS start FROM calls_{0} GROUP BY ALL) USING (task_id, repeat)
    GROUP BY ALL
"""
_SEQUENCES = """
    SELECT task_id, list(name ORDER BY step) AS names FROM calls_{0}
    SEMI JOIN shown USING (task_id, repeat) GROUP BY ALL
"""


class Tries(NamedTuple):
    """One side's rows for one task."""

    rows: int
    passes: int
    errors: int

    @property
    def verdicts(self) -> int:
        return self.rows - self.errors


class Cell(NamedTuple):
    """The number of tasks that went the same way."""

    a: Tries
    b: Tries
    input_differs: bool
    tasks: int

    @property
    def paired(self) -> bool:
        return bool(self.a.verdicts and self.b.verdicts and not self.input_differs)


def rows_of(side: Side, table: str = "results") -> str:
    return f"(FROM {source(side.folder, table)} WHERE variant = {literal(side.variant)})"


def pairs_query(a: Side, b: Side, *, with_usage: bool = False) -> str:
    """One row for each task of either side."""
    # Variants of one run share their tasks, so their inputs need not be read.
    text = "0" if a.folder.samefile(b.folder) else "hash(input)"
    measures = {
        "rows": "count(*)",
        "passes": "count_if(status = 'passed')",
        "errors": "count_if(status = 'error')",
    }
    columns = [f"{measure}::INT AS {name}" for name, measure in measures.items()]
    kept = [f"coalesce({side}.{name}, 0) AS {side}_{name}" for side in "ab" for name in measures]
    for name in ("cost_usd", "latency_s") if with_usage else ():
        known = f"bool_and(status = 'error' OR {name} IS NOT NULL)"
        columns.append(
            f"CASE WHEN {known} THEN avg(CASE WHEN status <> 'error' THEN {name} END) END AS {name}"
        )
        kept += [f"{side}.{name} AS {side}_{name}" for side in "ab"]
    tasks = f"SELECT task_id, min({text}) AS input, {', '.join(columns)} FROM"
    return f"""
        SELECT task_id, {", ".join(kept)}, coalesce(a.input <> b.input, false) AS input_differs
        FROM ({tasks} {rows_of(a)} GROUP BY task_id) a
        FULL JOIN ({tasks} {rows_of(b)} GROUP BY task_id) b USING (task_id)
    """


def count_cells(db: Connection, pairs: str) -> list[Cell]:
    rows = db.execute(f"""
        SELECT a_rows, a_passes, a_errors, b_rows, b_passes, b_errors, input_differs, count(*)
        FROM {pairs} GROUP BY ALL ORDER BY ALL
    """).fetchall()
    return [Cell(Tries(*row[:3]), Tries(*row[3:6]), *row[6:]) for row in rows]


class Pairs:
    """The paired tasks, held for several questions."""

    def __init__(self, db: Connection, a: Side, b: Side) -> None:
        self._db, self._a, self._b = db, a, b
        db.execute(f"CREATE TEMP TABLE tasks AS {pairs_query(a, b, with_usage=True)}")
        db.execute("""
            CREATE TEMP VIEW paired AS
            SELECT *, b_passes / (b_rows - b_errors) - a_passes / (a_rows - a_errors) AS change
            FROM tasks WHERE a_rows > a_errors AND b_rows > b_errors AND NOT input_differs
        """)

    def cells(self) -> list[Cell]:
        return count_cells(self._db, "tasks")

    def flipped(self) -> dict[str, list[str]]:
        """The ids of the tasks on which each side did better, the largest changes first."""
        query = "SELECT task_id FROM paired WHERE change {} 0 ORDER BY abs(change) DESC, task_id"
        return {
            name: self._db.sql(query.format(sign)).to_arrow_table()[0].to_pylist()
            for name, sign in (("only_a", "<"), ("only_b", ">"))
        }

    def usage(self, column: str, measure: str) -> dict[str, float | None]:
        """A measure of a column over the paired tasks, for each side that knows it for all of them."""
        sides = (
            f"CASE WHEN count({side}_{column}) = count(*) THEN {measure}({side}_{column}) END"
            for side in "ab"
        )
        [(a, b)] = self._db.execute(f"SELECT {', '.join(sides)} FROM paired").fetchall()
        return {"a": a, "b": b, "change": None if a is None or b is None else b - a}

    def agreement(self) -> dict[tuple[bool, bool], int]:
        """How many tries, matched by their number, each side passed or failed."""
        rows = self._db.execute(f"""
            SELECT a.status = 'passed', b.status = 'passed', count(*)
            FROM {rows_of(self._a)} a JOIN {rows_of(self._b)} b USING (task_id, repeat)
            SEMI JOIN paired USING (task_id)
            WHERE a.status <> 'error' AND b.status <> 'error' GROUP BY ALL
        """).fetchall()
        return {(in_a, in_b): count for in_a, in_b, count in rows}

    def tool_changes(self) -> dict[str, Any]:
        """The paired tasks in which a try called other tools, or the same in another order."""
        for name, side in (("a", self._a), ("b", self._b)):
            self._db.execute(f"""
                CREATE TEMP TABLE calls_{name} AS
                SELECT task_id, repeat, step, name FROM {rows_of(side, "traces")} WHERE kind = 'tool_call'
            """)
        if not self._db.execute("FROM calls_a UNION ALL FROM calls_b LIMIT 1").fetchall():
            return {"changed": 0, "tasks": []}
        self._db.execute(f"""
            CREATE TEMP TABLE changed AS
            SELECT task_id, min(repeat) AS repeat FROM (
                SELECT task_id, repeat
                FROM ({_DIGESTS.format("a")}) a FULL JOIN ({_DIGESTS.format("b")}) b USING (task_id, repeat)
                WHERE a.digest IS DISTINCT FROM b.digest
            )
            SEMI JOIN paired USING (task_id)
            SEMI JOIN (FROM {rows_of(self._a)} WHERE status <> 'error') USING (task_id, repeat)
            SEMI JOIN (FROM {rows_of(self._b)} WHERE status <> 'error') USING (task_id, repeat)
            GROUP BY ALL
        """)
        [(count,)] = self._db.execute("SELECT count(*) FROM changed").fetchall()
        listed = self._db.sql(f"""
            WITH shown AS (FROM changed ORDER BY task_id LIMIT {_TOOL_CHANGES_LISTED})
            SELECT task_id, repeat, coalesce(a.names, []) AS a, coalesce(b.names, []) AS b FROM shown
            LEFT JOIN ({_SEQUENCES.format("a")}) a USING (task_id)
            LEFT JOIN ({_SEQUENCES.format("b")}) b USING (task_id)
            ORDER BY task_id
        """)
        return {"changed": count, "tasks": listed.to_arrow_table().to_pylist()}


def baseline_rates(baseline: str, variants: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each variant, its baseline's pass rate on each task that has no error."""
    sides = {variant: baseline_for(baseline, variant) for variant in variants}

    def rates(side: Side) -> dict[str, float]:
        with connect() as db:
            query = f"""
                SELECT task_id, avg((status = 'passed')::INT) FROM {rows_of(side)}
                GROUP BY ALL HAVING count_if(status = 'error') = 0
            """
            return dict(steadily([side.folder], lambda: db.execute(query).fetchall()))

    found = {side: rates(side) for side in set(sides.values())}
    return {variant: found[side] for variant, side in sides.items()}
