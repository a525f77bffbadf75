"""What the wire formats share. Each renders an assistant message that is given in OpenAI's chat form."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from evalmill.standin.exchange import Json, Request, to_json
from evalmill.standin.quota import Bucket

_BESIDE_THE_MESSAGE = ("finish_reason", "usage", "logprobs", "service_tier")


class Completion(NamedTuple):
    """An answer, before it is put in a wire format."""

    number: int
    message: Json
    finish_reason: str
    usage: Json | None
    logprobs: list[Json] | None
    tier: str | None


class WireFormat(ABC):
    """How an API takes requests, charges its quota and renders replies."""

    name: str
    provider = "openai"

    def as_chat(self, request: Request) -> Request:
        """The request with `model` and `messages` in its body, as scripts see it."""
        return request

    def price(self, body: Json, tokens_in: int, cached: int) -> int:
        """Tokens that the request takes from the quota."""
        return max(tokens_in, output_cap(body))

    def limit_headers(self, kind: str, bucket: Bucket) -> dict[str, object]:
        report = bucket.report(lambda left: f"{left:.3f}s" if left >= 1 else f"{int(left * 1000)}ms")
        return {f"x-ratelimit-{name}-{kind}": value for name, value in report.items()}

    @abstractmethod
    def reply(self, body: Json, completion: Completion) -> Json: ...

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        """The reply as server-sent events."""
        yield data(reply)

    def error_event(self, reply: Json, message: str, sent: int) -> str:
        """The event that ends a stream which fails after `sent` events."""
        return data({"error": {"message": message, "type": "server_error", "param": None, "code": None}})


def completion_of(number: int, body: Json, message: Json, usage: Json) -> Completion:
    """A script's message in full. Its own finish reason, usage, log-probabilities and tier come first."""
    sent = {"role": "assistant", "content": None, **message}
    for name in _BESIDE_THE_MESSAGE:
        sent.pop(name, None)
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [_call(f"call_{number}_{index}", call) for index, call in enumerate(calls)]
    used = message.get("usage", usage)
    if used and "prompt_tokens" in used:
        used = {"total_tokens": used["prompt_tokens"] + used.get("completion_tokens", 0), **used}
    logprobs = None
    if body.get("logprobs") and isinstance(sent["content"], str):
        logprobs = message.get("logprobs", _logprobs(sent["content"], body.get("top_logprobs") or 0))
    tier = message.get("service_tier") or body.get("service_tier") or body.get("speed")
    reason = message.get("finish_reason", "tool_calls" if calls else "stop")
    return Completion(number, sent, reason, used, logprobs, "default" if tier == "auto" else tier)


def output_cap(body: Json) -> int:
    return int(
        body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens") or 0
    )


def pieces(text: str) -> list[str]:
    """The text's tokens, of four characters each."""
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def signature(thought: str) -> str:
    """What vouches for reasoning that comes back."""
    return sha256(ascii(thought).encode()).hexdigest()[:32]


def data(fields: Any) -> str:
    return f"data: {to_json(fields)}\n\n"


def event(kind: str, /, **fields: object) -> str:
    """A named server-sent event."""
    return f"event: {kind}\n{data({'type': kind, **fields})}"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _call(name: str, call: Json) -> Json:
    """A tool call in full. A script may give just {"name", "arguments"}, with the arguments as a dict."""
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return {
        "id": call.get("id", name),
        "type": "function",
        "function": {"name": function["name"], "arguments": text},
    }


def _logprobs(text: str, top: int) -> list[Json]:
    """Each token is the likeliest, and each alternative has half of the probability that is left."""

    def entry(token: str, chance: float) -> Json:
        return {"token": token, "logprob": math.log(chance), "bytes": [*token.encode(errors="replace")]}

    entries = []
    for token in pieces(text):
        chance = 0.6 + zlib.crc32(token.encode(errors="replace")) % 390 / 1000
        others = [entry(f"alt{rank}", (1 - chance) / 2**rank) for rank in range(1, top)]
        entries.append(entry(token, chance) | {"top_logprobs": [entry(token, chance), *others][:top]})
    return entries
