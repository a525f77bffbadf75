"""The usage that a stream's events, or a reply that is no answer, report."""

from evalmill.execute.replies.data import Data, first, first_object, objects
from evalmill.execute.replies.usage import read_call, take_total
from evalmill.records import Call


def usage_event(data: Data) -> Call:
    tokens = data["usage"] if isinstance(data.get("usage"), dict) else data
    return read_call(tokens, data.get("cost"), data.get("model"), cached_apart=True)


def usage_in(received: list[Data]) -> list[Call]:
    """Read what a reply, or a stream's events, say was used on a turn that gave no answer."""
    calls: list[Call] = []
    is_whole = False
    for data in received:
        if first(data, "type", "event") == "usage":
            calls.append(usage_event(first_object([data.get("data"), data])))
            continue
        parts = objects([data.get("error"), data.get("output"), data.get("data"), data])
        is_whole = True in [take_total(calls, part) for part in parts]
    return calls if is_whole or not calls else [*calls, Call()]
