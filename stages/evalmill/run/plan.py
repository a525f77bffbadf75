"""What a run would reuse, redo and spend: the real pipeline, with each paid call counted instead of made."""

from collections import defaultdict
from contextlib import closing, suppress
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from evalmill.aggregate.parts import list_parts, read_batches
from evalmill.config import Settings
from evalmill.cost.prices import BATCH_SHARE
from evalmill.errors import UsageError
from evalmill.records import Result, Role, Usage
from evalmill.run.flow import Flow
from evalmill.run.invocation import prepared
from evalmill.run.prepared_run import RunRequest
from evalmill.run.reuse import describe_reuse, find_reuse
from evalmill.session import Session
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.folder import RunFolder
from evalmill.store.manifest import Manifest, Spend

_ASSUMED_LATENCY_S = 3.0
_ASSUMED_CONCURRENCY = 64
_BATCH_WINDOW_S = 86400.0


async def plan(order: RunRequest) -> dict[str, Any]:
    folder = RunFolder.at(order.settings.out)
    previous = folder.manifest()
    calls: dict[str, Spend] = defaultdict(Spend)

    def count(role: Role, usage: Usage) -> None:
        if order.settings.batch and usage.cost_usd:
            usage = replace(usage, cost_usd=usage.cost_usd * BATCH_SHARE)
        calls[role].add(usage)

    async def discard(result: Result) -> None:
        pass

    async with prepared(order) as work:
        with closing(folder.memory):
            reuse = find_reuse(work, folder, previous)
            session = Session(work.models, Checkpoint(folder.memory, {}), count)
            await Flow(work, session, reuse.is_kept, discard).run(agents_have_work=False)
    history = previous if previous and not {"model", "judge_endpoints", "agent"} & {*reuse.changed} else None
    costs = [_cost(spend, history.spend.get(role) if history else None) for role, spend in calls.items()]
    seconds, basis = _duration(list(calls.values()), order.settings, history, folder)
    return {
        "total": reuse.total,
        **reuse.as_data(),
        "calls": {role: spend.calls for role, spend in {"agent": Spend(), "judge": Spend(), **calls}.items()},
        "cost_usd": None if None in costs else sum(filter(None, costs), 0.0),
        "seconds": round(seconds, 1),
        "seconds_basis": basis,
    }


def _cost(planned: Spend, earlier: Spend | None) -> float | None:
    """What such calls have cost in this run is a better guide than a guess at the replies' length."""
    if earlier and earlier.calls and not earlier.unpriced_calls:
        return planned.calls * earlier.priced_usd / earlier.calls
    return None if planned.unpriced_calls else planned.priced_usd


def _duration(
    planned: list[Spend], settings: Settings, history: Manifest | None, folder: RunFolder
) -> tuple[float, str]:
    calls = sum(spend.calls for spend in planned)
    if settings.batch and calls:
        return _BATCH_WINDOW_S * len(planned), "a batch's limit of a day for each stage"
    busiest = max(planned, key=lambda spend: spend.calls, default=Spend())
    longest = max(history.invocations if history else (), key=lambda earlier: earlier.calls, default=None)
    if longest and longest.calls and longest.wall_s:
        estimates = [(calls * longest.wall_s / longest.calls, "this run's earlier pace")]
    else:
        width = settings.concurrency or _ASSUMED_CONCURRENCY
        rounds = -(-busiest.calls // width)
        seen = _mean_latency(folder) if history else None
        each = f"a guess of {_ASSUMED_LATENCY_S:g}" if seen is None else f"this run's {seen:.2g}"
        estimates = [(rounds * (seen or _ASSUMED_LATENCY_S), f"{each} s a call, {width} at once")]
    variants = max(1, len(settings.models))
    if settings.rpm:
        estimates.append((60 * busiest.calls / variants / settings.rpm, "--rpm"))
    if settings.tpm:
        estimates.append(
            (60 * (busiest.input_tokens + busiest.output_tokens) / variants / settings.tpm, "--tpm")
        )
    return max(estimates)


def _mean_latency(folder: RunFolder) -> float | None:
    """Of the first calls in the traces, since a run that was killed has left no record of its pace."""
    with suppress(UsageError):  # Damage is reported with the reuse.
        for table in read_batches(list_parts(folder.path, "traces"), ["kind", "latency_s"]):
            calls = [row for row in table.to_pylist() if row["kind"] == "model_call" and row["latency_s"]]
            return fmean(call["latency_s"] for call in calls) if calls else None
    return None


def describe_plan(found: dict[str, Any]) -> str:
    calls = ", ".join(f"{number:,} {role}" for role, number in found["calls"].items())
    cost = (
        "unknown, since not every call has a price"
        if found["cost_usd"] is None
        else f"about ${found['cost_usd']:,.4f}"
    )
    return (
        f"{describe_reuse(found)}\nCalls: {calls}.\nCost: {cost}.\n"
        f"Time: about {found['seconds']:,.0f} s, going by {found['seconds_basis']}."
    )
