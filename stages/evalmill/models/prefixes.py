"""The prefixes of a prompt that a provider could cache, and marking them in a request."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from evalmill._util.jsonio import encode
from evalmill.records import Message

TOOLS = -1
"""In place of a message's index: providers put the tools before all messages."""
_PART_OF_PREFIX = ("tools", "response_format", "thinking", "reasoning_effort", "output_config", "speed")
_STEP, _LONG_LINE = 256, 1024
_ATTACHMENT_BYTES = 4500


class Prefix(NamedTuple):
    """A prompt up to some place. Prompts that are equal up to there have equal prefixes."""

    key: int
    size: int
    """In bytes."""
    message: int
    part: int = 0
    cut: int | None = None
    """Where it ends inside the part's text. None at the part's end."""


class MarkStyle(NamedTuple):
    """How a provider is told where a prefix to cache ends."""

    key: str
    value: dict[str, str]
    marks_tools: bool
    """Tools and their results can carry a mark."""
    marks_result_parts: bool = False
    """A result's mark goes on its text, and not on its message."""

    def can_mark(self, request: dict[str, Any], prefix: Prefix) -> bool:
        if self.marks_tools:
            return True
        return prefix.message != TOOLS and request["messages"][prefix.message]["role"] != "tool"


def prefixes_of(request: dict[str, Any]) -> Iterator[Prefix]:
    """From the shortest on. Long texts are cut at line ends, in steps that grow with their length."""
    key, size = hash(encode([request.get(name) for name in _PART_OF_PREFIX])), 0
    if request.get("tools"):
        size = len(encode(request["tools"]))
        yield Prefix(key, size, TOOLS)
    for index, message in enumerate(request["messages"]):
        role, parts = message.get("role"), _parts(message)
        if role not in ("system", "developer", "user"):
            whole = encode(message)
            key, size = hash((key, whole)), size + len(whole)
            if role == "tool" and parts:
                yield Prefix(key, size, index, len(parts) - 1)
            continue
        key = hash((key, role))
        for number, part in enumerate(parts):
            text = part.get("text") if isinstance(part, dict) else None
            if not isinstance(text, str):
                key, size = hash((key, encode(part))), size + _ATTACHMENT_BYTES
                if isinstance(part, dict) and part.get("type") in ("image_url", "file"):
                    yield Prefix(key, size, index, number)
                continue
            for start, end in pairwise([0, *_cuts(text), None]):
                piece = text[start:end]
                key = hash((key, piece, end))
                size += len(piece) if piece.isascii() else len(piece.encode(errors="replace"))
                if piece and not piece.isspace():  # Providers refuse a blank block.
                    yield Prefix(key, size, index, number, end)


def _cuts(text: str) -> Iterator[int]:
    place, end = 0, len(text.rstrip())
    while (start := place + max(_STEP, place >> 6)) < end:
        found = text.find("\n", start, start + _LONG_LINE)
        # A word's token starts with its space.
        place = found + 1 if found >= 0 else max(start, text.find(" ", start, start + _STEP))
        if place < end:
            yield place


def marked(
    request: dict[str, Any], style: MarkStyle, marks: Sequence[Prefix], splits: Sequence[Prefix]
) -> dict[str, Any]:
    """A copy of the request with the same text, whose parts end at the `splits` too, and with these marks."""
    mark, messages = {style.key: style.value}, [*request["messages"]]
    request = {**request, "messages": messages}
    # From the end, so that a split leaves the places before it as they were.
    for prefix in sorted({*marks, *splits}, key=lambda prefix: -prefix.size):
        added = mark if prefix in marks else {}
        if prefix.message == TOOLS:
            request["tools"] = [*request["tools"][:-1], request["tools"][-1] | added]
            continue
        message = messages[prefix.message]
        if message["role"] == "tool" and not style.marks_result_parts:
            messages[prefix.message] = message | added
            continue
        parts = _parts(message)
        part = parts[prefix.part]
        if prefix.cut is None:
            pieces = [part | added]
        else:
            head = {"type": "text", "text": part["text"][: prefix.cut]}
            pieces = [head | added, part | {"text": part["text"][prefix.cut :]}]
        content = [*parts[: prefix.part], *pieces, *parts[prefix.part + 1 :]]
        messages[prefix.message] = message | {"content": content}
    return request


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else []
