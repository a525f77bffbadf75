"""A request as the rules of refusal see it, and their longer tests. Each returns what it found, if anything."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from evalmill.standin.cache import Block, blocks_of, marks_in
from evalmill.standin.exchange import Json
from evalmill.standin.formats import output_cap, signature
from evalmill.standin.gemini import THOUGHT_SIGNATURE, field
from evalmill.standin.responses import items_in

# Google lets a client pass this, as it is or in base64, for a call that its model did not make.
_UNSIGNED = ("skip_thought_signature_validator", "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=")


@dataclass
class Call:
    """A request to a model."""

    route: str
    sent: Json
    """The body as it arrived."""
    body: Json
    """The body with `model` and `messages`."""
    row: Json
    """The model's row of litellm's table."""
    version: str
    """Anthropic's version header."""
    context: int
    reasoning_field: str | None
    """The key of a chat message that holds its reasoning."""

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def messages(self) -> list[Json]:
        return list(self.body["messages"])

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.body)

    @property
    def tokens(self) -> int:
        return sum(block.chars for block in self.blocks) // 4 + 4

    @property
    def cap(self) -> int:
        return output_cap(self.body)

    @property
    def effort(self) -> str | None:
        return self.sent.get("reasoning_effort") or (self.sent.get("reasoning") or {}).get("effort")

    @property
    def thinking(self) -> Json:
        return self.sent.get("thinking") or {}

    @property
    def reasons(self) -> bool:
        """Whether the model reasons before this answer. One that the table lacks does."""
        row, thinking = self.row, self.thinking.get("type")
        if self.route == "messages":
            is_usual = row.get("thinking_always_on") or row.get("thinking_on_by_default")
            return thinking != "disabled" and bool(thinking or is_usual)
        effort = self.effort or row.get("default_reasoning_effort")
        is_off = effort == "none" or thinking == "disabled" or self.route == "embeddings"
        return not is_off and bool(row.get("supports_reasoning", not row))

    def given(self, names: str, but: object = None) -> str | None:
        """The first of these parameters that is set, to anything but this value."""
        return next((name for name in names.split() if self.sent.get(name) not in (None, but)), None)


def _first(found: Iterator[Any]) -> Any:
    return next(found, None)


def _parts(message: Json) -> list[Json]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def field_outside(names: str, *, any_case: bool = False) -> Callable[[Call], str | None]:
    def spelt(name: str) -> str:
        return name.replace("_", "").lower() if any_case else name

    known = {*map(spelt, names.split())}
    return lambda call: _first(name for name in call.sent if spelt(name) not in known)


def message_field_outside(names: str) -> Callable[[Call], str | None]:
    known = names.split()
    return lambda call: _first(
        f"{at}.{name}" for at, message in enumerate(call.messages) for name in message if name not in known
    )


