"""OpenAI's Responses API. A script sees `messages` in the chat form, and answers as it does for a chat."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace

from evalmill.standin.connection import Send
from evalmill.standin.exchange import Json, Request, Response, error
from evalmill.standin.formats import OpenAIChat, event

_THREADS_KEPT = 10_000
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class OpenAIResponses(OpenAIChat):
    """The Responses endpoint. A script's message may hold `items`, such as a hosted tool's call, to go first."""

    def __init__(self, chat: Callable[["OpenAIResponses", Request, Send], None]) -> None:
        self._chat = chat
        self._threads: OrderedDict[str, list[Json]] = OrderedDict()
        self._conversation: list[Json] = []

    def __call__(self, request: Request, send: Send) -> None:
        body = request.body
        previous, given = body.get("previous_response_id"), body.get("input", [])
        if previous and previous not in self._threads:
            message = f"Previous response with id '{previous}' not found."
            send(error(400, "previous_response_not_found", message))
            return
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._conversation = [*self._threads.get(previous or "", ()), *filter(None, map(_as_message, items))]
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []

        def sent(response: Response) -> None:
            if body.get("store") is False and isinstance(response.body, dict):
                self._threads.pop(response.body.get("id", ""), None)
            send(response)

        self._chat(self, replace(request, body=body | {"messages": [*system, *self._conversation]}), sent)

    def price(self, body: Json, tokens_in: int) -> int:
        return max(tokens_in, int(body.get("max_output_tokens") or 0))

    def reply(self, number: int, model: str, message: Json, tokens_in: int) -> Json:
        completion = super().reply(number, model, message, tokens_in)
        [choice] = completion["choices"]
        output, reason = [*_as_items(choice["message"], number)], _INCOMPLETE.get(choice["finish_reason"])
        name = f"resp_standin_{number}"
        self._threads[name] = [*self._conversation, *filter(None, map(_as_message, output))]
        if len(self._threads) > _THREADS_KEPT:
            self._threads.popitem(last=False)
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if reason else "completed",
            "error": None,
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": completion["usage"] and _usage(completion["usage"]),
        }

    def events(self, reply: Json) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_events(reply)):
            yield event(f"response.{kind}", **fields, sequence_number=number)


def _events(reply: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": reply | {"status": "in_progress", "output": []}}
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item.get("id")}
        yield "output_item.added", {"item": item | ({"content": []} if "content" in item else {}), **at}
        for part in (part for part in item.get("content", ()) if "text" in part):
            yield "content_part.added", {"content_index": 0, "part": part | {"text": ""}, **at}
            yield "output_text.delta", {"content_index": 0, "delta": part["text"], "logprobs": [], **at}
        yield "output_item.done", {"item": item, **at}
    yield reply["status"], {"response": reply}


def _as_message(item: Json) -> Json | None:
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    if item.get("type") == "function_call":
        call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"role": item["role"], "content": item["content"]} if "role" in item else None


def _as_items(message: Json, number: int) -> Iterator[Json]:
    yield from message.get("items", ())
    if message.get("refusal") or message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        part = {"type": "refusal", "refusal": message["refusal"]} if message.get("refusal") else text
        yield {
            "type": "message",
            "id": f"msg_{number}",
            "role": "assistant",
            "status": "completed",
            "content": [part],
        }
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage.get("completion_tokens", 0),
        "total_tokens": usage["total_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}
        | usage.get("prompt_tokens_details", {}),
        "output_tokens_details": {"reasoning_tokens": 0} | usage.get("completion_tokens_details", {}),
    }
