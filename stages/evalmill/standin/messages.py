"""Anthropic's Messages API."""

import time
from collections.abc import Iterator

from evalmill.standin.exchange import Json, from_json, to_json
from evalmill.standin.formats import Completion, WireFormat, event, pieces, signature, timestamp
from evalmill.standin.quota import Bucket

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}


class AnthropicMessages(WireFormat):
    """The messages endpoint. `token_limit` is the name under which its headers report the quota of input."""

    name, provider = "messages", "anthropic"

    def __init__(self, token_limit: str = "tokens") -> None:
        self._token_limit = token_limit

    def price(self, body: Json, tokens_in: int, cached: int) -> int:
        return tokens_in - cached

    def limit_headers(self, kind: str, bucket: Bucket) -> dict[str, object]:
        report = bucket.report(lambda left: timestamp(time.time() + left + 1))
        kind = self._token_limit if kind == "tokens" else kind
        return {f"anthropic-ratelimit-{kind}-{name}": value for name, value in report.items()}

    def reply(self, body: Json, completion: Completion) -> Json:
        reason = "refusal" if completion.message.get("refusal") else completion.finish_reason
        usage = _usage(completion.usage)
        return {
            "id": f"msg_standin_{completion.number}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": [*_blocks(completion.message)],
            "stop_reason": _STOP_REASONS.get(reason, reason),
            "stop_sequence": None,
            "usage": usage | {"speed": "fast"} if usage and completion.tier == "fast" else usage,
        }

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        usage = reply["usage"]
        so_far = usage and {name: usage[name] for name in usage if "output" not in name} | {
            "output_tokens": 1
        }
        yield event("message_start", message={**reply, "content": [], "stop_reason": None, "usage": so_far})
        yield event("ping")
        for index, block in enumerate(reply["content"]):
            start, deltas = _split(block)
            yield event("content_block_start", index=index, content_block=block | start)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        apart = ("cache_creation", "service_tier", "speed")
        totals = usage and {name: count for name, count in usage.items() if name not in apart}
        yield event("message_delta", delta=ending, usage=totals)
        yield event("message_stop")

    def error_event(self, reply: Json, message: str, sent: int) -> str:
        return event("error", error={"type": "overloaded_error", "message": message})


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when the block starts, and the deltas that fill them."""

    def deltas(kind: str, name: str, text: str) -> list[Json]:
        return [{"type": f"{kind}_delta", name: piece} for piece in pieces(text)]

    match block["type"]:
        case "text":
            return {"text": ""}, deltas("text", "text", block["text"])
        case "thinking":
            signed = {"type": "signature_delta", "signature": block.get("signature", "")}
            return {"thinking": "", "signature": ""}, [
                *deltas("thinking", "thinking", block["thinking"]),
                signed,
            ]
        case "tool_use":
            opening = {"type": "input_json_delta", "partial_json": ""}
            arguments = to_json(block["input"]) if block["input"] else ""
            return {"input": {}}, [opening, *deltas("input_json", "partial_json", arguments)]
    return {}, []


def _blocks(message: Json) -> Iterator[Json]:
    if thought := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thought, "signature": signature(thought)}
    if content := message.get("content") or message.get("refusal"):
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], from_json(call["function"]["arguments"])
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _usage(usage: Json | None) -> Json | None:
    """Usage in Anthropic's form, which counts cached tokens apart from the input."""
    if not usage or "prompt_tokens" not in usage:
        return usage
    details = usage.get("prompt_tokens_details") or {}
    read, written = details.get("cached_tokens", 0), details.get("cache_write_tokens", 0)
    long = details.get("cache_write_1h_tokens", 0)
    translated = {
        "input_tokens": usage["prompt_tokens"] - read - written,
        "output_tokens": usage.get("completion_tokens", 0),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long},
    }
    if thinking := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        translated["output_tokens_details"] = {"thinking_tokens": thinking}
    return translated
