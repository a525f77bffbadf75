"""A variant's entry in the summary, from its tally."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evalmill.aggregate import stats
from evalmill.aggregate.tally import USAGE, Counts, Row, Tally

NO_GROUP = "(none)"

_EXAMPLE_LENGTH = 500


def variant_figures(name: str, total: int, repeats: int, tally: Tally) -> dict[str, Any]:
    figures = _verdicts(tally.counts)
    pending = total - figures["total"]
    most = figures["passed"] + figures["errors"] + pending
    answering = [row["name"] for row in tally.roles if row["role"] == "agent" and row["name"]]
    return {
        "variant": name,
        **figures,
        "total": total,
        "pending": pending,
        "bounds": [figures["passed"] / total, most / total] if total else [0.0, 1.0],
        **_repeats(tally.counts.tries, max(repeats, tally.counts.most_rows)),
        "categories": breakdown(tally.categories) if any(tally.categories) else {},
        "checks": _checks(tally.checks),
        "cut_off": sum(row["rows"] for row in tally.outcomes if row["finish_reason"] == "length"),
        "no_answer": sum(row["rows"] for row in tally.outcomes if row["error_kind"] == "no_answer"),
        "causes": _causes(tally.outcomes),
        "latency_s": _latency(tally.latencies),
        **_costs(tally),
        "stand_in": any(map(is_stand_in, [name, *answering])),
    }


def is_stand_in(name: str) -> bool:
    """Of a model, or of a variant such as `agent@model`."""
    return name.rpartition("@")[2].startswith("standin/")


def breakdown(groups: Mapping[str | None, Counts]) -> dict[str, Any]:
    names = sorted(groups, key=lambda name: (name is None, name))
    return {NO_GROUP if name is None else name: _verdicts(groups[name]) for name in names}


def _verdicts(counts: Counts) -> dict[str, Any]:
    rate = stats.pass_rate(counts.tries)
    return {
        "total": counts.statuses.total(),
        "passed": counts.statuses["passed"],
        "failed": counts.statuses["failed"],
        "errors": counts.statuses["error"],
        "pass_rate": rate.value,
        "interval": rate.interval,
        "stderr": rate.stderr,
        "mean_score": counts.score_sum / counts.scores if counts.scores else None,
    }


def _repeats(tries: stats.Tries, repeats: int) -> dict[str, Any]:
    ks = [k for k in range(1, repeats + 1) if k <= 100 or k % 100 == 0 or k == repeats]
    return {
        "tasks_scored": sum(count for (verdicts, _), count in tries.items() if verdicts),
        "flaky": sum(count for (verdicts, passes), count in tries.items() if 0 < passes < verdicts),
        "pass_at_k": {str(k): stats.pass_at_k(tries, k) for k in ks},
        "pass_hat_k": {str(k): stats.pass_hat_k(tries, k) for k in ks},
    }


def _checks(rows: Sequence[Row]) -> dict[str, Any]:
    checks = {}
    for name, own in sorted(_grouped(rows, "name").items(), key=str):
        verdicts: Counter[bool | None] = Counter({row["passed"]: row["rows"] for row in own})
        scores = sum(row["score_known"] for row in own)
        checks[name[0] or NO_GROUP] = {
            "passed": verdicts[True],
            "failed": verdicts[False],
            "errors": verdicts[None],
            "mean_score": sum(row["score"] or 0.0 for row in own) / scores if scores else None,
        }
    return checks


def _causes(outcomes: Sequence[Row]) -> list[Row]:
    troubled = [row for row in outcomes if row["error_kind"] or row["status"] == "error"]
    causes = [
        {
            "status": status,
            "stage": stage,
            "kind": kind,
            "count": sum(row["rows"] for row in own),
            "example": min((row["example"][:_EXAMPLE_LENGTH] for row in own if row["example"]), default=None),
        }
        for (status, stage, kind), own in _grouped(troubled, "status", "error_stage", "error_kind").items()
    ]
    return sorted(causes, key=lambda cause: (cause["status"], -cause["count"], str(cause["kind"])))


def _latency(counts: Mapping[float, int]) -> dict[str, float | None]:
    shares = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1.0}
    return {name: stats.percentile(counts, share) for name, share in shares.items()}


def _costs(tally: Tally) -> dict[str, Any]:
    # A request that the provider refused brought no usage, and leaves that of the answers known.
    answered = [_without_unanswered(row) if row["status"] == "error" else row for row in tally.outcomes]
    usage = {"agent": _role([])}
    usage |= {role: _role(own) for (role,), own in sorted(_grouped(tally.roles, "role").items(), key=str)}
    usage["agent"] |= _usage(answered)
    # Traces are written just before their results, so the results say what the visible rows cost.
    judged = _usage(tally.outcomes, ["judge_cost_usd"])
    if "judge" in usage:
        usage["judge"] |= {"cost_usd": judged["judge_cost_usd"], "known_cost_usd": judged["known_cost_usd"]}
    costs = [role["cost_usd"] for role in usage.values()]
    return {
        "usage": usage,
        "cost_usd": usage["agent"]["cost_usd"],
        "judge_cost_usd": judged["judge_cost_usd"],
        "total_cost_usd": None if None in costs else sum(costs),
        "known_cost_usd": sum(role["known_cost_usd"] for role in usage.values()),
    }


def _role(rows: Sequence[Row]) -> Row:
    models = sorted(row["name"] for row in rows if row["name"])
    return {"models": models, "calls": sum(row["rows"] for row in rows), **_usage(rows)}


def _without_unanswered(row: Row) -> Row:
    if row["error_stage"] == "judge":
        return row
    return row | {"rows": max(row[f"{column}_known"] for column in USAGE)}


def _usage(rows: Sequence[Row], columns: Sequence[str] = USAGE) -> Row:
    """Sums, each of which is None unless every row knows its part. The last column is the cost."""
    count = sum(row["rows"] for row in rows)
    sums = {column: sum(row[column] or 0 for row in rows) for column in columns}
    whole = {column for column in columns if 0 < count == sum(row[f"{column}_known"] for row in rows)}
    known = {column: total if column in whole else None for column, total in sums.items()}
    return {**known, "known_cost_usd": float(sums[columns[-1]])}


def _grouped(rows: Sequence[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups
