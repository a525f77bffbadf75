"""Decides what a call asks its provider to cache, and holds it back while another call writes what it could read.

A write costs more than plain input. So a prefix is marked only if a call that waits now has it too, or if prefixes
of its kind have been read again often enough in this run to repay the writes.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self

from evalmill.cost import catalog
from evalmill.cost.prices import Price
from evalmill.errors import Rejected
from evalmill.models.prefixes import MarkStyle, Prefix, marked, prefixes_of
from evalmill.models.transport import Transport
from evalmill.records import Role, Usage

PATIENCE_S = 5.0
"""How long others wait for a call once it is sent. A provider caches a prompt when it starts to reply."""
_ANTHROPIC = MarkStyle("cache_control", {"type": "ephemeral"}, marks_tools=True)
_OPENAI = MarkStyle("prompt_cache_breakpoint", {"mode": "explicit"}, marks_tools=False)
_SERVE_CLAUDE = ("bedrock", "vertex_ai", "azure_ai", "openrouter")
_OWN_MARKS = (b'"cache_control":', b'"prompt_cache_breakpoint":')
_OWN_OPTIONS = {"cache_control", "cache_control_injection_points", "prompt_cache_options"}
_USUAL_LEAST_TOKENS, _BYTES_PER_TOKEN = 1024, 3
_LEAST_GAIN = 1024
"""Bytes beyond what is cached already that are worth a wait."""
_LIFETIME_S, _MOST_ENTRIES = 290.0, 50_000
_FIRST_GATHER_S, _GATHER_S, _GATHERED_CALLS = 0.15, 0.02, 256
_NEXT_TURN_S = 0.25
_MOST_WAITS, _MOST_MISSES = 5, 8

_Wait = Callable[[asyncio.Event], Awaitable[object]]


@dataclass(slots=True)
class _Odds:
    """How often prefixes of one kind were sent again, of late."""

    tried: float = 0
    again: float = 0
    probe: asyncio.Event | None = None
    """Set when the call that goes ahead to find out has done so."""

    def count(self) -> Self:
        if self.tried > 200:
            self.tried, self.again = self.tried / 2, self.again / 2
        self.tried += 1
        return self

    def is_last(self) -> bool:
        """Whether enough calls of this kind have shown that no turn follows them."""
        return self.tried >= 8 and not self.repay_a_write()

    def repay_a_write(self, prior: float = 0) -> bool:
        # A write adds a quarter and a read saves nine tenths, so 22% would break even.
        return 3 * (self.again + prior) > self.tried > 0


@dataclass(slots=True)
class _Entry:
    """What is known of one prefix."""

    seen_at: float
    seen: int = 0
    waiting: int = 0
    """Calls with this prefix that have not been let through yet."""
    is_cached: bool = False
    is_marked: bool = False
    splits: tuple[int, ...] = ()
    """The prefixes at which texts were split when it was written. Readers must split them likewise."""
    writer: asyncio.Event | None = None
    slow_writers: int = 0
    as_whole: _Odds | None = None
    as_part: _Odds | None = None
    as_turn: _Odds | None = None
    """These three are credited if it comes again: as a whole prompt, as the start of one, or a turn later."""


@dataclass(slots=True)
class CacheUse:
    """One call's use of the cache. It hears of the call's attempts, and lets go the calls that wait for it."""

    cache: "PromptCache"
    request: dict[str, Any]
    """With its marks."""
    turn: _Odds
    last: _Entry
    writes: list[tuple[_Entry, tuple[int, ...]]] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    probe: asyncio.Event | None = None
    has_waited: bool = False
    _timer: asyncio.TimerHandle | None = None

    def sent(self) -> None:
        if not (self._timer or self.done.is_set()):
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_S, self._too_slow)

    def answered(self, usage: Usage) -> None:
        self.cache.hits += bool(usage.cached_tokens)
        self.cache.misses += self.has_waited and not usage.cached_tokens
        self.last.as_turn = self.turn.count()
        for entry, splits in self.writes:
            entry.is_cached, entry.splits = True, splits
        if self.probe:  # Its next turn, if it has one, should start soon.
            asyncio.get_running_loop().call_later(_NEXT_TURN_S, self.probe.set)
            self.probe = None
        self.release()

    def release(self) -> None:
        self.done.set()
        if self.probe:
            self.probe.set()
        if self._timer:
            self._timer.cancel()

    def _too_slow(self) -> None:
        for entry, splits in self.writes:  # One more call goes alone, in case this one is lost.
            entry.slow_writers += 1
            if entry.slow_writers > 1:
                entry.is_cached, entry.splits = True, splits
        self.release()


class PromptCache:
    """What one model's provider is taken to have cached."""

    def __init__(self, style: MarkStyle | None, least_tokens: float) -> None:
        self._style = style
        self.least_bytes = _BYTES_PER_TOKEN * least_tokens
        self.hits = self.misses = self._calls = 0
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._odds: dict[Hashable, _Odds] = defaultdict(_Odds)

    @classmethod
    def of(cls, transport: Transport, price: Price | None) -> Self | None:
        """None for a model whose prompts are not known to cost less when cached."""
        row, prefix, name = transport.row, transport.prefix, transport.bare_name
        style = None
        if prefix == "anthropic" or (prefix in _SERVE_CLAUDE and "claude" in name):
            if prefix == "bedrock" and not row.get("supports_prompt_caching"):
                return None  # Its older models refuse marks.
            style = _ANTHROPIC._replace(marks_result_parts=transport.provider.direct)
            row = catalog.lookup(name.removeprefix("anthropic/").partition(":")[0].replace(".", "-")) | row
        elif prefix == "openai" and row.get("supports_prompt_cache_breakpoint"):
            style = _OPENAI
        elif not (price.rates(0).cached < price.rates(0).input if price else prefix == "openrouter"):
            return None
        return cls(style, row.get("prompt_cache_min_tokens") or _USUAL_LEAST_TOKENS)

    async def admit(self, request: dict[str, Any], body: bytes, role: Role, wait: _Wait) -> CacheUse | None:
        """Wait for the call's turn, and choose its marks. None if it has nothing long enough to cache."""
        prefixes = [each for each in prefixes_of(request) if each.size >= self.least_bytes]
        if not prefixes:
            return None
        has_own = _OWN_OPTIONS & request.keys() or any(mark in body for mark in _OWN_MARKS)
        call = _Call(request, role, None if has_own else self._style, prefixes, self._look_up(prefixes))
        self._note(call)
        use = CacheUse(self, request, self._odds[call.kind], call.entries[-1])
        if call.style is _OPENAI and not call.may_go_on and use.turn.is_last():
            # Left to itself, OpenAI writes each whole prompt, and charges for that.
            call.must_ask = True
            use.request = {**request, "prompt_cache_options": {"mode": "explicit"}}
        self._count_waiting(call, 1)
        try:
            await self._wait(call, use, wait)
            if not self._style:  # Marks may have been refused meanwhile.
                call.style, use.request = None, request
            self._choose(call, use)
        finally:
            self._count_waiting(call, -1)
        return use

    def heeds(self, refusal: Rejected) -> bool:
        """Whether a marked request was refused for its marks, as a gateway may do. None are made from then on."""
        if is_about_marks := refusal.kind == "bad_request" and "cache" in refusal.message.lower():
            self._style = None
        return is_about_marks

    def _look_up(self, prefixes: list[Prefix]) -> list[_Entry]:
        now, found = monotonic(), []
        for prefix in prefixes:
            entry = self._entries.pop(prefix.key, None)
            if entry is None or now - entry.seen_at > _LIFETIME_S:
                entry = _Entry(now)
            entry.seen, entry.seen_at = entry.seen + 1, now
            self._entries[prefix.key] = entry
            found.append(entry)
        while len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)
        return found

    def _count_waiting(self, call: "_Call", change: int) -> None:
        for entry in call.entries:
            entry.waiting += change

    def _note(self, call: "_Call") -> None:
        """Credit the kinds of prefix that this call sends again, and count those that it may be the last to send."""
        self._calls += 1
        last = call.entries[-1]
        if last.as_whole:
            last.as_whole.again += 1
        last.as_whole = None if last.is_cached else self._sightings(call, last, is_whole=True).count()
        if before := call.turn_before:
            before.again += 1
            if before.probe:
                before.probe.set()
            return
        shared = [entry for entry in call.entries[:-1] if entry.seen > last.seen]
        for entry in shared:
            if entry.as_part:
                entry.as_part.again += 1
                entry.as_part = None
        if shared and not shared[-1].is_cached:
            shared[-1].as_part = self._sightings(call, shared[-1], is_whole=False).count()

    def _sightings(self, call: "_Call", entry: _Entry, *, is_whole: bool) -> _Odds:
        return self._odds[call.role, is_whole, min(entry.seen, 4)]

    async def _wait(self, call: "_Call", use: CacheUse, wait: _Wait) -> None:
        if not call.must_ask and self.misses >= _MOST_MISSES and not self.hits:
            return  # This server caches nothing.
        if call.style and not call.turn_before and self._calls <= _GATHERED_CALLS and call.worth_a_wait():
            # The calls that start with this one show what they share. A stage widens only after its first.
            await asyncio.sleep(_GATHER_S if self._calls > 1 else _FIRST_GATHER_S)
        for _ in range(_MOST_WAITS):
            places = call.worth_a_wait()
            ahead = [call.entries[place].writer for place in reversed(places)]
            if places and call.may_go_on and call.must_ask:
                ahead.append(use.turn.probe)
            event = next((event for event in ahead if event and not event.is_set()), None)
            if not event:
                return
            await wait(event)
            use.has_waited = True

    def _choose(self, call: "_Call", use: CacheUse) -> None:
        entries, last, read = call.entries, len(call.entries) - 1, call.longest_cached()
        if not call.style:
            marks, writes = [], [*range(read + 1, last + 1)]
        else:
            shared = [place for place in call.worth_a_wait() if self._will_be_shared(call, place)]
            marks = sorted({*shared[:1], *shared[-1:]})
            writes_all = not call.must_ask or self._will_go_on(call, use)
            writes = sorted({*marks, last}) if writes_all and read < last else marks
            marks = [*writes] if call.must_ask else marks
        splits = entries[read].splits if read >= 0 else ()
        for place in writes:
            entry = entries[place]
            entry.is_marked |= place in marks
            if place in marks and call.prefixes[place].cut is not None:
                splits += (place,)
            if not entry.writer or entry.writer.is_set():
                entry.writer = use.done
            use.writes.append((entry, splits))
        marks += [
            place for place in range(read + 1) if entries[place].is_marked and entries[place].is_cached
        ][-1:]
        if call.style and marks:
            chosen = ([call.prefixes[place] for place in places] for places in (marks, splits))
            use.request = marked(use.request, call.style, *chosen)

    def _will_be_shared(self, call: "_Call", place: int) -> bool:
        entry, is_whole = call.entries[place], place == len(call.entries) - 1
        if not is_whole:
            after = call.entries[place + 1]
            if (entry.seen, entry.waiting) == (after.seen, after.waiting):
                return False  # A longer prefix serves the same calls.
        if not (call.style and call.style.can_mark(call.request, call.prefixes[place])):
            return False
        if not call.must_ask:  # The whole prompt is written anyway, so a mark inside it costs nothing.
            return not is_whole
        if entry.waiting > 1:
            return True
        odds = self._sightings(call, entry, is_whole=is_whole)
        return (is_whole or not call.turn_before) and odds.repay_a_write(0.5 * (entry.seen > 2))

    def _will_go_on(self, call: "_Call", use: CacheUse) -> bool:
        """Whether the conversation is likely to have another turn. The first call of its kind finds out for all."""
        turn = use.turn
        if turn.tried or turn.probe or not call.may_go_on:
            return turn.repay_a_write()
        turn.probe = use.probe = asyncio.Event()
        return bool(call.turn_before) and call.replies + bool(call.request.get("tools")) > 1


