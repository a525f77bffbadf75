"""One turn of a conversation: what is asked, what comes back, and the ways in which that can be no answer."""

import re
from collections.abc import Callable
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
_FAILED = ("error", "errored", "failed", "failure", "fail", "exception", "crashed")
CANCELLED = ("cancelled", "canceled")
_STOPPED = (*_FAILED, *CANCELLED, "timeout", "timed_out", "timedout", "aborted", "interrupted")
_ERROR_KIND = re.compile(rf"error([._].*)?|(?!(.*_)?(no|without|with)_?error).*({'|'.join(_STOPPED)})")
_ERROR_KEYS = ("error", "errors", "__error__", "error_message", "errorMessage", "error_msg", "exception")
_HTTP_FAILURE = re.compile(r"[45]\d\d\b")


def crash(error: Any, what: str = "The agent reported an error") -> Trouble:
    """An error that the agent itself reports is a verdict, unless it tells of an outage."""
    text = as_text(error)[:20_000]
    if _OUTAGE.search(text):
        return Fault("agent_outage", f"{what}: {text}")
    return AgentFault("crash", f"{what}: {text}")


def raise_if_error(reply: dict[str, Any]) -> None:
    """Only what the reply says of itself counts: its steps may fail, and the agent recover."""
    get = reply.get
    if error := stated_error(reply) or stated_error(get("metadata")) or stated_error(get("meta")):
        raise crash({key: reply[key] for key in ("message", "detail") if get(key)} | {"error": error})
    if not _SIGNS.keys().isdisjoint(reply) and any(
        shows_failure(reply[key]) for key, shows_failure in _SIGNS.items() if key in reply
    ):
        raise crash(reply)
    if get("__interrupt__"):
        raise AgentFault(
            "paused", f"The graph stopped to wait for a person: {as_text(reply['__interrupt__'])}"
        )


def stated_error(reply: Any) -> Any:
    if not isinstance(reply, dict) or reply.keys().isdisjoint(_ERROR_KEYS):
        return None
    stated = filter(None, map(reply.get, _ERROR_KEYS))
    return next((error for error in stated if not isinstance(error, dict) or any(error.values())), None)


def is_failed(status: Any) -> bool:
    return isinstance(status, str) and status.lower() in _FAILED


def is_error_kind(kind: Any) -> bool:
    """Such as `error`, `RUN_ERROR` or `response.failed`."""
    return isinstance(kind, str) and bool(_ERROR_KIND.fullmatch(kind[:64].lower()))


def ended_in_error(ending: Any) -> bool:
    return is_error_kind(first(ending, "finish_reason", "finishReason", "stop_reason"))


def _is_stopped(status: Any) -> bool:
    if isinstance(status, dict):
        status = first(status, "state", "code")
    text = str(status).lower().replace(" ", "_") if isinstance(status, str | int) else ""
    return is_error_kind(text) or bool(_HTTP_FAILURE.match(text.replace("_", " ")))


_SIGNS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("success", "ok"), lambda value: value is False),
    **dict.fromkeys(("is_error", "isError", "failed"), lambda value: value is True),
    **dict.fromkeys(("status", "statusCode", "status_code", "http_status"), _is_stopped),
    **dict.fromkeys(("type", "subtype", "finish_reason", "finishReason", "stop_reason"), is_error_kind),
    "choices": lambda choices: any(ended_in_error(it) or stated_error(it) for it in objects(choices)[:1]),
}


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
