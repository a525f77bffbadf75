"""What an event's name says about it, and whose message it is part of."""

import re
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from evalmill.http_agents.data import Data, first
from evalmill.http_agents.events import Event
from evalmill.http_agents.failures import is_error_kind
from evalmill.http_agents.messages import role_of

OTHERS = ("user", "tool", "system", "developer")
FINALS = ("final_message", "message_complete", "final", "final_answer")

_ASIDES = re.compile(
    r"(\w+_)?(start(ed)?|status|thinking|thought|reasoning|ping|heartbeat|keep_?alive|progress)(_\w+)?"
    r"|step_complete|log|debug|info|warning|connected|sources|citations|tool_\w+|tts_\w+"
    r"|response_\w+_done|response_\w+_(arguments|code|input)_delta"
)
_STEPS = re.compile(r"tool|function|_call|mcp|step|node|retry|attempt|subagent")
_ENDS = ("end", "done", "complete", "completed", "finish", "message_end", "message_stop")
_CLOSINGS = (*_ENDS, *FINALS, "response_completed", "response_incomplete", "run_finished")
# Anthropic's, OpenAI Responses' and AG-UI's streams mark their end. Each is known by its first event.
_OPENINGS: dict[str, Callable[[Data], bool]] = {
    "message_start": lambda data: isinstance(data.get("message"), dict),
    "response_created": lambda data: "response" in data,
    "run_started": lambda data: "runId" in data,
}
_ENDINGS: dict[str, Callable[[Data], object]] = {
    "message_delta": lambda data: data.get("delta"),
    "response_incomplete": lambda data: first(data.get("response"), "incomplete_details"),
}


class Kind(Struct, frozen=True, kw_only=True):
    name: str
    failure: str
    """Whichever of the event's two names tells of a failure, if one does."""
    is_step: bool
    """About a part of the work, from whose failure the agent may recover."""
    is_aside: bool
    is_status: bool
    is_unnamed: bool
    is_end: bool
    may_be_text: bool
    opens_answer: Callable[[Data], bool] | None
    ends_answer: bool
    ends_stream: bool
    ending_at: Callable[[Data], object] | None
    """Finds the part that says why the model stopped."""


def kind_of(event: Event) -> Kind:
    data, name = event.data, event.name and event.name[:64]
    stated = data.get("type") or data.get("event") if isinstance(data, dict) else None
    return _kind(str(stated)[:64] if stated else name or "", name)


@lru_cache(256)
def _kind(stated: str, event_name: str | None) -> Kind:
    name = re.sub("[-.]", "_", stated.lower())
    failure = next((each.lower() for each in (event_name or "", name) if is_error_kind(each)), "")
    is_aside = bool(_ASIDES.fullmatch(name))
    return Kind(
        name=name,
        failure=failure,
        is_step=bool(_STEPS.search(failure or name)),
        is_aside=is_aside,
        is_status="status" in name or "progress" in name,
        is_unnamed=name in ("", "message", "data"),
        is_end=name in _ENDS,
        may_be_text=not (is_aside or name in (*_ENDS, *OTHERS, "metadata")),
        opens_answer=_OPENINGS.get(name),
        ends_answer=name in _CLOSINGS,
        ends_stream=name in ("end", "done"),
        ending_at=_ENDINGS.get(name),
    )


def inner_of(data: Data) -> Data:
    inner = data.get("data")
    return inner if isinstance(inner, dict) else data


class Speakers:
    """Only a message's first piece says whose it is."""

    def __init__(self) -> None:
        self._roles: dict[str, str] = {}

    def of(self, kind: Kind, data: Data, inner: Data, choice: Data | None) -> tuple[str, Data]:
        """Whose message an event is part of, and the part of the event that holds that message."""
        holder = choice or inner
        message_id = "chunk" if choice else holder.get("messageId") or holder.get("message_id")
        for part in (holder.get("delta"), holder.get("message"), holder, data):
            if isinstance(part, dict) and (part.get("role") or ("type" in part and role_of(part) in OTHERS)):
                role = role_of(part)
                if message_id:
                    self._roles[str(message_id)] = role
                return role, part
        if kind.name in OTHERS:
            return kind.name, {}
        return self._roles.get(str(message_id), "assistant") if message_id else "assistant", {}
