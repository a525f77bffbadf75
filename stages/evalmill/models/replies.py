"""Reads a chat completion in OpenAI's form, whichever transport brought it."""

from collections.abc import Iterable
from typing import Any

from evalmill._util.jsonio import encode
from evalmill.cost.prices import Price
from evalmill.errors import TaskError
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.faults import TransientError, excerpt, sort_status
from evalmill.records import Message, Reply, Usage, text_of

FINISH = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), "content_filter"),
}
BROKEN = ("error", "abort", "network_error", "insufficient_system_resource", "schema_enforcement_failed")
# Reasoning is kept, since some providers want it sent back with a tool's result.
_KEPT = ("tool_calls", "refusal", "reasoning_content", "thinking_blocks", "reasoning_details")
_UNKNOWN = Usage()
_MAX_TOKENS = 2**31 - 1


def decode(body: bytes, secrets: Iterable[str]) -> Any:
    """A reply's JSON. Raises a TransientError if it has none."""
    data = decoded(body)
    if data is NOT_JSON and (data := decoded(text := body.decode(errors="replace"))) is NOT_JSON:
        raise TransientError("bad_reply", f"The reply is not JSON, {OR_TOO_DEEP}: {excerpt(text, secrets)}")
    return data


def read_choice(data: Any, secrets: Iterable[str]) -> tuple[Message, str | None]:
    """The reply's message and its finish reason."""
    try:
        choice = data["choices"][0]
        given, reason = choice["message"], choice.get("finish_reason")
        content = given.get("content")
        message = {"role": "assistant", "content": content}
        if content is not None and type(content) is not str:
            message["content"] = text_of(given)
        for key in _KEPT:
            if given.get(key):
                message[key] = given[key]
        reason = reason.lower() if reason else None
    except (LookupError, TypeError, AttributeError):
        raise _no_answer(data, secrets) from None
    if reason in BROKEN or choice.get("error"):
        shown = excerpt(encode(choice).decode(), secrets)
        raise TransientError("provider_error", f"The provider broke off its reply: {shown}")
    if "refusal" in message:
        return message, "content_filter"
    reason = FINISH.get(reason or "", reason)
    return message, "tool_calls" if "tool_calls" in message and reason in ("stop", None) else reason


def read_completion(data: Any, usage: Usage, cap: int | None, secrets: Iterable[str]) -> Reply:
    """The reply in a chat completion, whose request allowed `cap` output tokens."""
    message, reason = read_choice(data, secrets)
    if not message["content"] and reason in ("stop", None) and cap and (usage.output_tokens or 0) >= cap:
        reason = "length"  # Reasoning used up the cap, and the server called that a stop.
    name = data.get("model")
    return Reply(message, reason, usage, served_model=name if name and isinstance(name, str) else None)


def _no_answer(data: Any, secrets: Iterable[str]) -> TaskError:
    """The error for a reply with no message. Gateways put their upstream's status inside an HTTP 200."""
    text = encode(data).decode()
    error = data.get("error") if isinstance(data, dict) else None
    if not error:
        return TransientError("bad_reply", f"The reply holds no answer: {excerpt(text, secrets)}")
    code = error.get("code") if isinstance(error, dict) else None
    if isinstance(code, int) and 400 <= code < 600:
        return sort_status(code, text, secrets=secrets)
    return TransientError("provider_error", f"An error under HTTP 200: {excerpt(text, secrets)}")


def read_usage(data: Any, price: Price | None) -> Usage:
    """The reply's token counts and cost; all unknown if the counts are missing or impossible."""
    try:
        usage = data["usage"]
        tokens_in, tokens_out = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        prompt = usage.get("prompt_tokens_details") or {}
        cached = int(prompt.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0)
        written = int(prompt.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0)
        reasoning = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        if reasoning and usage.get("total_tokens") == tokens_in + tokens_out + reasoning:
            tokens_out += reasoning  # some servers count it beside the output, not within
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return _UNKNOWN
    counts = (tokens_in, tokens_out, cached, written, reasoning)
    # No prompt is free of tokens: zeros stand for a server that did not count.
    if not (tokens_in or tokens_out) or min(counts) < 0 or max(counts) > _MAX_TOKENS:
        return _UNKNOWN
    cost = price.cost(*counts) if price else None
    return Usage(tokens_in, tokens_out, cached, reasoning, written, cost)