class _Call:
    """A request's prefixes that are long enough to cache, each with what is known of it."""

    def __init__(
        self,
        request: dict[str, Any],
        role: Role,
        style: MarkStyle | None,
        prefixes: list[Prefix],
        entries: list[_Entry],
    ) -> None:
        self.request, self.role, self.style = request, role, style
        self.prefixes, self.entries = prefixes, entries
        self.must_ask = bool(style and style.key == _ANTHROPIC.key)
        """The provider caches only what is marked. Others cache each whole prompt unasked."""
        replies = [index for index, each in enumerate(request["messages"]) if each.get("role") == "assistant"]
        self.replies = len(replies)
        before = [
            entry
            for each, entry in zip(prefixes, entries, strict=True)
            if replies and each.message < replies[-1]
        ]
        self.turn_before = before[-1].as_turn if before else None
        """The kind of this conversation's last call. Examples in a prompt look like turns, but were never sent."""
        has_tools = bool(request.get("tools"))
        self.may_go_on = has_tools or bool(self.turn_before)
        self.kind = (role, has_tools, min(self.replies, 3), "turn")

    def longest_cached(self) -> int:
        return next(
            (place for place in reversed(range(len(self.entries))) if self.entries[place].is_cached), -1
        )

    def worth_a_wait(self) -> list[int]:
        """The prefixes that are well beyond the longest one that is cached."""
        read = self.longest_cached()
        least = _LEAST_GAIN + (self.prefixes[read].size if read >= 0 else 0)
        return [place for place, prefix in enumerate(self.prefixes) if prefix.size >= least]
