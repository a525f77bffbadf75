"""A Result as rows of the results and traces tables, in JSON Lines: Arrow reads those without the GIL."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from evalmill._util.jsonio import encode, plain
from evalmill._util.redaction import redact
from evalmill.records import Call, Message, Result, Score, ToolCall, text_of, total_usage


class _Row(msgspec.Struct, omit_defaults=True, gc=False):
    variant: str
    task_id: str
    repeat: int


class _ScoreCell(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    score: float | None = None
    passed: bool | None = None
    reason: str | None = None
    metrics: str | None = None


class _ResultRow(_Row):
    status: str
    score: float | None
    input: str
    expected: str | None
    output: str | None
    metadata: str
    scores: list[_ScoreCell]
    started_at: datetime
    judge_cost_usd: float | None
    category: str | None = None
    finish_reason: str | None = None
    latency_s: float | None = None
    attempts: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    error_stage: str | None = None
    error_kind: str | None = None
    error_message: str | None = None


class _TraceRow(_Row):
    step: int
    kind: str
    role: str | None = None
    agent: str | None = None
    content: str | None = None
    name: str | None = None
    finish_reason: str | None = None
    latency_s: float | None = None
    attempts: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    arguments: str | None = None
    tool_call_id: str | None = None
    error: str | None = None
    first_token_s: float | None = None


_Keys = tuple[str, str, int]
_encode_lines = msgspec.json.Encoder().encode_lines


def result_line(result: Result) -> bytes:
    job, trace, verdict = result.job, result.trace, result.verdict
    task, usage, failure = job.task, trace.usage, verdict.failure
    retries = sum([call.attempts - 1 for call in trace.calls])
    row = _ResultRow(
        job.variant,
        task.id,
        job.repeat,
        verdict.status,
        verdict.score,
        _text(task.input) or "",
        _text(task.expected),
        trace.output,
        encode(task.metadata).decode() if task.metadata else "{}",
        [_score_cell(score) for score in verdict.scores],
        datetime.fromtimestamp(trace.started_at, UTC),
        total_usage([call.usage for call in result.judge_calls]).cost_usd if result.judge_calls else 0.0,
        task.category,
        trace.finish_reason,
        trace.latency_s,
        retries + max(1, trace.failure.attempts if trace.failure else 1),
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_tokens,
        usage.reasoning_tokens,
        usage.cost_usd,
    )
    if failure:
        row.error_stage, row.error_kind, row.error_message = (
            failure.stage,
            failure.kind,
            redact(failure.message),
        )
    return _lines([row])


def trace_lines(result: Result) -> bytes:
    """Never empty, since a trace has at least its input: a result with no trace is taken for damaged."""
    job, trace = result.job, result.trace
    keys = (job.variant, job.task.id, job.repeat)
    rows = [_message_row(keys, step, message) for step, message in enumerate(trace.messages)]
    if trace.first_token_s is not None:
        rows[-1].first_token_s = trace.first_token_s
    for tool_call in trace.tool_calls:
        rows.append(_tool_row(keys, len(rows), tool_call))
    for call in trace.calls + result.judge_calls:
        rows.append(_call_row(keys, len(rows), call))
    if trace.state is not None:
        rows.append(_TraceRow(*keys, len(rows), "state", content=encode(trace.state).decode()))
    return _lines(rows)


def _score_cell(score: Score) -> _ScoreCell:
    return _ScoreCell(score.name, score.score, score.passed, score.reason, _text(score.metrics or None))


def _message_row(keys: _Keys, step: int, message: Message) -> _TraceRow:
    get = message.get
    row = _TraceRow(*keys, step, "message", _text(get("role")), _text(get("agent")), text_of(message))
    if len(message) > 2:
        row.name, row.tool_call_id = _text(get("name")), _text(get("tool_call_id"))
        row.arguments = _text(get("tool_calls") or None)
    return row


def _tool_row(keys: _Keys, step: int, call: ToolCall) -> _TraceRow:
    row = _TraceRow(*keys, step, "tool_call", None, call.agent, _text(call.result), call.name)
    row.arguments, row.tool_call_id = encode(call.arguments).decode(), call.id
    row.latency_s, row.error = call.latency_s, call.error
    return row


def _call_row(keys: _Keys, step: int, call: Call) -> _TraceRow:
    usage = call.usage
    return _TraceRow(
        *keys,
        step,
        "model_call",
        call.role,
        call.agent,
        call.text,
        call.model,
        call.finish_reason,
        call.latency_s,
        call.attempts,
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_tokens,
        usage.reasoning_tokens,
        usage.cost_usd,
    )


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else encode(value).decode()


def _lines(rows: list[Any]) -> bytes:
    try:
        return _encode_lines(rows)
    except UnicodeEncodeError:
        return _encode_lines(plain(rows))
