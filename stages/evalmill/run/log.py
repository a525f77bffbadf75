"""What a run's log tells: its start, its retries and errors, the limits that it learnt, and its end."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalmill._util.redaction import redact, redact_json
from evalmill.models import Models
from evalmill.records import Result
from evalmill.store.folder import LOG
from evalmill.store.manifest import Manifest
from evalmill_pipeline.log import logger, logging_to


@contextmanager
def run_log(folder: Path) -> Iterator[None]:
    """Send the block's log events to the run's folder."""

    def append(line: bytes) -> None:
        with suppress(OSError), (folder / LOG).open("ab") as log:  # A full disk is noticed where it matters.
            log.write(redact_json(line) + b"\n")

    with logging_to(append):
        yield


def log_start(manifest: Manifest) -> None:
    this = manifest.invocations[-1]
    logger().info(
        "run started",
        command=this.command,
        invocation=len(manifest.invocations),
        variants={variant.name: variant.total for variant in manifest.variants},
        endpoints=manifest.endpoints,
        **this.reuse,
    )


def log_result(result: Result) -> None:
    """Log what went wrong in an attempt, from its events. One that went smoothly is told by the tables alone."""
    for event in result.trace.events + result.judge_events:
        if (call := event.model_call) and call.attempts > 1:
            _about(result).info("call retried", event_id=event.id, model=call.model, attempts=call.attempts)
        elif (tool := event.tool_call) and tool.error:
            _about(result).info(
                "tool error", event_id=event.id, tool=tool.name, message=redact(tool.error)[:500]
            )
    if result.verdict.status == "error" and (failure := result.verdict.failure):
        _about(result).error(
            "task error", stage=failure.stage, kind=failure.kind, message=redact(failure.message)
        )


def log_end(manifest: Manifest, counts: dict[str, int], models: Models) -> None:
    this, log = manifest.invocations[-1], logger()
    for name, limits in models.limits_learnt().items():
        log.info("limits learnt", endpoint=name, **limits)
    for stage in this.stages:
        log.info("stage ended", **stage)
    if this.stopped:
        log.warning("stopped", **this.stopped)
    log.info("run ended", finished=manifest.finished, **counts, calls=this.calls, wall_s=this.wall_s)


def _about(result: Result) -> Any:
    return logger().bind(variant=result.job.variant, task_id=result.job.task.id, repeat=result.job.repeat)
