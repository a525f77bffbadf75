# mypy: disable-error-code="import-not-found"
from typing import Any

from pydantic_ai import Tool, capture_run_messages
from pydantic_ai.messages import ModelRequest, ModelResponse, SystemPromptPart, TextPart, UserPromptPart

from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool, ask
from evalmill.records import Message, text_of


class PydanticAIRunner(FrameworkRunner):
    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        return Tool.from_schema(tool.call, tool.name, tool.description, tool.parameters)

    def start(self, history: list[Message]) -> None:
        self._history = [_converted(message) for message in history]

    async def reply(self, content: Any) -> Any:
        with capture_run_messages() as messages:
            try:
                result = await self.agent.run(content, message_history=self._history, **self.options)
            finally:
                for message in messages[_after_last_prompt(messages, content) :]:
                    self._note(message)
        self._history = result.all_messages()
        return result.output

    def _note(self, message: Any) -> None:
        if message.kind == "response":
            asks = [ask(call.tool_call_id, call.tool_name, call.args or {}) for call in message.tool_calls]
            self.said(message.text, asks)
            usage = message.usage
            tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
            self.used(message.model_name, *tokens, usage.details.get("reasoning_tokens"))
            return
        for part in message.parts:
            if part.part_kind in ("tool-return", "retry-prompt") and part.tool_name:
                self.tool_gave(part.tool_call_id, part.content, failed=part.part_kind == "retry-prompt")
            elif part.part_kind == "retry-prompt":
                self.note({"role": "user", "content": part.model_response()})


def _after_last_prompt(messages: list[Any], prompt: str) -> int:
    """The framework merges and trims its history, so this turn's start is found by its prompt."""
    places = (
        place
        for place, message in enumerate(messages, 1)
        if any(part.part_kind == "user-prompt" and part.content == prompt for part in message.parts)
    )
    return max(places, default=len(messages))


def _converted(message: Message) -> Any:
    if message["role"] == "assistant":
        return ModelResponse([TextPart(text_of(message))])
    part = SystemPromptPart if message["role"] == "system" else UserPromptPart
    return ModelRequest([part(text_of(message))])
