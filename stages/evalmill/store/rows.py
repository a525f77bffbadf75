"""A Result as rows of the results and traces tables, in JSON Lines: Arrow reads those without the GIL."""

from typing import Any

from evalmill._util.jsonio import encode, encode_lines, plain
from evalmill._util.redaction import redact
from evalmill.records import Call, Event, Job, Result, text_of, total_usage
from evalmill.store.manifest import VariantRecord
from evalmill.store.schemas import ResultRow, ScoreCell, TraceRow


def result_line(result: Result, variant: VariantRecord) -> bytes:
    job, trace, verdict = result.job, result.trace, result.verdict
    task, failure = job.task, verdict.failure
    own: list[Call] = []
    attempts = max(1, trace.failure.attempts) if trace.failure else 1
    for event in trace.events:
        if call := event.model_call:
            attempts += call.attempts - 1
            own += [call] if call.role == "agent" else ()
    usage = total_usage([call.usage for call in own])
    judging = [event.model_call.usage for event in result.judge_events if event.model_call]
    row = ResultRow(
        job.variant,
        task.id,
        job.repeat,
        verdict.status,
        verdict.score,
        _text(task.input) or "",
        _text(task.expected),
        trace.output,
        task.category,
        encode(task.metadata).decode() if task.metadata else "{}",
        [
            ScoreCell(it.name, it.score, it.passed, it.reason, _text(it.metrics or None))
            for it in verdict.scores
        ],
        finish_reason=trace.finish_reason,
        latency_s=trace.latency_s,
        attempts=attempts,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        cost_usd=usage.cost_usd,
        judge_cost_usd=total_usage(judging).cost_usd if judging else 0.0,
        started_at=round(trace.started_at * 1e6),
        dataset=task.dataset,
        model=variant.model or _distinct([call.model for call in own]),
        served_model=_distinct([call.served_model for call in own]),
        settings=encode(variant.settings).decode() if variant.settings else "{}",
    )
    if failure:
        row.error_stage, row.error_kind, row.error_message = (
            failure.stage,
            failure.kind,
            redact(failure.message),
        )
    return _lines([row])


def trace_lines(result: Result) -> bytes:
    """The trace's rows. There is always one, its input, so a result with no trace is taken for damaged."""
    job, trace = result.job, result.trace
    rows = [_event_row(job, step, event) for step, event in enumerate(trace.events + result.judge_events)]
    if trace.first_token_s is not None:
        next(row for row in reversed(rows) if row.kind == "message").first_token_s = trace.first_token_s
    keys = job.variant, job.task.id, job.repeat
    for passage in trace.contexts or job.task.contexts:
        rows.append(
            TraceRow(*keys, len(rows), "context", "agent" if trace.contexts else "case", content=passage)
        )
    if trace.state is not None:
        rows.append(TraceRow(*keys, len(rows), "state", content=encode(trace.state).decode()))
    return _lines(rows)


def _event_row(job: Job, step: int, event: Event) -> TraceRow:
    variant, task_id, repeat = job.variant, job.task.id, job.repeat
    if call := event.model_call:
        usage = call.usage
        row = TraceRow(
            variant, task_id, repeat, step, "model_call", call.role, call.agent, call.model, call.text
        )
        row.finish_reason, row.latency_s, row.attempts = call.finish_reason, call.latency_s, call.attempts
        row.input_tokens, row.output_tokens, row.cost_usd = (
            usage.input_tokens,
            usage.output_tokens,
            usage.cost_usd,
        )
        row.cached_tokens, row.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        row.first_token_s = call.first_token_s
        if call.logprobs:
            row.logprobs = encode(call.logprobs).decode()
    elif tool := event.tool_call:
        row = TraceRow(
            variant, task_id, repeat, step, "tool_call", None, tool.agent, tool.name, _text(tool.result)
        )
        row.arguments, row.tool_call_id = encode(tool.arguments).decode(), tool.id
        row.latency_s, row.error = tool.latency_s, tool.error
    else:
        message = event.message or {}
        row = TraceRow(
            variant,
            task_id,
            repeat,
            step,
            "message",
            _text(message.get("role")),
            None,
            None,
            text_of(message),
        )
        if len(message) > 2:  # More than a role and content
            row.agent, row.name = _text(message.get("agent")), _text(message.get("name"))
            row.tool_call_id = _text(message.get("tool_call_id"))
            row.arguments = _text(message.get("tool_calls") or None)
    row.event_id, row.parent_id, row.turn = event.id, event.parent, event.turn
    row.started_at = round(event.started_at * 1e6) if event.started_at else None
    return row


def _distinct(names: list[str | None]) -> str | None:
    return names[0] if len(names) == 1 else ", ".join(sorted(set(filter(None, names)))) or None


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else encode(value).decode()


def _lines(rows: list[Any]) -> bytes:
    try:
        return encode_lines(rows)
    except UnicodeEncodeError:
        return encode_lines(plain(rows))
