"""A request in OpenAI's chat form, as one of its Responses API."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalmill._util.jsonio import dumps
from evalmill.records import Message, text_of

Json = dict[str, Any]

CHAT_ONLY = (
    *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "modalities"),
    *("prediction", "presence_penalty", "seed", "stop"),
)
"""The parameters of chat completions that the Responses API has no word for."""
MESSAGE_KEYS = ("reasoning_items", "phase")
"""What a reply of the Responses API adds to a message, and chat completions refuse."""
_RENAMED = {"max_tokens": "max_output_tokens", "max_completion_tokens": "max_output_tokens"}


def as_response_request(request: Json, reasons: bool) -> Json:
    """The request, which leaves nothing stored at the provider. `reasons` is whether the model may reason."""
    body = {_RENAMED.get(name, name): value for name, value in request.items() if value is not None}
    for name in ("n", "stream", "stream_options", *CHAT_ONLY):
        if name not in CHAT_ONLY or (not body.get(name) and name != "seed"):  # It asks for nothing.
            body.pop(name, None)
    body["input"] = input_items(body.pop("messages"))
    tools = [function_tool(tool) if _is_function(tool) else _flat(tool) for tool in body.pop("tools", ())]
    if (search := body.pop("web_search_options", None)) is not None:
        place = {"user_location": _flat(search["user_location"])} if search.get("user_location") else {}
        tools.append({"type": "web_search", **search, **place})
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = choice = _flat(choice)
        if "tools" in choice:
            choice["tools"] = [*map(_flat, choice["tools"])]
    text, reasoning = {**body.pop("text", {})}, {**body.pop("reasoning", {})}
    if form := body.pop("response_format", None):
        text["format"] = _flat(form)
    if verbosity := body.pop("verbosity", None):
        text["verbosity"] = verbosity
    if effort := body.pop("reasoning_effort", None):
        reasoning |= effort if isinstance(effort, dict) else {"effort": effort}
    include = [*body.pop("include", ())]
    if body.pop("logprobs", None):
        include.append("message.output_text.logprobs")
    if not body.setdefault("store", False) and reasons:
        include.append("reasoning.encrypted_content")
    given = {"tools": tools, "text": text, "reasoning": reasoning, "include": [*dict.fromkeys(include)]}
    return body | {name: value for name, value in given.items() if value}


def input_items(messages: Iterable[Message]) -> list[Json]:
    return [item for message in messages for item in _items(message)]


def function_tool(tool: Json) -> Json:
    """A function's definition, given in the form of chat completions, of Anthropic or of this API."""
    function: Json = {**tool, **(tool["function"] if isinstance(tool.get("function"), dict) else {})}
    schema = function.get("parameters") or function.get("input_schema")
    return {
        "type": "function",
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": schema or {"type": "object", "properties": {}},
        "strict": bool(function.get("strict")),  # Unlike the older APIs, this one is strict unless told.
    }


def _is_function(tool: Json) -> bool:
    return bool(tool.get("type", "function") == "function")


def _flat(given: Json) -> Json:
    """Chat completions nest an object's fields under the name of its type, and this API does not."""
    nested = given.get(kind := given.get("type", ""))
    return {"type": kind, **nested} if isinstance(nested, dict) else {**given}


def _items(message: Message) -> Iterator[Json]:
    role = message.get("role")
    if role is None:  # It is an item already.
        yield message
    elif role == "assistant":
        yield from _output_items(message)
    elif role == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message.get("tool_call_id"),
            "output": _content(message),
        }
    else:
        yield {"role": role, "content": _content(message)}


def _output_items(message: Message) -> Iterator[Json]:
    """What the model said, with each piece of its reasoning back in the place where it came."""
    calls = message.get("tool_calls") or ()
    reasoning: dict[Any, list[Json]] = {None: [], **{call.get("id"): [] for call in calls}}
    for item in message.get("reasoning_items") or ():
        item = {**item}
        reasoning.get(item.pop("before", None), reasoning[None]).append(item)
    yield from reasoning.pop(None)
    if (text := text_of(message) or message.get("refusal") or "") or not calls:
        phase = {"phase": message["phase"]} if message.get("phase") else {}
        yield {"type": "message", "role": "assistant", "content": text, **phase}
    for call in calls:
        yield from reasoning.pop(call.get("id"), ())
        name, given = call["function"]["name"], call["function"].get("arguments") or "{}"
        arguments = given if isinstance(given, str) else dumps(given).decode()
        yield {"type": "function_call", "call_id": call.get("id"), "name": name, "arguments": arguments}


def _content(message: Message) -> str | list[Json]:
    content = message.get("content") or ""
    return content if isinstance(content, str) else [*map(_part, content)]


def _part(given: str | Json) -> Json:
    part: Json = {"type": "text", "text": given} if isinstance(given, str) else {**given}
    part.pop("cache_control", None)
    match part.get("type"):
        case "text":
            return part | {"type": "input_text"}
        case "image_url":
            image = part["image_url"] if isinstance(part["image_url"], dict) else {"url": part["image_url"]}
            detail = image.get("detail") or "auto"
            return part | {"type": "input_image", "image_url": image["url"], "detail": detail}
        case "file":
            file = part.pop("file")
            return {**part, **file, "type": "input_file"}
    return part
