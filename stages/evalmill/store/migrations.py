"""Reading what format 1 stored.

A checkpoint's entries are converted as they are read, and never rewritten. The tables gain their new
columns a part at a time, when a command first writes to the run, so a kill leaves only whole parts.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from evalmill._util.jsonio import decoder
from evalmill.records import Call, Failure, Message, Record, ToolCall, Trace
from evalmill.store.entries import Discard, Entry, PaidReply, Receipt, StepOutcome
from evalmill.store.manifest import VariantRecord


class _Trace1(msgspec.Struct, frozen=True):
    output: str | None = None
    messages: list[Message] = []
    tool_calls: list[ToolCall] = []
    calls: list[Call] = []
    finish_reason: str | None = None
    turn_outputs: list[str] = []
    state: Any = None
    failure: Failure | None = None
    latency_s: float | None = None
    first_token_s: float | None = None
    started_at: float = 0.0


class _Entry1(Record, frozen=True):
    reply: PaidReply | None = None
    answer: _Trace1 | None = None
    step: StepOutcome | None = None
    discard: Discard | None = None


_read_current, _read_first = decoder(Entry), decoder(_Entry1)


def read_entry(value: bytes) -> Entry:
    """A checkpoint's entry, of any format."""
    return _read_current(value) if value.startswith(b'{"format":') else _upgraded(_read_first(value))


def _upgraded(old: _Entry1) -> Entry:
    """Format 1 marked a batch's reply by its having no latency, and stored a receipt as an empty answer."""
    if paid := old.reply:
        return Entry(reply=replace(paid, reply=replace(paid.reply, is_batched=not paid.reply.latency_s)))
    if not (trace := old.answer):
        return Entry(step=old.step, discard=old.discard)
    if not trace.messages:
        return Entry(receipt=Receipt(trace.calls, trace.state, not trace.finish_reason, trace.started_at))
    calls = [replace(call, is_batched=not (call.reported or call.latency_s)) for call in trace.calls]
    return Entry(answer=Trace(**msgspec.structs.asdict(replace(trace, calls=calls))))


def new_result_columns(variants: Sequence[VariantRecord], rows: pa.Table) -> dict[str, pa.Array]:
    """What is known of the columns that format 1's results lack."""
    models = {variant.name: variant.model for variant in variants}
    return {
        "model": pa.array(map(models.get, rows["variant"].to_pylist()), pa.string()),
        "settings": pa.repeat("{}", len(rows)),
    }
