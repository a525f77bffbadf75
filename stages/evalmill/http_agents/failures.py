"""The ways in which what an agent sent can be no answer."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from evalmill._util.outages import tells_of_outage
from evalmill.errors import AgentFault, Fault, TaskError
from evalmill.execute.replies.data import Data, as_text, first, first_object


class BadReply(Fault):
    """A reply that cannot be read. The run's settings may be to blame, so it is no verdict on the agent."""

    def __init__(self, problem: str, reply: Any, kind: str = "bad_reply") -> None:
        super().__init__(kind, f"{problem} It sent: {as_text(reply)[:20_000] or '(nothing)'}")


def broken_stream(problem: str, last: Any) -> BadReply:
    return BadReply(problem, last, "broken_stream")


_SAYS_NOTHING_OF_THE_AGENT = re.compile(
    r"quota|api[ _]?key|userinterrupt|userrollback|cancelled[ _]?error", re.I
)
_FAILED = ("error", "errored", "failed", "failure", "fail", "exception", "crashed")
CANCELLED = ("cancelled", "canceled")
_STOPPED = (*_FAILED, *CANCELLED, "timeout", "timed_out", "timedout", "aborted", "interrupted")
_ERROR_KIND = re.compile(rf"error([._].*)?|(?!(.*_)?(no|without|with)_?error).*({'|'.join(_STOPPED)})")
_ERROR_KEYS = ("error", "errors", "__error__", "error_message", "errorMessage", "error_msg", "exception")
_HTTP_FAILURE = re.compile(r"[45]\d\d\b")


def crash(error: Any, what: str = "The agent reported an error") -> TaskError:
    """Classify an error that the agent itself reports: a crash, unless it tells of an outage."""
    text = as_text(error)[:20_000]
    if tells_of_outage(text) or _SAYS_NOTHING_OF_THE_AGENT.search(text):
        return Fault("agent_outage", f"{what}: {text}")
    return AgentFault("crash", f"{what}: {text}")


def raise_if_error(reply: Data) -> None:
    """Raise the error that a reply states of itself. Its steps do not count, since the agent may recover."""
    for key, value in reply.items():
        if key in _SIGNS and _SIGNS[key](value):
            raise _failure_in(reply)


def _failure_in(reply: Data) -> TaskError:
    get = reply.get
    if error := stated_error(reply) or stated_error(get("metadata")) or stated_error(get("meta")):
        return crash({key: reply[key] for key in ("message", "detail") if get(key)} | {"error": error})
    if waits_for := get("__interrupt__"):
        return AgentFault("paused", f"The graph stopped to wait for a person: {as_text(waits_for)}")
    return crash(reply)


def stated_error(reply: Any) -> Any:
    if not isinstance(reply, dict):
        return None
    return next(filter(_says_something, map(reply.get, _ERROR_KEYS)), None)


def _says_something(error: Any) -> bool:
    return any(error.values()) if isinstance(error, dict) else bool(error)


def is_failed(status: Any) -> bool:
    return isinstance(status, str) and status.lower() in _FAILED


def is_error_kind(kind: Any) -> bool:
    """Whether a name tells of a failure, such as `error`, `RUN_ERROR` or `response.failed`."""
    return isinstance(kind, str) and _is_error_name(kind[:64])


@lru_cache(256)
def _is_error_name(name: str) -> bool:
    return bool(_ERROR_KIND.fullmatch(name.lower()))


def ended_in_error(ending: Any) -> bool:
    return is_error_kind(first(ending, "finish_reason", "finishReason", "stop_reason"))


def _is_stopped(status: Any) -> bool:
    if isinstance(status, dict):
        status = first(status, "state", "code")
    text = str(status).lower().replace(" ", "_") if isinstance(status, str | int) else ""
    return is_error_kind(text) or bool(_HTTP_FAILURE.match(text.replace("_", " ")))


def _is_failed_choice(choices: Any) -> Any:
    choice = first_object(choices)
    return ended_in_error(choice) or stated_error(choice)


_SIGNS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_ERROR_KEYS, _says_something),
    **dict.fromkeys(("metadata", "meta"), stated_error),
    "__interrupt__": bool,
    **dict.fromkeys(("success", "ok"), lambda value: value is False),
    **dict.fromkeys(("is_error", "isError", "failed"), lambda value: value is True),
    **dict.fromkeys(("status", "statusCode", "status_code", "http_status"), _is_stopped),
    **dict.fromkeys(("type", "subtype", "finish_reason", "finishReason", "stop_reason"), is_error_kind),
    "choices": _is_failed_choice,
}
