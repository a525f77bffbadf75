"""Which of a model's requests go to the Responses API, and not to chat completions."""

import re
from typing import Any

from evalmill.cost.catalog import Row
from evalmill.errors import Halted, Rejected, TaskError
from evalmill.models.endpoint import lacks_path

PREFIX = "responses/"
_VERSION = r"(?:ft:)?gpt-(\d)(?:\.(\d+))?(?![\d.])"
_POINTS_TO_RESPONSES = r"(?i)/responses\b|\bresponses (api|endpoint)"


def without_api(model: str) -> str:
    """A model's full name without the `responses/` that asks for that API."""
    prefix, slash, name = model.partition("/")
    return prefix + slash + name.removeprefix(PREFIX)


class ResponsesChoice:
    """Chooses by a model's name and its row in the table, and then by what its server refuses."""

    def __init__(self, model: str, row: Row) -> None:
        prefix, _, name = model.partition("/")
        self._is_asked_for = name.startswith(PREFIX)
        self._row = row if prefix == "openai" else {}
        endpoints = self._row.get("supported_endpoints") or ()
        lacks_chat = "/v1/responses" in endpoints and "/v1/chat/completions" not in endpoints
        self.is_always = self._is_asked_for or lacks_chat or self._row.get("mode") == "responses"
        found = re.match(_VERSION, name) if prefix == "openai" else None
        self._version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
        self._is_for_tools = self._is_absent = self.has_answered = False

    def may_take(self, body: bytes) -> bool:
        """False for most requests that need not go there, without parsing them."""
        if self._is_absent or self.is_always:
            return not self._is_absent
        return (self._is_for_tools or self._version >= (5, 0)) and (
            b'"tools":' in body or b'"reasoning' in body
        )

    def takes(self, request: dict[str, Any]) -> bool:
        effort = request.get("reasoning_effort")
        if self.is_always or effort == "max" or isinstance(effort, dict) or request.get("reasoning"):
            return True
        if any(isinstance(each, dict) and "reasoning_items" in each for each in request["messages"]):
            return True
        if not request.get("tools") or self._is_for_tools:
            return bool(request.get("tools"))
        # Chat completions refuse tools to these models while they reason.
        if effort:
            return self._version >= (5, 4) and effort != "none"
        return self._version >= (5, 6) and self._row.get("default_reasoning_effort") != "none"

    def heeds_chat(self, fault: TaskError, body: bytes) -> bool:
        """Whether a refusal by chat completions sends this request, and its like, to the Responses API."""
        is_refusal = isinstance(fault, Rejected | Halted) and not self._is_absent
        if not (is_refusal and re.search(_POINTS_TO_RESPONSES, fault.message)):
            return False
        if b'"tools":' in body:
            self._is_for_tools = True
        else:
            self.is_always = True
        return True

    def heeds_responses(self, fault: TaskError) -> bool:
        """Whether a refusal shows a server with no Responses API, such as a gateway that translates by itself."""
        is_missing = lacks_path(fault)
        if is_missing and not (self._is_asked_for or self.has_answered):
            self._is_absent = True
        return is_missing and self._is_absent