def too_long(call: Call) -> object:
    if call.route == "embeddings":
        return any(len(each["content"]) // 4 > call.context for each in call.messages) and call.context
    return call.tokens > call.context and call.context


def cap_too_high(call: Call) -> object:
    most = call.row.get("max_output_tokens", call.cap)
    return call.cap > most and most


def json_schema(call: Call) -> bool:
    return (call.sent.get("response_format") or {}).get("type") == "json_schema"


def json_mode_without_the_word(call: Call) -> bool:
    is_json_mode = (call.sent.get("response_format") or {}).get("type") == "json_object"
    return is_json_mode and not any("json" in block.text.lower() for block in call.blocks)


def _unmatched(call: Call) -> Iterator[tuple[str, str]]:
    """Each result that answers no open call, and each call that the conversation leaves without one."""
    waiting: set[str] = set()
    for message in [*call.messages, {"role": "end"}]:
        results = [part["tool_use_id"] for part in _parts(message) if part.get("type") == "tool_result"]
        for name in [message.get("tool_call_id", "?")] if message["role"] == "tool" else results:
            if name not in waiting:
                yield "result", name
            waiting.discard(name)
        if message["role"] != "tool" and (call.route != "responses" or message["role"] == "end"):
            yield from (("call", name) for name in sorted(waiting))
            waiting.clear()
        uses = [part for part in _parts(message) if part.get("type") == "tool_use"]
        waiting.update(each["id"] for each in [*uses, *(message.get("tool_calls") or ())])


def stray_result(call: Call) -> object:
    return _first(name for kind, name in _unmatched(call) if kind == "result")


def unanswered_call(call: Call) -> object:
    return _first(name for kind, name in _unmatched(call) if kind == "call")


def dropped_reasoning(call: Call) -> bool:
    """Whether a tool call since the user last spoke has come back without the reasoning that led to it."""
    is_dropped = False
    for is_users, is_bare in _steps(call) if call.reasons else ():
        is_dropped = not is_users and (is_dropped or is_bare)
    return is_dropped


def _steps(call: Call) -> Iterator[tuple[bool, bool]]:
    """For each step of the conversation, whether the user speaks, and whether it is a call with no reasoning."""
    if call.route == "responses":
        has_reasoned = False
        for item in items_in(call.sent):
            kind = item.get("type")
            has_reasoned = kind == "reasoning" or (has_reasoned and kind != "function_call_output")
            yield item.get("role") == "user", kind == "function_call" and not has_reasoned
    elif call.route == "gemini":
        for content in call.sent["contents"]:
            calls = [part for part in content["parts"] if field(part, "functionCall")]
            is_users = content.get("role") != "model" and any("text" in part for part in content["parts"])
            yield is_users, bool(calls) and not field(calls[0], "thoughtSignature")
    elif call.route == "messages":
        for message in call.messages:
            kinds = [part["type"] for part in _parts(message)]
            is_users = message["role"] == "user" and "tool_result" not in kinds
            yield is_users, "tool_use" in kinds and "thinking" not in kinds[0]
    elif name := call.reasoning_field:
        for message in call.messages:
            yield message["role"] == "user", bool(message.get("tool_calls")) and message.get(name) is None


# OpenAI


def unsupported_effort(call: Call) -> object:
    is_known = call.effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    return (not is_known or call.row.get(f"supports_{call.effort}_reasoning_effort") is False) and call.effort


def tools_while_reasoning(call: Call) -> bool:
    """From gpt-5.4 on with an effort that the request sets, and from gpt-5.6 on with the default one too."""
    found = re.match(r"gpt-(\d+)(?:\.(\d+))?", call.model)
    version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
    has_functions = any(tool.get("type") == "function" for tool in call.sent.get("tools") or ())
    return has_functions and call.reasons and version >= ((5, 4) if call.effort else (5, 6))


def breakpoints_unsupported(call: Call) -> object:
    marked = any(block.is_breakpoint for block in call.blocks) and "prompt_cache_breakpoint"
    return not call.row.get("supports_prompt_cache_breakpoint") and (
        call.given("prompt_cache_options") or marked
    )


def loose_strict_schema(call: Call) -> bool:
    def is_loose(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return isinstance(schema, list) and any(map(is_loose, schema))
        if "properties" not in schema:
            return any(map(is_loose, schema.values()))
        is_closed = schema.get("additionalProperties") is False
        inner = [*schema["properties"].values(), schema.get("$defs")]
        return not is_closed or {*schema.get("required", ())} != {*schema["properties"]} or is_loose(inner)

    sent = call.sent
    forms = [(sent.get("response_format") or {}).get("json_schema"), (sent.get("text") or {}).get("format")]
    forms += [tool.get("function", tool) for tool in sent.get("tools") or ()]
    return any(
        form.get("strict") and is_loose(form.get("schema") or form.get("parameters"))
        for form in filter(None, forms)
    )


def chat_form_in_responses(call: Call) -> object:
    """A field that only chat completions have, where a translation has left it."""
    places = {
        "stream_options": [call.sent.get("stream_options") or {}],
        "tools": call.sent.get("tools") or (),
        "input": [each for item in items_in(call.sent) for each in (item, *_parts(item))],
    }
    names = ("include_usage", "function", "tool_calls", "tool_call_id", "reasoning_items", "cache_control")
    return _first(
        f"{place}.{name}" for place, all_ in places.items() for each in all_ for name in names if name in each
    )


def wrong_part_type(call: Call) -> object:
    for item in items_in(call.sent):
        right = ("output_", "refusal") if item.get("role") == "assistant" else ("input_",)
        for part in _parts(item) if "role" in item else ():
            if not part["type"].startswith(right):
                return part["type"]
    return None


def item_without_its_reasoning(call: Call) -> object:
    """A call that comes back with its item's id needs its reasoning. One without the id is let through."""
    items = zip(items_in(call.sent), _steps(call), strict=True)
    return call.reasons and _first(item["id"] for item, (_, is_bare) in items if is_bare and item.get("id"))


def reasoning_without_its_item(call: Call) -> object:
    return _first(
        item.get("id", "?")
        for item, after in pairwise([*items_in(call.sent), {"role": "user"}])
        if item.get("type") == "reasoning"
        and (after.get("role", "assistant") != "assistant" or after.get("type") == "function_call_output")
    )


def _reasoning_items(call: Call) -> Iterator[tuple[str, str | None]]:
    items = (item for item in items_in(call.sent) if item.get("type") == "reasoning")
    return ((item.get("id", ""), item.get("encrypted_content")) for item in items)


def unstored_reasoning(call: Call) -> object:
    return call.sent.get("store") is False and _first(
        name for name, sealed in _reasoning_items(call) if not sealed
    )


def altered_reasoning(call: Call) -> object:
    return _first(
        name for name, sealed in _reasoning_items(call) if name and sealed not in (None, signature(name))
    )


# Anthropic


def unexpected_role(call: Call) -> object:
    later = ("user", "assistant", "system") if call.row.get("supports_mid_conversation_system") else ()
    roles = enumerate(message["role"] for message in call.messages)
    return _first(
        role for at, role in roles if role not in ("user", "assistant") and not (at and role in later)
    )


def unsupported_thinking(call: Call) -> object:
    row, kind = call.row, call.thinking.get("type", "")
    is_refused = {
        "adaptive": not row.get("supports_adaptive_thinking"),
        "enabled": row.get("supports_adaptive_thinking") and not row.get("supports_legacy_thinking"),
        "disabled": row.get("thinking_always_on"),
    }
    return is_refused.get(kind) and kind


def unsupported_forced_tool(call: Call) -> object:
    kind = (call.sent.get("tool_choice") or {}).get("type")
    is_refused = call.row.get("supports_forced_tool_use") is False or call.thinking.get("type") == "enabled"
    return is_refused and kind in ("any", "tool") and kind


def too_many_marks(call: Call) -> object:
    count = len(marks_in(call.body, call.blocks))
    return count > 4 and count


def long_mark_after_short(call: Call) -> bool:
    return any(before < after for before, after in pairwise(marks_in(call.body, call.blocks).values()))


def altered_thinking(call: Call) -> object:
    return _first(
        f"{at}.content.{place}"
        for at, message in enumerate(call.messages)
        for place, part in enumerate(_parts(message))
        if part["type"] == "thinking" and part.get("signature") != signature(part["thinking"])
    )


# Gemini


def unequal_function_responses(call: Call) -> bool:
    def count(content: Json, name: str) -> int:
        return sum(bool(field(part, name)) for part in content.get("parts", ()))

    turns: Iterator[tuple[Json, Json]] = pairwise([{}, *call.sent["contents"], {}])
    return any(count(before, "functionCall") != count(after, "functionResponse") for before, after in turns)


def altered_thought_signature(call: Call) -> bool:
    parts = (part for content in call.sent["contents"] for part in content["parts"])
    return any(field(part, "thoughtSignature") not in (None, THOUGHT_SIGNATURE, *_UNSIGNED) for part in parts)
