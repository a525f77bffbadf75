"""One try of one task in full, with each tool call placed where the conversation made it."""

from collections import defaultdict, deque
from typing import Any

import msgspec

from evalmill._util.jsonio import encode
from evalmill.aggregate.figures import is_stand_in
from evalmill.aggregate.pairing import rows_of
from evalmill.aggregate.parts import list_parts
from evalmill.aggregate.sql import connect, literal, source
from evalmill.aggregate.variant_ref import VariantRef
from evalmill.reports.viewer.cells import Row, select, worded
from evalmill.reports.viewer.runs import UnknownResource

_STARTED = "strftime(started_at::TIMESTAMP, '%Y-%m-%d %H:%M:%S UTC') AS started_at"


def transcript(side: VariantRef, task: str, repeat: int | None) -> Row:
    missing = UnknownResource(f"{side.variant} has no such result for {task!r}. It may still be pending.")
    if not list_parts(side.folder, "results"):
        raise missing
    with connect() as db:
        db.execute("SET TimeZone = 'UTC'")
        results = f"FROM {source(side.folder, 'results')} WHERE task_id = {literal(task)}"
        tries = select(db, f"SELECT * REPLACE ({_STARTED}) {results} ORDER BY variant, repeat")
        own = (row for row in tries if row["variant"] == side.variant and repeat in (None, row["repeat"]))
        if not (result := next(own, None)):
            raise missing
        steps = select(
            db,
            f"""FROM {rows_of(side, "traces")}
                WHERE task_id = {literal(task)} AND repeat = {result["repeat"]} ORDER BY step""",
        )
    kinds: dict[str, list[Row]] = defaultdict(list)
    for step in steps:
        kinds[step["kind"]].append(step)
    checks = [worded(score) | {"metrics": _indented(score["metrics"])} for score in result["scores"] or ()]
    return {
        "result": worded(result) | {"scores": checks, "metadata": _indented(result["metadata"])},
        "stand_in": any(
            map(is_stand_in, [side.variant, *(call["name"] or "" for call in kinds["model_call"])])
        ),
        "tries": [{key: row[key] for key in ("variant", "repeat", "status")} for row in tries],
        "conversation": conversation(kinds["message"] or _bare_exchange(result), kinds["tool_call"]),
        "model_calls": [worded(call) for call in kinds["model_call"]],
        "first_token_s": next(
            (worded(step)["first_token_s"] for step in steps if step["first_token_s"]), None
        ),
        "state": next((_indented(step["content"]) for step in kinds["state"]), None),
    }


def conversation(messages: list[Row], records: list[Row]) -> list[Row]:
    """A call may be known from the message that asks for it, the reply to that, its record, or all three."""
    unplaced = dict(enumerate(records))
    waiting: dict[object, deque[int]] = defaultdict(deque)  # Agents reuse ids from turn to turn.
    for number, record in unplaced.items():
        waiting[record["tool_call_id"] or (record["name"],)].append(number)
    entries: list[Row] = []
    unanswered: dict[str, Row] = {}
    for message in messages:
        if message["role"] == "tool" and (call := unanswered.pop(message["tool_call_id"], None)):
            call["content"] = _indented(message["content"])
            continue
        requests = _requests(message)
        if message["content"] or not requests:
            entries.append(
                {"kind": "message", **{key: message[key] for key in ("role", "agent", "name", "content")}}
            )
        for request in requests:
            queue = waiting[request["tool_call_id"]] or waiting[request["name"],]
            record = unplaced.pop(queue.popleft()) if queue else {}
            entries.append(call := _call(record | {key: value for key, value in request.items() if value}))
            if request["tool_call_id"]:
                unanswered[request["tool_call_id"]] = call
    # Calls that no message asks for came before the answer.
    end = len(entries) - (bool(entries) and entries[-1].get("role") == "assistant")
    entries[end:end] = map(_call, unplaced.values())
    return entries


def _bare_exchange(result: Row) -> list[Row]:
    said = {"user": result["input"], "assistant": result["output"]}
    blank = dict.fromkeys(("agent", "name", "arguments"))
    return [{**blank, "role": role, "content": text} for role, text in said.items() if text is not None]


class _Function(msgspec.Struct):
    name: str
    arguments: Any = None


class _Request(msgspec.Struct):
    function: _Function
    id: str | None = None


def _requests(message: Row) -> list[Row]:
    asked = {"agent": message["agent"], "name": None, "tool_call_id": None, "arguments": message["arguments"]}
    try:
        requests = msgspec.json.decode(message["arguments"] or "[]", type=list[_Request])
    except (msgspec.DecodeError, RecursionError):  # An agent's own messages can hold anything.
        return [asked]
    return [
        asked
        | {"name": each.function.name, "tool_call_id": each.id, "arguments": _text(each.function.arguments)}
        for each in requests
    ]


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else encode(value).decode()


def _call(row: Row) -> Row:
    call = {key: row.get(key) for key in ("name", "agent", "error")}
    texts = {key: _indented(row.get(key)) for key in ("arguments", "content")}
    timing = {} if row.get("latency_s") is None else worded({"latency_s": row["latency_s"]})
    return {"kind": "tool_call", **call, **texts, **timing}


def _indented(text: str | None) -> str | None:
    """JSON is laid out for reading, with its values as they were written. Other text is left alone."""
    try:
        return text and msgspec.json.format(text)
    except (msgspec.DecodeError, RecursionError):
        return text
