"""What an agent is asked in one turn of a conversation."""

from typing import Any

from msgspec import Struct

from evalmill.records import Message, Task


class TurnRequest(Struct):
    """What the agent is asked in one turn."""

    query: str
    context: dict[str, Any]
    history: list[Message]
    """What was said before, each with a `role` and text as its `content`."""
    task: Task
    thread_id: str
    """evalmill's id for the conversation, new for each try of a task."""
    session: Any = None
    """What the last answer left for carrying on, such as the server's id for the conversation."""
    is_last: bool = True

    async def own_thread_id(self) -> str:
        return self.thread_id

    @property
    def messages(self) -> list[Message]:
        return [*self.history, {"role": "user", "content": self.query}]

    @property
    def full_context(self) -> dict[str, Any]:
        """The context, with the history where EvalView puts it."""
        return self.context | {"conversation_history": self.history} if self.history else self.context
