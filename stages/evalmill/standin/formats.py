"""The wire formats. Each renders an assistant message that is given in OpenAI's chat form.

Beside its usual keys the message may hold `finish_reason` and `usage`.
"""

import time
from collections.abc import Iterator

from evalmill.models.streaming import completion_events
from evalmill.standin.exchange import Json, from_json, to_json
from evalmill.standin.quota import Bucket

STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}


class OpenAIChat:
    """How OpenAI's chat API prices requests, reports its limits and renders replies."""

    def price(self, body: Json, tokens_in: int) -> int:
        """Tokens that the request takes from the quota."""
        return max(tokens_in, int(body.get("max_completion_tokens") or body.get("max_tokens") or 0))

    def limit_headers(self, kind: str, bucket: Bucket) -> dict[str, object]:
        report = bucket.report(lambda left: f"{left:.3f}s" if left >= 1 else f"{int(left * 1000)}ms")
        return {f"x-ratelimit-{name}-{kind}": value for name, value in report.items()}

    def reply(self, number: int, model: str, message: Json, tokens_in: int) -> Json:
        sent = {"role": "assistant", "content": None, **message}
        sent.pop("finish_reason", None)
        sent.pop("usage", None)
        if message.get("tool_calls"):
            sent["tool_calls"] = _calls(number, message)
        return {
            "id": f"chatcmpl-standin-{number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": sent, "finish_reason": _finish_reason(message)}],
            "usage": _usage(message, tokens_in),
        }

    def events(self, reply: Json) -> Iterator[str]:
        return completion_events(reply)


class AnthropicMessages:
    """How Anthropic's Messages API prices requests, reports its limits and renders replies."""

    def price(self, body: Json, tokens_in: int) -> int:
        return tokens_in

    def limit_headers(self, kind: str, bucket: Bucket) -> dict[str, object]:
        report = bucket.report(lambda left: timestamp(time.time() + left + 1))
        return {f"anthropic-ratelimit-{kind}-{name}": value for name, value in report.items()}

    def reply(self, number: int, model: str, message: Json, tokens_in: int) -> Json:
        reason = "refusal" if message.get("refusal") else _finish_reason(message)
        return {
            "id": f"msg_standin_{number}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": list(self._blocks(number, message)),
            "stop_reason": STOP_REASONS.get(reason, reason),
            "stop_sequence": None,
            "usage": self._translate(_usage(message, tokens_in)),
        }

    def events(self, reply: Json) -> Iterator[str]:
        yield event("message_start", message={**reply, "content": [], "stop_reason": None})
        for index, block in enumerate(reply["content"]):
            start, delta = self._split(block)
            yield event("content_block_start", index=index, content_block=start)
            if delta:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield event("message_delta", delta=ending, usage=reply["usage"])
        yield event("message_stop")

    def _split(self, block: Json) -> tuple[Json, Json | None]:
        if block["type"] == "text":
            return {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        if block["type"] == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": to_json(block["input"])}
            return {**block, "input": {}}, delta
        return block, None

    def _blocks(self, number: int, message: Json) -> Iterator[Json]:
        if thought := message.get("reasoning_content"):
            yield {"type": "thinking", "thinking": thought, "signature": "stand-in"}
        if content := message.get("content") or message.get("refusal"):
            yield from [{"type": "text", "text": content}] if isinstance(content, str) else content
        for call in _calls(number, message):
            name, arguments = call["function"]["name"], from_json(call["function"]["arguments"])
            yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}

    def _translate(self, usage: Json | None) -> Json | None:
        """Usage in Anthropic's form, which counts cached tokens apart from the input."""
        if not usage or "prompt_tokens" not in usage:
            return usage
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "output_tokens": usage.get("completion_tokens", 0),
            "cache_read_input_tokens": cached,
        }


WireFormat = OpenAIChat | AnthropicMessages


def event(kind: str, /, **fields: object) -> str:
    """A named server-sent event."""
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _calls(number: int, message: Json) -> list[Json]:
    """Tool calls in full. A script may give just {"name", "arguments"}, with the arguments as a dict."""
    calls = []
    for index, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        identity = {"id": call.get("id", f"call_{number}_{index}"), "type": "function"}
        calls.append({**identity, "function": {"name": function["name"], "arguments": text}})
    return calls


def _finish_reason(message: Json) -> str:
    reason: str = message.get("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
    return reason


def _usage(message: Json, tokens_in: int) -> Json | None:
    tokens_out = len(message.get("content") or "") // 4 + 1
    usage: Json | None = message.get("usage", {"prompt_tokens": tokens_in, "completion_tokens": tokens_out})
    if usage and "prompt_tokens" in usage:
        return {"total_tokens": usage["prompt_tokens"] + usage.get("completion_tokens", 0), **usage}
    return usage
