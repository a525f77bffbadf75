"""A graph's state, put together from the events of a stream."""

from typing import Any

from evalmill.http_agents.data import Data, first_object, objects
from evalmill.http_agents.failures import CANCELLED, raise_if_error
from evalmill.http_agents.messages import is_message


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
        _raise_if_stopped(state)
        self._whole = _without_own_status(state)

    def update(self, by_node: dict[str, Any]) -> None:
        _raise_if_stopped(by_node)
        for change in objects([*by_node.values()]):
            self._updated |= _without_own_status(change)
            given = change.get("messages")
            for message in objects(given if isinstance(given, list) else [given]):
                self._messages[str(message.get("id") or "") or len(self._messages)] = message


def _raise_if_stopped(data: Data) -> None:
    """An `error` in the graph's own state counts only at the end, since a later node may deal with it."""
    raise_if_error({name: value for name, value in data.items() if name.startswith("__")})


def _without_own_status(state: dict[str, Any]) -> dict[str, Any]:
    """In a graph's own state, what is cancelled is an order or the like, and not the run."""
    is_own = "messages" in state and state.get("status") in CANCELLED
    return state | {"status": None} if is_own else state


def is_update(data: dict[str, Any]) -> bool:
    """Whether it maps a node's name to the messages that the node added."""
    for change in data.values():
        if isinstance(change, dict) and "messages" in change and is_message(first_object(change["messages"])):
            return True
    return False
