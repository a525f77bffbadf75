"""Gemini's generateContent. A script sees `model`, `messages` and `tools` in the chat form."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalmill.standin.exchange import Json, Request, from_json, to_json
from evalmill.standin.formats import Completion, WireFormat, data, signature
from evalmill.standin.quota import Bucket

THOUGHT_SIGNATURE = signature("thought")
_FINISH_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
_PIECE = 12


class Gemini(WireFormat):
    """Both endpoints, streamed and not. A call whose arguments are not JSON ends as a malformed one."""

    name = provider = "gemini"

    def as_chat(self, request: Request) -> Request:
        body = request.body
        model, _, action = request.path.rpartition("/")[2].rpartition(":")
        config, system = field(body, "generationConfig") or {}, field(body, "systemInstruction")
        contents = [*([system | {"role": "system"}] if system else []), *body.get("contents", ())]
        declared = [
            each for tool in body.get("tools") or () for each in field(tool, "functionDeclarations") or ()
        ]
        schema = field(config, "responseJsonSchema") or field(config, "responseSchema")
        forced = field(
            field(field(body, "toolConfig") or {}, "functionCallingConfig") or {}, "allowedFunctionNames"
        )
        chat = {
            "model": model,
            "messages": [message for content in contents for message in _as_messages(content)],
            "stream": action == "streamGenerateContent",
            "tools": [{"type": "function", "function": function} for function in declared],
            "tool_choice": forced and {"name": forced[0]},
            "response_format": schema and {"type": "json_schema", "json_schema": {"schema": schema}},
            "max_tokens": field(config, "maxOutputTokens"),
            "logprobs": field(config, "responseLogprobs"),
            "top_logprobs": config.get("logprobs"),
        }
        return replace(request, body=body | {name: value for name, value in chat.items() if value})

    def price(self, body: Json, tokens_in: int, cached: int) -> int:
        return tokens_in

    def limit_headers(self, kind: str, bucket: Bucket) -> dict[str, object]:
        return {}

    def reply(self, body: Json, completion: Completion) -> Json:
        reason = _FINISH_REASONS.get(completion.finish_reason, completion.finish_reason)
        candidate: Json = {"index": 0, "finishReason": reason}
        try:
            candidate["content"] = {"role": "model", "parts": _parts(body, completion.message)}
        except ValueError:
            candidate |= {
                "finishReason": "MALFORMED_FUNCTION_CALL",
                "finishMessage": "Malformed function call",
            }
        if logprobs := completion.logprobs:
            candidate["logprobsResult"] = {
                "chosenCandidates": [*map(_logprob, logprobs)],
                "topCandidates": [
                    {"candidates": [*map(_logprob, each["top_logprobs"])]} for each in logprobs
                ],
            }
        reply = {
            "candidates": [candidate],
            "modelVersion": body["model"],
            "responseId": f"standin{completion.number}",
        }
        return reply | {"usageMetadata": _usage(completion.usage)} if completion.usage else reply

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        [candidate] = reply["candidates"]
        parts = [piece for part in candidate.get("content", {}).get("parts", ()) for piece in _pieces(part)]
        prompt = reply.get("usageMetadata", {}).get("promptTokenCount")
        so_far = {"usageMetadata": {"promptTokenCount": prompt, "totalTokenCount": prompt}} if prompt else {}
        for part in parts[:-1]:
            yield data(
                reply | so_far | {"candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}}]}
            )
        last = {"content": {"role": "model", "parts": parts[-1:]}} if parts else {}
        yield data(reply | {"candidates": [candidate | last]})

    def error_event(self, reply: Json, message: str, sent: int) -> str:
        return data({"error": {"code": 503, "message": message, "status": "UNAVAILABLE"}})


def field(fields: Json, name: str) -> Any:
    """A field by its name in camel case. Google takes snake case too."""
    return fields.get(
        name, fields.get("".join(f"_{each.lower()}" if each.isupper() else each for each in name))
    )


def _as_messages(content: Json) -> Iterator[Json]:
    parts, calls = content.get("parts", ()), []
    for part in parts:
        if result := field(part, "functionResponse"):
            given = result["response"]
            text = given["content"] if isinstance(given.get("content"), str) else to_json(given)
            yield {"role": "tool", "tool_call_id": result.get("id", result["name"]), "content": text}
        elif call := field(part, "functionCall"):
            function = {"name": call["name"], "arguments": to_json(call.get("args", {}))}
            calls.append({"id": call.get("id", call["name"]), "type": "function", "function": function})
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    if content.get("role") == "model":
        yield {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    elif not all(field(part, "functionResponse") for part in parts):
        yield {"role": content.get("role", "user"), "content": text}


def _parts(body: Json, message: Json) -> list[Json]:
    texts: list[Json] = [{"text": message["content"]}] if message["content"] else []
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls: list[Json] = [
        {"functionCall": {"name": function["name"], "args": from_json(function["arguments"])}}
        for function in functions
    ]
    if thought := message.get("reasoning_content"):
        for part in (calls or texts)[:1]:
            part["thoughtSignature"] = THOUGHT_SIGNATURE
        if field(field(field(body, "generationConfig") or {}, "thinkingConfig") or {}, "includeThoughts"):
            texts.insert(0, {"text": thought, "thought": True})
    return texts + calls


def _pieces(part: Json) -> Iterator[Json]:
    """Text in pieces, of which the last has the signature. A call is sent whole."""
    text = part.get("text", "")
    starts = range(0, len(text), _PIECE)
    for start in starts[:-1]:
        yield {"text": text[start : start + _PIECE]} | ({"thought": True} if part.get("thought") else {})
    yield part | {"text": text[starts[-1] :]} if text else part


def _logprob(entry: Json) -> Json:
    return {"token": entry["token"], "logProbability": entry["logprob"]}


def _usage(usage: Json) -> Json:
    """Usage in Gemini's form, which counts thoughts apart from the output and leaves out what is 0."""
    thoughts = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
    counts = {
        "promptTokenCount": usage["prompt_tokens"],
        "cachedContentTokenCount": usage.get("prompt_tokens_details", {}).get("cached_tokens"),
        "candidatesTokenCount": usage.get("completion_tokens", 0) - thoughts,
        "thoughtsTokenCount": thoughts,
        "totalTokenCount": usage["total_tokens"],
    }
    return {name: count for name, count in counts.items() if count}
