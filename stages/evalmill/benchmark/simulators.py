"""Asking a model for a tool's result or a user's message."""

import json  # Replies may hold NaN, and stored calls are keyed by how it writes numbers into prompts.
import re
import time
from typing import Any, ClassVar

from evalmill._util.jsonio import plain
from evalmill.benchmark import scope
from evalmill.benchmark.components import TraceableMixin
from evalmill.benchmark.errors import (
    SimulatorError,
    ToolSimulatorError,
    UserSimulatorError,
)
from evalmill.benchmark.history import now
from evalmill.benchmark.models import ModelAdapter
from evalmill.errors import TaskError, UsageError
from evalmill.records import Message, Role

_FIRST_PAUSE_S = 0.1

_TOOL_PROMPT = """You play a software tool. Make up what it would return for this call, and keep it realistic.

Name: {{name}}
Description: {{description}}
Parameters: {{inputs}}
Arguments of this call: {{input_value_dict}}

Reply with one JSON object: {"text": what the tool returns, "details": {the facts in that text, by name}}"""

_USER_PROMPT = """You play a person who is talking to an assistant. Write that person's next message.
Stay in character, and invent no facts beyond those given here.

Who you are: {{user_profile}}
Your situation: {{scenario}}
{{early_stopping_instructions}}{{tool_instructions}}
The conversation so far, in which you are the user:
{{conversation_history}}

Reply with one JSON object: {"text": your next message}"""


class _Simulator(TraceableMixin):
    _role: ClassVar[Role]
    _error: ClassVar[type[SimulatorError]]

    def __init__(
        self, model: ModelAdapter, template: str, max_try: int, generation_params: dict[str, Any] | None
    ) -> None:
        self.model, self.template, self.max_try = model, template, max_try
        self.generation_params = generation_params or {}
        self.logs: list[dict[str, Any]] = []

    def gather_traces(self) -> dict[str, Any]:
        good = sum(log["status"] == "Successful" for log in self.logs)
        counts = {
            "total_calls": len(self.logs),
            "successful_calls": good,
            "failed_calls": len(self.logs) - good,
        }
        return super().gather_traces() | counts | {"simulator_type": type(self).__name__, "logs": self.logs}

    def _ask(self, slots: dict[str, str], given: Any, params: dict[str, Any] | None) -> dict[str, Any]:
        """The model's first usable reply. Remembered ones use up no try, or a resume would fail on them."""
        prompt = re.sub(r"\{\{(\w+)\}\}", lambda slot: slots.get(slot[1], slot[0]), self.template)
        current, tries = scope.current.get(), 0
        while True:
            log = {
                "timestamp": now(),
                "input": given,
                "raw_output": None,
                "status": "Successful",
                "error": None,
            }
            self.logs.append(log)
            try:
                with scope.acting_as(self._role):
                    log["raw_output"] = text = self.model.generate(
                        prompt, self.generation_params | (params or {})
                    )
                return _parsed(text)
            except (TaskError, UsageError):  # evalmill has done all the retrying there is to do.
                raise
            except Exception as error:
                log.update(
                    status="ModelParsingError" if log["raw_output"] else "ModelCallError", error=str(error)
                )
                if current and current.last_from_cache:
                    continue
                if (tries := tries + 1) >= self.max_try:
                    message = f"The simulated {self._role} gave no usable reply in {tries} tries: {error}"
                    raise self._error(message, tries, str(error), self.logs) from error
                time.sleep(_FIRST_PAUSE_S * 2 ** (tries - 1))


def _parsed(text: str) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(text[text.index("{") : text.rindex("}") + 1])
    if not (reply.get("tool_calls") or (isinstance(reply.get("text"), str) and reply["text"].strip())):
        raise ValueError("The reply has no `text`.")
    return reply


def _shown(value: Any) -> str:
    return json.dumps(plain(value), indent=2, ensure_ascii=False)


class ToolLLMSimulator(_Simulator):
    """A tool whose results a model makes up."""

    _role, _error = "tool", ToolSimulatorError

    def __init__(
        self,
        model: ModelAdapter,
        tool_name: str,
        tool_description: str,
        tool_inputs: Any,
        template: str | None = None,
        max_try: int = 3,
        generation_params: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(model, template or _TOOL_PROMPT, max_try, generation_params)
        self.tool_name, self.tool_description, self.tool_inputs = tool_name, tool_description, tool_inputs

    def __call__(self, generation_params: dict[str, Any] | None = None, **inputs: Any) -> tuple[str, Any]:
        slots = {"name": self.tool_name, "description": self.tool_description}
        slots |= {"inputs": _shown(self.tool_inputs), "input_value_dict": _shown(inputs)}
        reply = self._ask(slots, inputs, generation_params)
        return reply.get("text", ""), reply.get("details", {})


class UserLLMSimulator(_Simulator):
    """Has a model write a user's next message."""

    _role, _error = "user", UserSimulatorError

    def __init__(
        self,
        model: ModelAdapter,
        user_profile: Any,
        scenario: str,
        template: str | None = None,
        max_try: int = 3,
        generation_params: dict[str, Any] | None = None,
        stop_token: str | None = None,
        early_stopping_condition: str | None = None,
    ) -> None:
        super().__init__(model, template or _USER_PROMPT, max_try, generation_params)
        stopping = f"End your message with {stop_token} once this holds: {early_stopping_condition}\n"
        self._slots = {"user_profile": _shown(user_profile), "scenario": scenario}
        self._slots["early_stopping_instructions"] = stopping if stop_token else ""

    def __call__(
        self, conversation_history: list[Message], generation_params: dict[str, Any] | None = None
    ) -> str:
        return str(self.reply(conversation_history, generation_params).get("text", ""))

    def reply(
        self, history: list[Message], params: dict[str, Any] | None = None, tools: str = ""
    ) -> dict[str, Any]:
        said = "".join(f"{message['role']}: {message.get('content')}\n" for message in history)
        slots = self._slots | {"conversation_history": said, "tool_instructions": tools}
        return self._ask(slots, len(history), params)
