"""Reads a chat completion in OpenAI's form, whichever transport brought it."""

import re
from collections.abc import Iterable
from typing import Any

from evalmill._util.jsonio import encode
from evalmill._util.redaction import redact
from evalmill.errors import TaskError
from evalmill.models.decoding import NOT_JSON, OR_TOO_DEEP, decoded
from evalmill.models.faults import TransientError, excerpt, malformed_call, sort_status
from evalmill.records import Message, Reply, Usage, text_of

FINISH = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), "content_filter"),
}
_BROKEN = re.compile(
    "error|exception|fail|abort|cancel|interrupt|disconnect|time.{0,2}out|deadline|overload|unavailable"
    "|insufficient|rate.?limit|malformed|missing|^other$",
    re.I,
)
# Reasoning is kept, since some providers want it sent back with a tool's result.
_KEPT = frozenset(
    {"tool_calls", "refusal", "phase"}
    | {"reasoning", "reasoning_content", "reasoning_details", "reasoning_items", "thinking_blocks"}
)
FIRST_TOKEN_S = "evalmill.first_token_s"
"""The key of a completion under which a transport hands on the seconds to a stream's first token."""
MAY_HIDE_CUT = "evalmill.may_hide_cut"
"""The key of a choice that is true if its finish reason would not tell of a cut at the cap."""
# What errors in a stream or a response are called, since they have no status of their own.
_STATUS_OF = {
    **dict.fromkeys(("rate_limit_exceeded", "rate_limit_error", "insufficient_quota", "slow_down"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 529),
}
_OWN_FAULT = "context_length|^invalid_|image|policy"
_UNKNOWN = Usage()
_MAX_TOKENS = 2**31 - 1


def decode(body: bytes, secrets: Iterable[str]) -> Any:
    """A reply's JSON. Raises a TransientError if it has none."""
    data = decoded(body)
    if data is NOT_JSON and (data := decoded(text := body.decode(errors="replace"))) is NOT_JSON:
        raise TransientError("bad_reply", f"The reply is not JSON, {OR_TOO_DEEP}: {excerpt(text, secrets)}")
    return data


def read_choice(data: Any, secrets: Iterable[str]) -> tuple[Message, str | None]:
    """The reply's message and its finish reason. Raises the fault that it stands for, if it is no answer."""
    try:
        choice = data["choices"][0]
        given, reason = choice["message"], choice.get("finish_reason")
        content = given.get("content")
        message = {"role": "assistant", "content": content}
        if content is not None and type(content) is not str:
            message["content"] = text_of(given)
        for key, value in given.items():
            if value and key in _KEPT:
                message[key] = value
        reason = reason.lower() if reason else None
    except (LookupError, TypeError, AttributeError):
        raise no_answer(data, secrets) from None
    if "error" in data and states_error(data):
        raise no_answer(data, secrets)
    is_plain = reason == "stop" and "native_finish_reason" not in choice and "error" not in choice
    if not is_plain and (
        is_broken(reason) or is_broken(choice.get("native_finish_reason")) or states_error(choice)
    ):
        shown = excerpt(encode(choice).decode(), secrets)
        raise TransientError("provider_error", f"The provider broke off its reply: {shown}")
    if "refusal" in message:
        return message, "content_filter"
    reason = FINISH.get(reason or "", reason)
    text = message["content"]
    # Some gateways put their upstream's failure where the answer belongs, as "[Error: 503 ...]".
    is_empty = len(message) == 2 and (not text or text.isspace() or (text[0] in "[E" and _is_failure(text)))
    if is_empty and reason != "content_filter" and not _has_worked(data, given):
        raise no_answer(data, secrets)
    return message, "tool_calls" if "tool_calls" in message and reason in ("stop", None) else reason


def _is_failure(text: str) -> bool:
    return bool(re.match(r"(?i)\[?error\b.{0,80}\b(429|5\d\d)\b", text))


def is_broken(reason: Any) -> bool:
    """Whether a finish reason says that the provider, and not the model, ended the reply."""
    return isinstance(reason, str) and reason not in FINISH and bool(_BROKEN.search(reason))


def states_error(part: dict[str, Any]) -> bool:
    error = part.get("error")
    return any(error.values()) if isinstance(error, dict) else bool(error)


def _has_worked(data: Any, message: dict[str, Any]) -> bool:
    """Whether a reply with no text shows that the model ran. Even its choice to say nothing takes a token."""
    other_output = ("function_call", "audio", "images")
    return bool(read_usage(data).output_tokens) or any(map(message.get, other_output))


def read_completion(data: Any, usage: Usage, cap: int | None, secrets: Iterable[str]) -> Reply:
    """The reply in a chat completion, whose request allowed `cap` output tokens."""
    message, reason = read_choice(data, secrets)
    if cap and (usage.output_tokens or 0) >= cap and reason in ("stop", "tool_calls", None):
        # Without content, reasoning used up the cap, and the server called that a stop.
        is_empty = not message["content"] and reason != "tool_calls"
        reason = "length" if is_empty or data["choices"][0].get(MAY_HIDE_CUT) else reason
    name = data.get("model")
    first_token_s, logprobs = data.get(FIRST_TOKEN_S), data["choices"][0].get("logprobs")
    return Reply(
        message,
        reason,
        usage,
        served_model=name if name and isinstance(name, str) else None,
        first_token_s=first_token_s if type(first_token_s) is float else None,
        logprobs=_read_logprobs(logprobs) if logprobs else None,
    )


def _read_logprobs(given: Any) -> list[dict[str, Any]] | None:
    """Each token's entry. None if they would spell out a secret, which could not be masked in pieces."""
    try:
        tokens: list[dict[str, Any]] = [{**token} for token in given["content"]]
        text = "".join(token["token"] for token in tokens)
    except (LookupError, TypeError):
        return None
    return tokens if tokens and redact(text) == text else None


def no_answer(data: Any, secrets: Iterable[str]) -> TaskError:
    if isinstance(data, dict) and states_error(data):
        return stated_fault(data, secrets)
    return TransientError(
        "bad_reply", f"The reply holds no answer: {excerpt(encode(data).decode(), secrets)}"
    )


def stated_fault(data: dict[str, Any], secrets: Iterable[str]) -> TaskError:
    """The fault for an `error` under HTTP 200, where gateways and streams put what a status would have said."""
    text, error = encode(data).decode(), data["error"]
    if fault := malformed_call(text, secrets):
        return fault
    for code in (error.get("code"), error.get("type")) if isinstance(error, dict) else ():
        if isinstance(code, str):
            code = _STATUS_OF.get(code, 400 if re.search(_OWN_FAULT, code) else None)
        if isinstance(code, int) and 400 <= code < 600:
            return sort_status(code, text, secrets=secrets)
    return TransientError("provider_error", f"An error under HTTP 200: {excerpt(text, secrets)}")


def read_usage(data: Any) -> Usage:
    """The reply's token counts; all unknown if they are missing or impossible."""
    try:
        usage = data["usage"]
        tokens_in, tokens_out = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        prompt = usage.get("prompt_tokens_details") or {}
        cached = int(prompt.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0)
        written = int(prompt.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0)
        reasoning = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        if reasoning and usage.get("total_tokens") == tokens_in + tokens_out + reasoning:
            tokens_out += reasoning  # some servers count it beside the output, not within
        if not tokens_out and any(text_of(each["message"]).strip() for each in data.get("choices") or ()):
            return _UNKNOWN  # Text takes tokens, so the server has left them out.
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return _UNKNOWN
    counts = (tokens_in, tokens_out, cached, written, reasoning)
    # No prompt is free of tokens: zeros stand for a server that did not count.
    if not (tokens_in or tokens_out) or min(counts) < 0 or max(counts) > _MAX_TOKENS:
        return _UNKNOWN
    return Usage(tokens_in, tokens_out, cached, reasoning, written)
