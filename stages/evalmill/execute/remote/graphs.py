"""A graph's state, put together from the events of a stream."""

from typing import Any

from evalmill.execute.remote.messages import is_message
from evalmill.execute.remote.turn import CANCELLED, objects, raise_if_error


class GraphState:
    def __init__(self) -> None:
        self._whole: dict[str, Any] | None = None
        self._updated: dict[str, Any] = {}
        self._messages: dict[Any, dict[str, Any]] = {}

    @property
    def state(self) -> dict[str, Any]:
        """Empty until an event has told of it."""
        if self._whole is not None:
            return self._whole
        return self._updated | ({"messages": [*self._messages.values()]} if self._messages else {})

    def replace(self, state: dict[str, Any]) -> None:
        self._whole = _without_own_status(state)
        raise_if_error(self._whole)

    def update(self, by_node: dict[str, Any]) -> None:
        raise_if_error({name: value for name, value in by_node.items() if name.startswith("__")})
        for change in objects([*by_node.values()]):
            self._updated |= _without_own_status(change)
            given = change.get("messages")
            for message in objects(given if isinstance(given, list) else [given]):
                self._messages[str(message.get("id") or len(self._messages))] = message


def _without_own_status(state: dict[str, Any]) -> dict[str, Any]:
    """In a graph's own state, what is cancelled is an order or the like, and not the run."""
    is_own = "messages" in state and state.get("status") in CANCELLED
    return state | {"status": None} if is_own else state


def is_update(data: dict[str, Any]) -> bool:
    """Whether it maps a node's name to the messages that the node added."""
    changes = objects([*data.values()])
    return any(is_message(message) for change in changes for message in objects(change.get("messages"))[:1])
