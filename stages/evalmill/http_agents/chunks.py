"""Puts the chunks of a LangChain stream back together."""

from itertools import pairwise
from typing import Any

from evalmill.http_agents.data import Data, objects
from evalmill.http_agents.graphs import GraphState, is_update
from evalmill.http_agents.messages import content_of, is_message
from evalmill.http_agents.toolcalls import Fragments
from evalmill.http_agents.usage import amount


def joined(chunks: list[Any]) -> Any:
    """What /invoke would have returned."""
    parts = objects(chunks)
    if not chunks:
        return None
    if len(parts) < len(chunks):
        return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else chunks[-1]
    if all(map(is_message, parts)):
        return _joined_message(parts)
    if any(map(is_update, parts)):
        graph = GraphState()
        for part in parts:
            graph.update(part)
        return graph.state
    if all(part.keys() >= earlier.keys() for earlier, part in pairwise(parts)) and _grows(parts):
        return parts[-1]  # A JSON parser, like a graph's `values`, sends the whole value so far each time.
    fields: dict[str, list[Any]] = {}
    for key, value in (item for part in parts for item in part.items()):
        fields.setdefault(key, []).append(value)
    return {key: _joined_field(values) for key, values in fields.items()}


def _grows(parts: list[dict[str, Any]]) -> bool:
    """Whether each text goes on from the one before, rather than being the next piece of it."""
    if any(
        len(part) == 1 and part == earlier and _is_text(*part.values()) for earlier, part in pairwise(parts)
    ):
        return False  # A parser sends a value only when it has changed.
    pairs = ((earlier[key], part[key]) for earlier, part in pairwise(parts) for key in earlier)
    return all(str(new).startswith(old) for old, new in pairs if isinstance(old, str))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _joined_field(values: list[Any]) -> Any:
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    return joined(values)


def _joined_message(parts: list[Data]) -> Data:
    whole: Data = {}
    about: Data = {}
    fragments, counts = Fragments(), []
    for part in parts:
        for key, value in part.items():
            if not value:
                continue
            whole[key] = value
            if key == "tool_call_chunks":
                for fragment in objects(value):
                    fragments.add(fragment)
            elif key == "response_metadata" and isinstance(value, dict):
                about |= value
            elif key == "usage_metadata" and isinstance(value, dict):
                counts.append(value)
    whole |= {"content": "".join(map(content_of, parts)), "response_metadata": about}
    if len(counts) > 1:  # Anthropic's models count the input in the first chunk, and the output in the last.
        whole["usage_metadata"] = _added(counts)
    calls = [{"name": call.name, "args": call.arguments, "id": call.id} for call in fragments.take()]
    return whole | ({"tool_calls": calls} if calls else {})


def _added(counts: list[Data]) -> Data:
    """With their details, since cached tokens have a price of their own."""
    by_name: dict[str, list[Any]] = {}
    for name, value in (item for count in counts for item in count.items()):
        by_name.setdefault(name, []).append(value)
    return {
        name: _added(objects(values)) if objects(values) else sum(amount(value) or 0 for value in values)
        for name, values in by_name.items()
    }
