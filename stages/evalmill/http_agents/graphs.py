"""A graph's state, put together from the events of a stream."""

from typing import Any

from evalmill.execute.replies.data import Data, first_object, objects
from evalmill.execute.replies.messages import is_message
from evalmill.http_agents.failures import CANCELLED, raise_if_error


class GraphState:
    """A graph's state: the last whole one that was sent, or else the sum of its updates."""

    def __init__(self) -> None:
        self._whole: dict[str, Any] | None = None
        self._updated: dict[str, Any] = {}
        self._messages: dict[Any, dict[str, Any]] = {}

    @property
    def state(self) -> dict[str, Any]:
        """The state so far, which is empty until an event has told of it."""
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
    """Raise if the run has stopped. An `error` in the state counts only at the end: a node may deal with it."""
    raise_if_error({name: value for name, value in data.items() if name.startswith("__")})


def _without_own_status(state: dict[str, Any]) -> dict[str, Any]:
    """Clear a cancelled `status`, which in a graph's own state is that of an order or the like, not the run's."""
    is_own = "messages" in state and state.get("status") in CANCELLED
    return state | {"status": None} if is_own else state


def is_update(data: dict[str, Any]) -> bool:
    """Whether it maps a node's name to the messages that the node added."""
    return any(
        is_message(first_object(it["messages"])) for it in objects([*data.values()]) if "messages" in it
    )
