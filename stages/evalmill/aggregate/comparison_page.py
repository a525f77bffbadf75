"""What a comparison says, and in which order."""

from collections.abc import Iterator
from pathlib import Path

from evalmill.aggregate.layout import (
    STAND_IN_NOTE,
    Data,
    Line,
    Page,
    Table,
    counted,
    dollars,
    number,
    p_value,
    percent,
    points,
    points_span,
    seconds,
)
from evalmill.aggregate.pairing import inputs_of
from evalmill.aggregate.side import Side

_MAX_LISTED = 10


def comparison_page(found: Data, *, lists_tasks: bool = True) -> Page:
    tables = [_sides(found), _difference(found), *([_flipped(found), _tools(found)] if lists_tasks else [])]
    return Page(_verdict(found), list(_notes(found)), [table for table in tables if table.rows])


def _verdict(found: Data) -> Line:
    if found["verdict"] != "inconclusive":
        return Line(f"B is {found['verdict']} than A.", "good" if found["verdict"] == "better" else "bad")
    if not found["paired"]:
        why = "no task was scored by both with the same id and input"
    elif found["undecided_by_missing"]:
        why = "the errors and pending rows could reverse the difference. `evalmill resume` fills them in"
    else:
        why = "the difference is within the noise"
    return Line(f"Verdict inconclusive: {why}.", "warning")


def _sides(found: Data) -> Table:
    rows = [
        [
            key.upper(),
            found[key]["run"],
            found[key]["variant"],
            percent(found[key]["pass_rate"]),
            dollars(found["cost_usd"][key]),
            seconds(found["latency_s"][key]),
        ]
        for key in "ab"
    ]
    columns = ["side", "run", "variant", "pass rate:", "cost:", "median latency:"]
    return Table(f"On {counted(found['paired'], 'paired task')}", columns, rows)


def _difference(found: Data) -> Table:
    row = [
        points(found["difference"]),
        points_span(found["interval"]),
        p_value(found["p_value"]),
        number(found["only_a"]),
        number(found["only_b"]),
        number(found["kappa"], ".3f"),
        *(_relative(found[key]) for key in ("cost_usd", "latency_s")),
    ]
    columns = [
        "points:",
        "95% interval:",
        f"p ({found['test']}):",
        "only A:",
        "only B:",
        "kappa:",
        "cost:",
        "latency:",
    ]
    return Table("B less A", columns, [row] if found["paired"] else [])


def _relative(usage: Data) -> str:
    return number(
        usage["change"] / usage["a"] if usage["a"] and usage["change"] is not None else None, "+.1%"
    )


def _flipped(found: Data) -> Table:
    listed = {
        task: key[-1].upper() for key, tasks in found["flipped"].items() for task in tasks[:_MAX_LISTED]
    }
    inputs = inputs_of(Side(Path(found["b"]["run"]), found["b"]["variant"]), list(listed))
    rows = [[better, task, inputs.get(task) or ""] for task, better in listed.items()]
    count = found["only_a"] + found["only_b"]
    footnote = f"{len(rows)} of {count:,}; --json has all." * (count > len(rows))
    return Table("Flipped", ["better in", "task", "input"], rows, footnote)


def _tools(found: Data) -> Table:
    rows = [
        [task["task_id"], *(" > ".join(map(str, task[key])) or "(none)" for key in "ab")]
        for task in found["tools"]["tasks"][:_MAX_LISTED]
    ]
    count = found["tools"]["changed"]
    return Table(
        "Changed tool calls", ["task", "A", "B"], rows, f"{len(rows)} of {count:,}." * (count > len(rows))
    )


def _notes(found: Data) -> Iterator[Line]:
    reasons = {
        "input_differs": "whose input differs",
        "unscored": "with an error in place of a verdict",
        "absent_from_a": "with no row in A",
        "absent_from_b": "with no row in B",
    }
    if left_out := [f"{counted(found[key], 'task')} {why}" for key, why in reasons.items() if found[key]]:
        yield Line(f"Not paired: {'; '.join(left_out)}.", "warning")
    for key in "ab":
        if found[key]["pending"]:
            yield Line(f"{key.upper()} has {counted(found[key]['pending'], 'pending row')}.", "warning")
    if found["stopped_early"]:
        yield Line("The run stopped early. The verdict is its sequential test's; p assumes a fixed sample.")
    if found["a"]["stand_in"] or found["b"]["stand_in"]:
        yield STAND_IN_NOTE
