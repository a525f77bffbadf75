"""The base of each framework's runner."""

import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from evalmill._util.jsonio import encode, loads_exact
from evalmill.context import Context
from evalmill.errors import UsageError
from evalmill.records import Call, Message, ToolCall, Usage, text_of
from evalmill.tools.tool import Tool

_in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class TaskTool:
    """One of the task's tools, to be called with keywords."""

    def __init__(self, ctx: Context, tool: Tool) -> None:
        self._tools = ctx.tools
        self.name, self.description, self.parameters = tool.name, tool.description, tool.parameters

    async def call(self, /, **arguments: Any) -> str:
        return await self.call_with(arguments)

    async def call_with(self, arguments: dict[str, Any] | str) -> str:
        return (await self._tools.call(self.name, arguments)).text

    def call_sync(self, /, **arguments: Any) -> str:
        return self.outcome(arguments).text

    def outcome(self, arguments: dict[str, Any]) -> ToolCall:
        """Call the tool, without the None that frameworks pass for what the model left out."""
        needed = self.parameters.get("required", ())
        given = {name: value for name, value in arguments.items() if value is not None or name in needed}
        return self._tools.call_sync(self.name, given)


class Transcript:
    """Messages in OpenAI's form, and the tool calls that they hold."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tool_calls: list[ToolCall] = []
        self._asked: dict[str, tuple[str, Any, str | None]] = {}

    def note(self, message: Message, agent: str | None = None, *, failed: bool = False) -> None:
        """Add a message in OpenAI's form. A tool's result completes the call that asked for it."""
        self.messages.append(message | {"agent": agent} if agent else message)
        for ask in message.get("tool_calls") or ():
            match ask:
                case {"id": str(call_id), "function": {"name": str(name), "arguments": arguments}}:
                    self._asked[call_id] = name, _decoded(arguments), agent
        if asked := self._asked.pop(str(message.get("tool_call_id")), None):
            (name, arguments, asker), text = asked, text_of(message)
            result, error = (None, text) if failed else (text, None)
            self.tool_calls.append(
                ToolCall(name, arguments, result, error, message["tool_call_id"], agent=asker)
            )


class FrameworkRunner(Transcript, ABC):
    """Drives one framework's agent through one conversation, and notes what it did."""

    keeps_state: ClassVar[bool] = False
    """The agent object holds its conversation, so two tasks must never share one."""
    reports_totals: ClassVar[bool] = False
    """Its `calls` are sums over several model calls."""
    takes_images: ClassVar[bool] = False
    reminds = True
    """It hands the earlier turns to an agent that does not keep them itself."""

    def __init__(self, agent: Any, options: dict[str, Any], history: list[Message]) -> None:
        super().__init__()
        if self.keeps_state:
            if id(agent) in _in_use:
                raise UsageError(
                    f"This {type(agent).__name__} has been used before, so one task would see another's "
                    "conversation. Build a new one for each task, inside the factory or setup_agents."
                )
            _in_use[id(agent)] = agent
        self.agent = agent
        self.options = options
        """Keywords for the framework's own run method."""
        self.messages += history
        self.calls: list[Call] = []
        self.start(history)

    def start(self, history: list[Message]) -> None:
        """Prepare the agent, given what was said before its first turn."""

    @staticmethod
    @abstractmethod
    def native_tool(tool: TaskTool) -> Any:
        """The tool, as the framework's agents take one."""

    @abstractmethod
    def reply(self, content: Any) -> Any:
        """The agent's answer to the user's message, which `messages` already ends with. Sync or async."""

    def said(self, text: str | None, asks: list[Message] | None = None, agent: str | None = None) -> None:
        self.note({"role": "assistant", "content": text, **({"tool_calls": asks} if asks else {})}, agent)

    def tool_gave(self, call_id: str, result: Any, *, failed: bool = False, agent: str | None = None) -> None:
        message = {"role": "tool", "tool_call_id": call_id, "content": as_text(result)}
        self.note(message, agent, failed=failed)

    def used(self, model: Any, *tokens: int | None, agent: str | None = None) -> None:
        """Note a call's tokens: in, out, cached and reasoning. Frameworks give zeros for unknown counts."""
        usage = Usage(*tokens) if any(tokens) else Usage()
        self.calls.append(Call("agent", None if model is None else str(model), usage, agent=agent))


def ask(call_id: str, name: str, arguments: Any) -> Message:
    """One entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": as_text(arguments)}}


def as_text(value: Any) -> str:
    return str(value) if isinstance(value, str) else encode(value).decode()


def _decoded(arguments: Any) -> Any:
    try:
        return loads_exact(arguments)
    except (TypeError, ValueError):
        return arguments
