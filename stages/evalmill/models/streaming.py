"""Renders a whole chat completion as OpenAI's stream, for clients that ask for one."""

from collections.abc import Iterator
from typing import Any

from evalmill._util.jsonio import dumps


def completion_events(completion: dict[str, Any]) -> Iterator[str]:
    """Server-sent events: the whole message, then the finish reason with the usage, then the end mark."""
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    chunk = {**completion, "object": "chat.completion.chunk"}
    for fields in (
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}], "usage": None},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ):
        yield f"data: {dumps(chunk | fields).decode()}\n\n"
    yield "data: [DONE]\n\n"
