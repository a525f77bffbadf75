"""What set a run's pace, and what would lift it."""

from evalmill.models import Models
from evalmill_pipeline.stages import StageStats

_CPU_BOUND = 0.7

_ADVICE = {
    "setup": "Opening environments set the pace. Make that quicker, or allow more of them at once.",
    "execute": "The agent's reply time set the pace. Raise --concurrency if it can.",
    "judge": "Judging set the pace. Raise --concurrency, or use a quicker judge or check.",
    "aggregate": "Writing the results set the pace. Put --out on a faster disk.",
}


def find_bottleneck(
    models: Models, stages: list[StageStats], wall_s: float, cpu_s: float
) -> dict[str, str] | None:
    if not any(stage.done for stage in stages):
        return None
    if quota := models.bottleneck():
        return {"name": quota[0], "advice": quota[1]}
    if cpu_s > _CPU_BOUND * wall_s:
        return {"name": "CPU", "advice": "One core was kept busy. Use more with --ray or --shard."}
    busiest = max(stages, key=lambda stage: stage.busy_s / max(1, stage.peak))
    if busiest.peak < busiest.concurrency:
        advice = "No limit was reached, so only quicker replies would shorten the run."
    else:
        advice = _ADVICE[busiest.name]
    return {"name": f"{busiest.name} stage", "advice": advice}
