"""Records of messages and of tool calls."""

import uuid
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec import to_builtins

from evalmill.records import Message


def now() -> str:
    stamp: str = to_builtins(datetime.now())  # The same as `isoformat`, in half the time.
    return stamp


class MessageHistory(list[Message]):
    """Messages in OpenAI's form, each with a `timestamp`."""

    def __init__(self, messages: Iterable[Message] | None = None) -> None:
        super().__init__(messages or ())

    def add_message(
        self,
        role: str,
        content: Any,
        name: str | None = None,
        metadata: dict[str, Any] | None = None,
        timestamp: str | None = None,
    ) -> None:
        self._add({"role": role, "content": content}, timestamp, name=name, metadata=metadata)

    def add_tool_call(
        self,
        tool_calls: list[Message],
        content: str | None = None,
        metadata: dict[str, Any] | None = None,
        timestamp: str | None = None,
    ) -> None:
        self._add(
            {"role": "assistant", "tool_calls": tool_calls}, timestamp, content=content, metadata=metadata
        )

    def add_tool_response(
        self,
        tool_call_id: str,
        content: Any,
        name: str | None = None,
        metadata: dict[str, Any] | None = None,
        timestamp: str | None = None,
    ) -> None:
        message = {"role": "tool", "tool_call_id": tool_call_id, "content": content}
        self._add(message, timestamp, name=name, metadata=metadata)

    def _add(self, message: Message, timestamp: str | None, **optional: Any) -> None:
        for key, value in optional.items():
            if value:
                message[key] = value
        message["timestamp"] = timestamp or now()
        self.append(message)

    def filter_by_role(self, role: str) -> list[Message]:
        return [message for message in self if message.get("role") == role]

    def get_last_message(self) -> Message | None:
        return self[-1] if self else None

    def to_list(self) -> list[Message]:
        return list(self)

    def to_openai_format(self) -> list[Message]:
        return [{k: v for k, v in each.items() if k not in ("timestamp", "metadata")} for each in self]


class ToolInvocationHistory:
    def __init__(self, records: Iterable[dict[str, Any]] | None = None) -> None:
        self.logs = list(records or ())

    def __len__(self) -> int:
        return len(self.logs)

    def add_invocation(
        self,
        inputs: Any,
        outputs: Any,
        status: str,
        timestamp: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> None:
        record = {"id": str(uuid.uuid4()), "inputs": inputs, "outputs": outputs, "status": status}
        self.logs.append(record | {"timestamp": timestamp or now(), "meta": meta or {}})

    def to_list(self) -> list[dict[str, Any]]:
        return list(self.logs)
