"""One turn of a conversation: what is asked, what comes back, and the ways in which that can be no answer."""

import re
from typing import Any

from msgspec import Struct

from evalmill.errors import AgentFault, Fault, Trouble
from evalmill.jsonio import encode
from evalmill.records import Call, Message, Task, ToolCall


class Ask(Struct):
    query: str
    context: dict[str, Any]
    history: list[Message]
    """What was said before, each with a `role` and text as its `content`."""
    task: Task
    thread_id: str
    """Ours, and new for each try of a task."""
    session: Any = None
    """What the last answer left for carrying on, such as the server's id for the conversation."""
    is_last: bool = True

    async def own_thread_id(self) -> str:
        return self.thread_id

    @property
    def messages(self) -> list[Message]:
        return [*self.history, {"role": "user", "content": self.query}]

    @property
    def full_context(self) -> dict[str, Any]:
        """With the history where EvalView puts it."""
        return self.context | {"conversation_history": self.history} if self.history else self.context


class Answer(Struct, omit_defaults=True):
    """Stored in the checkpoint: add fields with defaults, and never rename one."""

    output: str = ""
    steps: list[Message] = []
    """What was said on the way to the output."""
    tool_calls: list[ToolCall] = []
    calls: list[Call] = []
    """The usage that the agent reports."""
    finish_reason: str | None = None
    first_token_s: float | None = None
    session: Any = None


class BadReply(Fault):
    """What came back cannot be read. It may be our settings' fault, so it is no verdict."""

    def __init__(self, problem: str, reply: Any, kind: str = "bad_reply") -> None:
        super().__init__(kind, f"{problem} It sent: {as_text(reply)[:20_000] or '(nothing)'}")


def broken_stream(problem: str, last: Any) -> BadReply:
    return BadReply(problem, last, "broken_stream")


# Errors that an agent only passes on from its model's provider, or that say nothing of their cause.
_OUTAGE = re.compile(
    r"rate[ _-]?limit|too many requests|quota|credit[ _]balance|overloaded|(service|temporarily)[ _]?unavailable"
    r"|bad[ _]?gateway|gateway[ _]?time|internal[ _]?server[ _]?error|server_error|api[ _]?key|authentication[ _]?error"
    r"|(api|connect|read)[ _]?timeout|connect(ion)?[ _]?(error|refused|reset)"
    r"|userinterrupt|userrollback|cancelled[ _]?error"
    r"|(code|status|http)\W{1,4}(401|402|429|5\d\d)\b",
    re.I,
)
_FAILED = ("error", "failed", "failure")


def crash(error: Any, what: str = "The agent reported an error") -> Trouble:
    """An error that the agent itself reports is a verdict, unless it tells of an outage."""
    text = as_text(error)[:20_000]
    if _OUTAGE.search(text):
        return Fault("agent_outage", f"{what}: {text}")
    return AgentFault("crash", f"{what}: {text}")


def raise_if_error(reply: dict[str, Any]) -> None:
    get = reply.get
    error = get("error") or get("errors") or get("__error__")
    if error and (not isinstance(error, dict) or any(error.values())):
        raise crash({key: reply[key] for key in ("message", "detail") if get(key)} | {"error": error})
    if get("success") is False or get("ok") is False or is_failed(get("status")):
        raise crash(reply)
    if get("__interrupt__"):
        raise AgentFault(
            "paused", f"The graph stopped to wait for a person: {as_text(reply['__interrupt__'])}"
        )


def is_failed(status: Any) -> bool:
    return isinstance(status, str) and status.lower() in _FAILED


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def first(mapping: Any, *keys: str) -> Any:
    """The value under the first of these keys that has one. An empty one counts only if no other does."""
    empty = None
    if isinstance(mapping, dict):
        for key in keys:
            if value := mapping.get(key):
                return value
            empty = value if empty is None else empty
    return empty


def objects(value: Any) -> list[dict[str, Any]]:
    """The JSON objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
