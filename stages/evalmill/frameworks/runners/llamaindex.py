# mypy: disable-error-code="import-not-found"
from typing import Any

import anyio
from llama_index.core.agent.workflow import AgentOutput, ToolCallResult
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.tools import FunctionTool, ToolMetadata

from evalmill._util.jsonio import plain
from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool, ask
from evalmill.records import Message, text_of


class LlamaIndexRunner(FrameworkRunner):
    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        metadata = ToolMetadata(tool.description, tool.name)
        metadata.get_parameters_dict = lambda: tool.parameters
        return FunctionTool(tool.call_sync, metadata, tool.call)

    def start(self, history: list[Message]) -> None:
        said = [ChatMessage(role=message["role"], content=text_of(message)) for message in history]
        self._memory = ChatMemoryBuffer.from_defaults(said, llm=getattr(self.agent, "llm", None))

    async def reply(self, content: Any) -> Any:
        if not self.reminds:
            self._memory.reset()
        run = self.agent.run(user_msg=content, **{"memory": self._memory, **self.options})
        speaker = None
        try:
            async for event in run.stream_events():
                if isinstance(event, AgentOutput):
                    speaker = event.current_agent_name if hasattr(self.agent, "agents") else None
                    self._note_output(event, speaker)
                elif isinstance(event, ToolCallResult):
                    output = event.tool_output
                    self.tool_gave(event.tool_id, output.content, failed=output.is_error, agent=speaker)
            result = await run
        finally:
            if not run.is_done():  # The workflow runs in tasks of its own, which a timeout does not reach.
                with anyio.CancelScope(shield=True):
                    await run.cancel_run()
        return getattr(result, "structured_response", None) or str(result)

    def _note_output(self, event: Any, speaker: str | None) -> None:
        asks = [ask(call.tool_id, call.tool_name, call.tool_kwargs) for call in event.tool_calls]
        self.said(event.response.content, asks, speaker)
        raw = plain(event.raw)
        raw = raw if isinstance(raw, dict) else {}
        usage = raw.get("usage") or {}
        self.used(
            raw.get("model"),
            usage.get("prompt_tokens", usage.get("input_tokens")),
            usage.get("completion_tokens", usage.get("output_tokens")),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            agent=speaker,
        )
