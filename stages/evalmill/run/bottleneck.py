"""What set a run's pace, and what would lift it."""

from evalmill.models import Models
from evalmill_pipeline.memory import MemoryLimit
from evalmill_pipeline.stages import StageStats

_CPU_BOUND = 0.7
_SHORTEST_S = 1.0
_BUSY_SHARE = 0.5

_ADVICE = {
    "setup": "Opening environments set the pace. Make that quicker, or allow more of them at once.",
    "execute": "The agent's reply time set the pace. Raise --concurrency if it can.",
    "judge": "Judging set the pace. Raise --concurrency, or use a quicker judge or check.",
    "aggregate": "Writing the results set the pace. Put --out on a faster disk.",
}


def find_bottleneck(
    models: Models,
    stages: list[StageStats],
    wall_s: float,
    cpu_s: float,
    memory: MemoryLimit | None = None,
    *,
    is_batched: bool = False,
) -> dict[str, str] | None:
    """None where the run was too short, or too idle, for anything to have set its pace."""
    if is_batched:
        return {"name": "batches", "advice": "Leave out --batch for quicker replies at the full price."}
    if wall_s < _SHORTEST_S or not stages[-1].done:
        return None
    if quota := models.bottleneck():
        return {"name": quota[0], "advice": quota[1]}
    if cpu_s > _CPU_BOUND * wall_s:
        return {"name": "CPU", "advice": "One core was kept busy. Use more with --ray or --shard."}
    busiest = max(stages, key=_busy_s)
    if _busy_s(busiest) < _BUSY_SHARE * wall_s:
        return None
    if busiest.peak < busiest.concurrency and memory and memory.waited_s > _BUSY_SHARE * wall_s:
        advice = (
            f"Only {memory.most // 10**6} MB of tasks are under way at once. Each --shard has as much again."
        )
        return {"name": "memory", "advice": advice}
    if busiest.peak < busiest.concurrency:
        advice = "No limit was reached, so only quicker replies would shorten the run."
    else:
        advice = _ADVICE.get(busiest.name, "Raise that stage's concurrency, or make it quicker.")
    return {"name": f"{busiest.name} stage", "advice": advice}


def _busy_s(stage: StageStats) -> float:
    return stage.busy_s / max(1, stage.peak)
