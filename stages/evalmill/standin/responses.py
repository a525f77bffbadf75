"""OpenAI's Responses API. A script sees `messages` in the chat form, and answers as it does for a chat."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace

from evalmill.standin.exchange import Json, Refused, Request, error
from evalmill.standin.formats import Completion, WireFormat, event, pieces, signature

_THREADS_KEPT = 10_000
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}

_Events = Iterator[tuple[str, Json]]


class OpenAIResponses(WireFormat):
    """The Responses endpoint. A script's message may hold `items`, such as a hosted tool's call, to go first."""

    name = "responses"

    def __init__(self) -> None:
        self._threads: OrderedDict[str, list[Json]] = OrderedDict()

    def as_chat(self, request: Request) -> Request:
        body = request.body
        previous = body.get("previous_response_id")
        if previous and previous not in self._threads:
            message = f"Previous response with id '{previous}' not found."
            raise Refused(error(400, "previous_response_not_found", message))
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        messages = [
            *system,
            *self._threads.get(previous or "", ()),
            *filter(None, map(_as_message, items_in(body))),
        ]
        wanted = {"logprobs": True} if "message.output_text.logprobs" in (body.get("include") or ()) else {}
        return replace(request, body=body | wanted | {"messages": messages})

    def reply(self, body: Json, completion: Completion) -> Json:
        output, reason = [*_as_items(body, completion)], _INCOMPLETE.get(completion.finish_reason)
        name = f"resp_standin_{completion.number}"
        if body.get("store") is not False:
            conversation = body["messages"][bool(body.get("instructions")) :]
            self._threads[name] = [*conversation, *filter(None, map(_as_message, output))]
        if len(self._threads) > _THREADS_KEPT:
            self._threads.popitem(last=False)
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": body["model"],
            "status": "incomplete" if reason else "completed",
            "error": None,
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "parallel_tool_calls": True,
            "service_tier": completion.tier or "default",
            "tool_choice": "auto",
            "tools": [],
            "usage": completion.usage and _usage(completion.usage),
        }

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_events(reply)):
            yield event(f"response.{kind}", **fields, sequence_number=number)

    def error_event(self, reply: Json, message: str, sent: int) -> str:
        failed = {"status": "failed", "error": {"code": "server_error", "message": message}}
        return event("response.failed", response=_begun(reply) | failed, sequence_number=sent)


def items_in(body: Json) -> list[Json]:
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _begun(reply: Json) -> Json:
    return reply | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}


def _events(reply: Json) -> _Events:
    yield "created", {"response": _begun(reply)}
    yield "in_progress", {"response": _begun(reply)}
    for index, item in enumerate(reply["output"]):
        empty, inner = _IN_PIECES.get(item["type"], ({}, None))
        yield "output_item.added", {"item": item | empty, "output_index": index}
        for kind, fields in inner(item) if inner else ():
            yield kind, {"output_index": index, "item_id": item.get("id"), **fields}
        yield "output_item.done", {"item": item, "output_index": index}
    yield reply["status"], {"response": reply}


def _message_events(item: Json) -> _Events:
    for index, part in enumerate(item["content"]):
        at, kind, logprobs = {"content_index": index}, part["type"], part.get("logprobs", [])
        name = "refusal" if kind == "refusal" else "text"
        yield "content_part.added", {"part": part | {name: ""} | ({"logprobs": []} if logprobs else {}), **at}
        for place, piece in enumerate(pieces(part[name])):
            yield f"{kind}.delta", {"delta": piece, "logprobs": logprobs[place : place + 1], **at}
        yield f"{kind}.done", {name: part[name], "logprobs": logprobs, **at}
        yield "content_part.done", {"part": part, **at}


def _call_events(item: Json) -> _Events:
    for piece in pieces(item["arguments"]):
        yield "function_call_arguments.delta", {"delta": piece}
    yield "function_call_arguments.done", {"arguments": item["arguments"]}


def _summary_events(item: Json) -> _Events:
    for index, part in enumerate(item.get("summary", ())):
        at = {"summary_index": index}
        yield "reasoning_summary_part.added", {"part": part | {"text": ""}, **at}
        for piece in pieces(part["text"]):
            yield "reasoning_summary_text.delta", {"delta": piece, **at}
        yield "reasoning_summary_text.done", {"text": part["text"], **at}
        yield "reasoning_summary_part.done", {"part": part, **at}


_IN_PIECES: dict[str, tuple[Json, Callable[[Json], _Events]]] = {
    "message": ({"content": [], "status": "in_progress"}, _message_events),
    "function_call": ({"arguments": "", "status": "in_progress"}, _call_events),
    "reasoning": ({"summary": [], "encrypted_content": None}, _summary_events),
}
"""By an item's type, the fields that are empty when it is added, and the events that fill them."""


def _as_message(item: Json) -> Json | None:
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    if item.get("type") == "function_call":
        call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"role": item["role"], "content": item["content"]} if "role" in item else None


def _as_items(body: Json, completion: Completion) -> Iterator[Json]:
    message, number = completion.message, completion.number
    if thought := message.get("reasoning_content"):
        is_summarised = (body.get("reasoning") or {}).get("summary")
        summary = [{"type": "summary_text", "text": thought}] if is_summarised else []
        name = f"rs_{number}"
        yield {"type": "reasoning", "id": name, "summary": summary, "encrypted_content": signature(name)}
    yield from message.get("items", ())
    done = {"status": "completed"}
    if message.get("refusal") or message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        text["logprobs"] = completion.logprobs or []
        part = {"type": "refusal", "refusal": message["refusal"]} if message.get("refusal") else text
        yield {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part], **done}
    for call in message.get("tool_calls") or ():
        yield {
            "type": "function_call",
            "id": f"fc_{call['id']}",
            "call_id": call["id"],
            **call["function"],
            **done,
        }


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage.get("completion_tokens", 0),
        "total_tokens": usage["total_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}
        | usage.get("prompt_tokens_details", {}),
        "output_tokens_details": {"reasoning_tokens": 0} | usage.get("completion_tokens_details", {}),
    }
