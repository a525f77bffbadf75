"""What a comparison says, and in which order."""

from collections.abc import Iterator
from pathlib import Path

from evalmill.aggregate.layout import (
    STAND_IN_NOTE,
    Page,
    Sentence,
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
from evalmill.aggregate.types import Comparison, MeasureChange
from evalmill.aggregate.variant_ref import VariantRef

_MAX_LISTED = 10


def comparison_page(found: Comparison, *, lists_tasks: bool = True) -> Page:
    tables = [_sides(found), _difference(found), *([_flipped(found), _tools(found)] if lists_tasks else [])]
    return Page(_verdict(found), list(_notes(found)), [table for table in tables if table.rows])


def _verdict(found: Comparison) -> Sentence:
    if found["verdict"] != "inconclusive":
        return Sentence(f"B is {found['verdict']} than A.", "good" if found["verdict"] == "better" else "bad")
    if not found["paired"]:
        why = "no task was scored by both with the same id and input"
    elif found["undecided_by_missing"]:
        why = "the errors and pending rows could reverse the difference. `evalmill resume` fills them in"
    else:
        why = "the difference is within the noise"
    return Sentence(f"Verdict inconclusive: {why}.", "warning")


def _sides(found: Comparison) -> Table:
    rows = [
        [
            key.upper(),
            found[key]["run"],
            found[key]["variant"],
            percent(found[key]["pass_rate"]),
            dollars(found["cost_usd"][key]),
            seconds(found["latency_s"][key]),
        ]
        for key in ("a", "b")
    ]
    columns = ["side", "run", "variant", "pass rate:", "cost:", "median latency:"]
    return Table(f"On {counted(found['paired'], 'paired task')}", columns, rows)


def _difference(found: Comparison) -> Table:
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


def _relative(usage: MeasureChange) -> str:
    return number(
        usage["change"] / usage["a"] if usage["a"] and usage["change"] is not None else None, "+.1%"
    )


def _flipped(found: Comparison) -> Table:
    listed = dict.fromkeys(found["flipped"]["only_a"][:_MAX_LISTED], "A")
    listed |= dict.fromkeys(found["flipped"]["only_b"][:_MAX_LISTED], "B")
    inputs = inputs_of(VariantRef(Path(found["b"]["run"]), found["b"]["variant"]), list(listed))
    rows = [[better, task, inputs.get(task) or ""] for task, better in listed.items()]
    count = found["only_a"] + found["only_b"]
    footnote = f"{len(rows)} of {count:,}; --json has all." * (count > len(rows))
    return Table("Flipped", ["better in", "task", "input"], rows, footnote)


def _tools(found: Comparison) -> Table:
    rows = [
        [task["task_id"], *(" > ".join(map(str, task[key])) or "(none)" for key in ("a", "b"))]
        for task in found["tools"]["tasks"][:_MAX_LISTED]
    ]
    count = found["tools"]["changed"]
    return Table(
        "Changed tool calls", ["task", "A", "B"], rows, f"{len(rows)} of {count:,}." * (count > len(rows))
    )


def _notes(found: Comparison) -> Iterator[Sentence]:
    reasons = {
        "whose input differs": found["input_differs"],
        "with an error in place of a verdict": found["unscored"],
        "with no row in A": found["absent_from_a"],
        "with no row in B": found["absent_from_b"],
    }
    if left_out := [f"{counted(count, 'task')} {why}" for why, count in reasons.items() if count]:
        yield Sentence(f"Not paired: {'; '.join(left_out)}.", "warning")
    for key in ("a", "b"):
        if found[key]["pending"]:
            yield Sentence(f"{key.upper()} has {counted(found[key]['pending'], 'pending row')}.", "warning")
    if found["stopped_early"]:
        yield Sentence(
            "The run stopped early. The verdict is its sequential test's; p assumes a fixed sample."
        )
    if found["a"]["stand_in"] or found["b"]["stand_in"]:
        yield STAND_IN_NOTE
