"""Reading what a Python agent returns."""

import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any

from evalmill._util.jsonio import encode, loads_exact, well_formed
from evalmill._util.threads import in_thread
from evalmill.errors import AgentFault, Fault
from evalmill.models.replies import FINISH
from evalmill.records import Reply, Trace, text_of


async def answer_in(value: Any) -> str | Trace:
    if inspect.isawaitable(value):
        return await answer_in(await value)
    if isinstance(value, AsyncIterator):
        return _joined([piece async for piece in value])
    if isinstance(value, Iterator):
        return _joined(await in_thread(lambda: list(value)))
    if isinstance(value, Trace):
        return value
    if value is None:
        raise AgentFault("no_output", "The agent returned None.")
    if isinstance(value, Reply | str):
        return value.text if isinstance(value, Reply) else well_formed(value)
    if all(getattr(type(value), name) is getattr(object, name) for name in ("__str__", "__repr__")):
        raise _unreadable(value)
    if isinstance(text := getattr(value, "output_text", None), str) and text:  # OpenAI's Responses
        return well_formed(text)
    written = encode(value)
    return _said_in(loads_exact(written)) or written.decode()


def _said_in(data: Any) -> Trace | None:
    """The text of a provider's or a framework's reply, or else its ids and token counts would be graded."""
    match data:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            why = "content_filter" if message.get("refusal") else choice.get("finish_reason")
        case {"role": "assistant", "content": _} | {"type": "ai", "content": _}:
            message, about = data, data.get("response_metadata") or data
            why = about.get("finish_reason") or about.get("stop_reason")
        case _:
            return None
    match message.get("content"):
        case list(parts) if not all(isinstance(part, str | dict) for part in parts):
            return None
        case str() | list() | None if not (message.get("tool_calls") or why == "tool_use"):
            return Trace(text_of(message), finish_reason=FINISH.get(str(why).lower()))
    return None


def _joined(pieces: list[Any]) -> str:
    """A streamed answer."""
    for piece in pieces:
        if not isinstance(piece, str):
            raise _unreadable(piece)
    return well_formed("".join(pieces))


def _unreadable(value: Any) -> Fault:
    return Fault(
        "bad_output", f"The agent gave a {type(value).__name__}. Return or yield text, or return JSON data."
    )
