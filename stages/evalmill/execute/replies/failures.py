"""The errors that an agent states in its reply, whatever kind of agent it is."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from evalmill._util.outages import tells_of_outage
from evalmill.errors import AgentFault, Fault, TaskError
from evalmill.execute.replies.data import Data, as_text, first, first_object
from evalmill.execute.replies.turn import has_details
from evalmill.records import ANSWER_KEYS

_SAYS_NOTHING_OF_THE_AGENT = (
    r"(?i)quota|api[ _]?key|userinterrupt|userrollback|cancelled[ _]?error|(?<!line )\b(429|50[234]|529)\b"
)
_FAILED = ("error", "errored", "failed", "failure", "fail", "exception", "crashed")
CANCELLED = ("cancelled", "canceled")
_STOPPED = (*_FAILED, *CANCELLED, "timeout", "timed_out", "timedout", "aborted", "interrupted")
_ERROR_KIND = rf"error([._].*)?|(?!(.*_)?(no|without|with)_?error).*({'|'.join(_STOPPED)})"
_ERROR_KEYS = ("error", "errors", "__error__", "error_message", "errorMessage", "error_msg", "exception")
_ERROR_FIELDS = {"status", "type", "message", "detail", "details", "reason", "code", "traceback"}


def crash(error: Any, what: str = "The agent reported an error") -> TaskError:
    """Classify an error that the agent itself reports: a crash, unless it tells of an outage."""
    text = as_text(error)[:20_000]
    if tells_of_outage(text) or re.search(_SAYS_NOTHING_OF_THE_AGENT, text):
        return Fault("agent_outage", f"{what}: {text}")
    return AgentFault("crash", f"{what}: {text}")


def raise_if_error(reply: Data) -> None:
    """Raise the error that a reply states of itself. Its steps do not count, since the agent may recover."""
    if _has_sign(reply):
        raise _failure_in(reply)


def raise_if_no_answer(data: Data) -> None:
    """Raise the error in data that may be a structured answer, and so tell of a failed payment or the like."""
    answer = first(data, *ANSWER_KEYS)
    if _has_sign(data):
        failure = _failure_in(data)
        is_reply = has_details(data) or (not data.keys().isdisjoint(ANSWER_KEYS) and answer in (None, ""))
        if is_reply or _is_error(data) or (answer is None and not isinstance(failure, AgentFault)):
            raise failure
    if isinstance(answer, dict) and _is_error(answer):
        raise crash(answer)


def _has_sign(reply: Data) -> bool:
    return any(key in _SIGNS and _SIGNS[key](value) for key, value in reply.items())


def _is_error(value: Data) -> bool:
    said = [str(value.get(key)).lower() for key in ("status", "type")]
    if "error" in said or first(value, "is_error", "isError") is True or _says_something(value.get("error")):
        return True
    is_bare = value.keys() <= _ERROR_FIELDS | {"error_message", "exception"}
    return is_bare and bool(stated_error(value) or is_failed(value.get("status")))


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
    if isinstance(error, str):
        return error.strip().lower() not in ("", "none", "null", "nan", "false", "0")
    # A fraction is a measurement's error.
    return any(error.values()) if isinstance(error, dict) else bool(error) and not isinstance(error, float)


def is_failed(status: Any) -> bool:
    return isinstance(status, str) and status.lower() in _FAILED


def is_error_kind(kind: Any) -> bool:
    """Whether a name tells of a failure, such as `error`, `RUN_ERROR` or `response.failed`."""
    return isinstance(kind, str) and _is_error_name(kind[:64])


@lru_cache(256)
def _is_error_name(name: str) -> bool:
    return bool(re.fullmatch(_ERROR_KIND, name.lower()))


def ended_in_error(ending: Any) -> bool:
    return is_error_kind(first(ending, "finish_reason", "finishReason", "stop_reason"))


def _is_stopped(status: Any) -> bool:
    if isinstance(status, dict):
        status = first(status, "state", "code")
    text = str(status).lower().replace(" ", "_") if isinstance(status, str | int) else ""
    return is_error_kind(text) or bool(re.match(r"[45]\d\d\b", text.replace("_", " ")))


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
