# mypy: disable-error-code="import-not-found"
from typing import Any

import agents
from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool, ask
from evalmill.records import Message, text_of


class OpenAIAgentsRunner(FrameworkRunner):
    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        async def invoke(_: Any, arguments: str) -> str:
            return await tool.call_with(arguments)

        return agents.FunctionTool(
            tool.name, tool.description, tool.parameters, invoke, strict_json_schema=False
        )

    def start(self, history: list[Message]) -> None:
        self._items = [{"role": message["role"], "content": text_of(message)} for message in history]
        self._speaker = self.agent

    async def reply(self, content: Any) -> Any:
        # Left to itself, the SDK uploads every conversation to OpenAI's dashboard.
        options = {"run_config": agents.RunConfig(tracing_disabled=True), **self.options}
        items = [*self._items, {"role": "user", "content": content}]
        try:
            result = await agents.Runner.run(self._speaker, items, **options)
        except agents.AgentsException as error:
            if error.run_data:
                self._note_run(error.run_data)
            raise
        self._note_run(result)
        self._items, self._speaker = result.to_input_list(), result.last_agent
        return result.final_output

    def _note_run(self, run: Any) -> None:
        for item in run.new_items:
            speaker = item.agent.name if self.agent.handoffs else None
            raw = item.to_input_item()
            if isinstance(item, agents.MessageOutputItem):
                self.said(agents.ItemHelpers.text_message_output(item), agent=speaker)
            elif raw.get("type") == "function_call":
                self.said(None, [ask(raw["call_id"], raw["name"], raw["arguments"])], speaker)
            elif raw.get("type") == "function_call_output":
                self.tool_gave(raw["call_id"], raw["output"], agent=speaker)
        model = None if self.agent.handoffs else getattr(self.agent.model, "model", self.agent.model)
        # These include the calls of agents that are used as tools.
        for usage in run.context_wrapper.usage.request_usage_entries:
            cached = usage.input_tokens_details.cached_tokens
            reasoning = usage.output_tokens_details.reasoning_tokens
            self.used(model, usage.input_tokens, usage.output_tokens, cached, reasoning)
