"""The events of one attempt, as they happen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from time import time

from msgspec.structs import replace

from evalmill.records import EMBEDDING, Call, Event, Message, ToolCall, interleaved

_enclosing: ContextVar[tuple["EventLog", int] | None] = ContextVar("enclosing_event", default=None)


class EventLog(list[Event]):
    """The trace of an attempt so far. It gives each event its id, its turn and its parent."""

    __slots__ = ("_ids", "conversations", "turn", "unannounced")

    def __init__(self, first_id: int = 0) -> None:
        self._ids = count(first_id)
        self.turn = 0
        self.conversations: dict[str | None, list[Message]] = {}
        """Each agent's latest conversation with a model."""
        self.unannounced: list[Event] = []
        """The finished model calls and tool calls that callbacks have not heard of yet."""

    def new(self, item: Message | Call | ToolCall, started_at: float | None = None) -> Event:
        """An event for this item, not yet in the list."""
        enclosing = _enclosing.get()
        parent = enclosing[1] if enclosing and enclosing[0] is self else None
        if isinstance(item, dict):
            return Event(next(self._ids), item, None, None, self.turn, started_at, parent)
        if isinstance(item, Call):
            return Event(next(self._ids), None, item, None, self.turn, started_at, parent)
        turn = item.turn or self.turn
        return Event(next(self._ids), None, None, replace(item, turn=turn), turn, started_at, parent)

    def add(self, item: Message | Call | ToolCall, started_at: float | None = None) -> None:
        """Append an item that has ended. By default it ended just now."""
        self.append(event := self.new(item, started_at or time() - (getattr(item, "latency_s", None) or 0)))
        if event.message is None:
            self.unannounced.append(event)

    @contextmanager
    def inside(self, event: Event) -> Iterator[None]:
        """Make this event the parent of all that the block adds, from its threads and child tasks too."""
        token = _enclosing.set((self, event.id))
        try:
            yield
        finally:
            _enclosing.reset(token)

    def messages(self, since: int = 0) -> list[Message]:
        return [event.message for event in self[since:] if event.message is not None]

    def calls(self, since: int = 0) -> list[Call]:
        """The model calls from this place in the list on."""
        return [event.model_call for event in self[since:] if event.model_call]

    @property
    def last_message(self) -> Message | None:
        for event in reversed(self):
            if event.message is not None:
                return event.message
        return None

    @property
    def finish_reason(self) -> str | None:
        """How the agent's last model call ended."""
        for event in reversed(self):
            if (call := event.model_call) and call.role == "agent" and call.finish_reason != EMBEDDING:
                return call.finish_reason
        return None

    def add_conversation(
        self,
        agent: str | None,
        messages: list[Message],
        call: Call | None = None,
        started_at: float | None = None,
    ) -> None:
        """Append the messages that are new, since a chat resends its history. `call` produced the last one."""
        earlier, now = self.conversations.get(agent, []), time()
        known = len(earlier) if messages[: len(earlier)] == earlier else _shared(earlier, messages)
        self.conversations[agent] = messages
        added = messages[known:] if agent is None else [{**each, "agent": agent} for each in messages[known:]]
        for message in added[:-1]:
            self.append(self.new(message, started_at or now))
        if call:
            self.add(call, started_at)
        if added:
            self.append(
                self.new(
                    added[-1], started_at + call.latency_s if call and call.latency_s and started_at else now
                )
            )

    def revise(
        self,
        messages: Sequence[Message] = (),
        tool_calls: Sequence[ToolCall] = (),
        calls: Sequence[Call] = (),
        since: int = 0,
    ) -> None:
        """Merge an agent's own account into the events from `since` on.

        Its messages replace those that were traced, and its model calls are added. Its tool calls set the
        order, but one that was traced keeps its own record.
        """
        if not (messages or tool_calls or calls):
            return
        traced, added = self[since:], [self.new(call) for call in calls]
        self.unannounced += added
        self[since:] = interleaved(
            [*map(self.new, messages)] or [event for event in traced if event.message is not None],
            self._merged(tool_calls, [event for event in traced if event.tool_call]),
            [event for event in traced if event.model_call] + added,
        )

    def _merged(self, reported: Sequence[ToolCall], traced: list[Event]) -> list[Event]:
        events = []
        for call in reported:
            namesakes = [
                (event, own) for event in traced if (own := event.tool_call) and own.name == call.name
            ]
            if namesakes:
                event, own = min(namesakes, key=lambda pair: pair[1].arguments != call.arguments)
                traced.remove(event)
                event.tool_call = replace(own, id=call.id or own.id, agent=call.agent or own.agent)
            else:
                self.unannounced.append(event := self.new(call))
            events.append(event)
        return events + traced


def _shared(earlier: list[Message], later: list[Message]) -> int:
    """How many messages two conversations start with in common. An agent may drop a message's other keys."""
    for place, (old, new) in enumerate(zip(earlier, later, strict=False)):
        if old.get("role") != new.get("role") or old.get("content") != new.get("content"):
            return place
    return min(len(earlier), len(later))
