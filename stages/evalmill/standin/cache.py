"""Prompt caching, by each provider's published rules."""

import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from evalmill.standin.exchange import Json, to_json

HOUR = 3600
_ANTHROPIC_LOOK_BACK, _OPENAI_LOOK_BACK = 20, 80
_STEP_CHARS = 128 * 4
_MEDIA = ("image", "image_url", "input_image", "document", "file", "input_file", "input_audio")
_MEDIA_CHARS = 4000
_MARKS = ("cache_control", "prompt_cache_breakpoint")


class Block(NamedTuple):
    """A tool's definition, or a part of the system prompt or of a message."""

    role: str
    kind: str
    text: str
    chars: int
    mark: Json | None
    """Its `cache_control`."""
    is_breakpoint: bool
    """It has OpenAI's `prompt_cache_breakpoint`."""


class Prefix(NamedTuple):
    """The start of a prompt, which a cache may hold."""

    key: int
    tokens: int
    seconds: float = 0


class Use(NamedTuple):
    """How one request uses the cache."""

    details: Json
    """Its `prompt_tokens_details`."""
    kept: list[Prefix]


class PromptCache:
    """Prefixes, each with the time at which it was last used."""

    def __init__(self) -> None:
        self.skipped = 0.0
        """Seconds by which the cache's clock is ahead."""
        self._entries: dict[int, tuple[float, float]] = {}
        self._sweep_at = 10_000

    def look_up(self, body: Json, blocks: list[Block], row: Json, *, by_marks: bool) -> Use:
        """What the request reads and writes. Others can read its writes only after `keep`."""
        least = row.get("prompt_cache_min_tokens", 1024)
        if by_marks:
            return self._by_marks(body, blocks, least)
        if row.get("supports_prompt_cache_breakpoint"):
            return self._by_breakpoints(body, blocks, least)
        return self._by_steps(body, blocks, least)

    def keep(self, use: Use) -> None:
        now = time.monotonic() + self.skipped
        for prefix in use.kept:
            self._entries[prefix.key] = now, max(prefix.seconds, self._lifetime(prefix))
        if len(self._entries) > self._sweep_at:
            self._entries = {key: entry for key, entry in self._entries.items() if sum(entry) > now}
            self._sweep_at = 10_000 + 2 * len(self._entries)

    def _lifetime(self, prefix: Prefix) -> float:
        """The seconds for which the prefix was stored, or 0 if the cache does not hold it."""
        used, seconds = self._entries.get(prefix.key, (0, 0))
        return seconds if used + seconds > time.monotonic() + self.skipped else 0

    def _longest(self, prefixes: list[Prefix]) -> Prefix:
        return max(filter(self._lifetime, prefixes), key=lambda prefix: prefix.tokens, default=Prefix(0, 0))

    def _by_marks(self, body: Json, blocks: list[Block], least: int) -> Use:
        """Anthropic writes at marks, and reads at the 20 positions that end with each."""
        prefixes = _prefixes(body, blocks)
        marks = {
            at: seconds for at, seconds in marks_in(body, blocks).items() if prefixes[at].tokens >= least
        }
        # A run of tool calls, or of their results, is one position.
        positions = [
            *accumulate(
                not (at and block.kind in ("tool_use", "tool_result") and block.kind == blocks[at - 1].kind)
                for at, block in enumerate(blocks)
            )
        ]
        hit = self._longest(
            [
                prefixes[at]
                for mark in marks
                for at in range(mark + 1)
                if positions[mark] - positions[at] < _ANTHROPIC_LOOK_BACK
            ]
        )
        kept = [hit, *(prefixes[at]._replace(seconds=seconds) for at, seconds in marks.items())]
        long = max(prefix.tokens for prefix in kept if prefix is hit or prefix.seconds == HOUR)
        return Use(_details(hit, kept) | {"cache_write_1h_tokens": long - hit.tokens}, kept)

    def _by_breakpoints(self, body: Json, blocks: list[Block], least: int) -> Use:
        """OpenAI, from gpt-5.6 on, writes at explicit breakpoints and at the prompt's end, and charges for it."""
        prefixes = _prefixes(body, blocks)
        written = readable = [at for at, block in enumerate(blocks) if block.is_breakpoint]
        if (body.get("prompt_cache_options") or {}).get("mode") != "explicit":
            ends = [at for at, block in enumerate(blocks) if block.role in ("user", "tool")]
            written = [*written, len(blocks) - 1]
            readable = sorted({*written, *ends})
        hit = self._longest([prefixes[at] for at in readable[-_OPENAI_LOOK_BACK:]])
        kept = [
            prefixes[at]._replace(seconds=HOUR / 2) for at in written[-4:] if prefixes[at].tokens >= least
        ]
        return Use(_details(hit, [hit, *kept]), [hit, *kept])

    def _by_steps(self, body: Json, blocks: list[Block], least: int) -> Use:
        """Older OpenAI models, and most other providers, keep every prefix for free, in steps of 128 tokens."""
        text, key, kept = "".join(block.text for block in blocks), hash(body["model"]), []
        for end in range(_STEP_CHARS, min(len(text), sum(block.chars for block in blocks)) + 1, _STEP_CHARS):
            key = hash((key, text[end - _STEP_CHARS : end]))
            if end // 4 >= least:
                kept.append(Prefix(key, end // 4, 300))
        return Use({"cached_tokens": self._longest(kept).tokens}, kept)


def blocks_of(body: Json) -> list[Block]:
    """The prompt in the order in which it is cached: tools, system, messages."""
    blocks = [_block("tools", tool) for tool in body.get("tools") or ()]
    system: Json = {"role": "system", "content": body.get("system")}
    for message in [system, *body["messages"]]:
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks += [
            _block(message.get("role", ""), part) for part in [*parts, *(message.get("tool_calls") or ())]
        ]
    return blocks


def marks_in(body: Json, blocks: list[Block]) -> dict[int, int]:
    """The seconds that each of Anthropic's marks asks for, by block. One at the top level marks the last."""
    marks = {at: block.mark for at, block in enumerate(blocks) if block.mark}
    if automatic := body.get("cache_control"):
        last = [at for at, block in enumerate(blocks) if block.chars and "thinking" not in block.kind][-1:]
        marks = {at: dict(automatic) for at in last} | marks
    return {at: HOUR if marks[at].get("ttl") == "1h" else 300 for at in sorted(marks)}


def _block(role: str, part: Json) -> Block:
    kind, inner = part.get("type", ""), part.get("content")
    parts = [part, *(inner if isinstance(inner, list) else ())]
    text = part["text"] if "text" in part else to_json(_unmarked(part))
    mark = next((each["cache_control"] for each in parts if each.get("cache_control")), None)
    return Block(role, kind, text, _MEDIA_CHARS if kind in _MEDIA else len(text), mark, _MARKS[1] in part)


def _unmarked(part: Any) -> Any:
    if isinstance(inner := part.get("content"), list):
        part = part | {"content": [*map(_unmarked, inner)]}
    return {name: value for name, value in part.items() if name not in _MARKS}


def _prefixes(body: Json, blocks: list[Block]) -> list[Prefix]:
    def walk() -> Iterator[Prefix]:
        key, chars = hash(body["model"]), 0
        # A change of these leaves the tools and the system prompt cached, but not the messages.
        settings = to_json([body.get("tool_choice"), body.get("thinking")])
        for block in blocks:
            key = hash((key, block.role, block.text, block.role in ("tools", "system") or settings))
            chars += block.chars
            yield Prefix(key, chars // 4)

    return [*walk()]


def _details(hit: Prefix, kept: list[Prefix]) -> Json:
    written = max(prefix.tokens for prefix in kept) - hit.tokens
    return {"cached_tokens": hit.tokens, "cache_write_tokens": written}
