"""What one stage has done for one job so far."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalmill._util.clock import Clock
from evalmill.errors import TaskError
from evalmill.records import Call, Message, ToolCall

if TYPE_CHECKING:
    from evalmill.tools.tool import Tool


_NO_TOOLS: Mapping[str, "Tool"] = {}


class Activity:
    __slots__ = (
        "asked",
        "calls",
        "clock",
        "is_over",
        "is_untimed",
        "messages",
        "outage",
        "scratch",
        "threads",
        "tool_calls",
        "tools",
        "turn_outputs",
    )

    def __init__(self) -> None:
        self.clock = Clock()
        self.calls: list[Call] = []
        self.messages: list[Message] = []
        self.tool_calls: list[ToolCall] = []
        self.asked: dict[int, int] = {}
        """How often each request has been made."""
        self.threads: dict[str | None, list[Message]] = {}
        """Each agent's latest conversation."""
        self.is_over = False
        """A sync agent that timed out runs on in its thread, and must not go on spending."""
        self.is_untimed = False
        """A reply came from a batch, which does not say how long it took."""
        self.outage: TaskError | None = None
        """It stands even if the agent catches it, since an answer made in an outage is no fair answer."""
        self.tools = _NO_TOOLS
        self.turn_outputs: list[str] = []
        self.scratch: dict[str, Any] = {}

    @property
    def finish_reason(self) -> str | None:
        """Of the agent's last model call: an answer that is a model's reply ended as that did."""
        for call in reversed(self.calls):
            if call.role == "agent":
                return call.finish_reason
        return None

    def note_conversation(self, agent: str | None, conversation: list[Message]) -> None:
        """Trace what is new in it: a chat resends its whole history with each call."""
        earlier = self.threads.get(agent, [])
        known = len(earlier) if conversation[: len(earlier)] == earlier else _shared(earlier, conversation)
        self.threads[agent] = conversation
        news = conversation[known:]
        self.messages += news if agent is None else [{**message, "agent": agent} for message in news]


def _shared(earlier: list[Message], later: list[Message]) -> int:
    """How many messages they start with in common. An agent may send one back without its other keys."""
    for count, (old, new) in enumerate(zip(earlier, later, strict=False)):
        if old.get("role") != new.get("role") or old.get("content") != new.get("content"):
            return count
    return min(len(earlier), len(later))
