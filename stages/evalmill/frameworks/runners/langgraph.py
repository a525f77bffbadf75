# mypy: disable-error-code="import-not-found, misc"
import uuid
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import convert_to_messages, convert_to_openai_messages
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import StructuredTool

from evalmill.errors import UsageError
from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool
from evalmill.records import Message, text_of


class LangGraphRunner(FrameworkRunner):
    takes_images = True

    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        return StructuredTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.parameters,
            func=tool.call_sync,
            coroutine=tool.call,
        )

    def start(self, history: list[Message]) -> None:
        self._graph = self.agent.compile() if hasattr(self.agent, "compile") else self.agent
        self._unsent = convert_to_messages(history)
        self._known: set[str] = set()
        ours = {"configurable": {"thread_id": uuid.uuid4().hex}, "callbacks": [_Meter(self)]}
        self._config = merge_configs(ours, self.options.pop("config", None))
        self._state = self.options.pop("state", {})

    async def reply(self, content: Any) -> Any:
        sent = [*self._unsent, *convert_to_messages([{"role": "user", "content": content}])]
        for message in sent:
            message.id = message.id or uuid.uuid4().hex
            self._known.add(message.id)
        state, before = {**self._state, "messages": sent}, len(self.messages)
        states = self._graph.astream(state, self._config, stream_mode="values", **self.options)
        async for state in states:
            self._note_news(state)
        # A graph with a checkpointer remembers for itself.
        self._state = state if self.reminds and not self._graph.checkpointer else {}
        self._unsent = convert_to_messages(self._state.get("messages", ()))
        if state.get("structured_response") is not None:
            return state["structured_response"]
        last = self.messages[-1]
        return text_of(last) if len(self.messages) > before and not last.get("tool_calls") else None

    def _note_news(self, state: Any) -> None:
        if not isinstance(state, dict) or "messages" not in state:
            raise UsageError(
                "The graph's state has no `messages`. Use MessagesState, or write a Python agent."
            )
        state["messages"] = convert_to_messages(state["messages"])
        for message in state["messages"]:
            message.id = message.id or uuid.uuid4().hex
            if message.id not in self._known:
                self._known.add(message.id)
                agent = message.name if message.type == "ai" else None
                for converted in convert_to_openai_messages([message]):
                    self.note(converted, agent, failed=getattr(message, "status", None) == "error")


class _Meter(BaseCallbackHandler):
    """Hears of every model call, also of those whose reply never reaches the graph's state."""

    run_inline = True

    def __init__(self, runner: FrameworkRunner) -> None:
        self._runner = runner

    def on_llm_end(self, response: Any, **_: Any) -> None:
        message = getattr(response.generations[0][0], "message", None)
        usage = getattr(message, "usage_metadata", None) or {}
        self._runner.used(
            getattr(message, "response_metadata", {}).get("model_name"),
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            usage.get("input_token_details", {}).get("cache_read"),
            usage.get("output_token_details", {}).get("reasoning"),
        )
