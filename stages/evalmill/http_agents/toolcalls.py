"""Tool calls that are streamed in pieces."""

from typing import Any

from msgspec.structs import replace

from evalmill.execute.replies.data import Data, as_text, first, objects
from evalmill.execute.replies.toolcalls import as_id, parsed
from evalmill.records import ToolCall


class ToolCallJoiner:
    """Joins tool calls that are streamed in pieces, in OpenAI's form or LangChain's, perhaps several at once."""

    def __init__(self) -> None:
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._open: dict[str, tuple[ToolCall, list[str]]] = {}

    def add(self, fragments: Any) -> None:
        for fragment in objects(fragments):
            self._add(fragment)

    def _add(self, fragment: Data) -> None:
        function = fragment["function"] if isinstance(fragment.get("function"), dict) else fragment
        index, name = str(fragment.get("index")), function.get("name")
        call_id, begun = as_id(fragment.get("id") or None), self._open.get(index)
        # Some servers repeat the name with each piece, and others give every call the same index.
        goes_on = begun and (call_id or begun[0].id) == begun[0].id and begun[0].name == name
        if name and isinstance(name, str) and not (goes_on and (call_id or "index" in fragment)):
            begun = self._open[index] = ToolCall(name, id=call_id), []
            self._calls.append(begun)
        if begun:
            begun[1].append(as_text(first(function, "arguments", "args") or ""))

    def take(self) -> list[ToolCall]:
        """Remove and return the calls so far, which are taken to be whole."""
        calls, self._calls, self._open = self._calls, [], {}
        return [replace(call, arguments=parsed("".join(pieces) or "{}")) for call, pieces in calls]
