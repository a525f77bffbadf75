# mypy: disable-error-code="import-not-found"
import copy
from typing import Any

from camel.messages import BaseMessage
from camel.toolkits import FunctionTool
from camel.types import OpenAIBackendRole, RoleType

from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool, ask
from evalmill.records import Message, text_of


class CamelRunner(FrameworkRunner):
    keeps_state = True
    reports_totals = True

    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return FunctionTool(tool.call_sync, {"type": "function", "function": copy.deepcopy(function)})

    def start(self, history: list[Message]) -> None:
        self.agent.step_timeout = None  # It would count a wait for quota against the agent, unlike --timeout.
        for message in history:
            kind = RoleType.ASSISTANT if message["role"] == "assistant" else RoleType.USER
            said = BaseMessage(message["role"], kind, None, text_of(message))
            self.agent.update_memory(said, OpenAIBackendRole(message["role"]))

    def reply(self, content: Any) -> Any:
        response = self.agent.step(content, **self.options)
        for call in response.info.get("tool_calls") or ():
            self.said(None, [ask(call.tool_call_id, call.tool_name, call.args)])
            failed = isinstance(call.result, str) and call.result.startswith("Tool execution failed")
            self.tool_gave(call.tool_call_id, call.result, failed=failed)
        usage = response.info.get("usage") or {}
        self.used(self.agent.model_type, usage.get("prompt_tokens"), usage.get("completion_tokens"))
        if not response.msgs:
            return None
        self.said(response.msgs[0].content)
        return response.msgs[0].parsed or response.msgs[0].content
