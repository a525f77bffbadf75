"""A reply as it leaves: whole or streamed, at the model's pace, and as a script or a proxy spoils it."""

import math
from dataclasses import replace

from evalmill.standin.exchange import Json, Response, Stream, error, to_json
from evalmill.standin.formats import WireFormat

_EVENT_STREAM = {"content-type": "text/event-stream"}
_TIMED_OUT = "<html><head><title>524: A timeout occurred</title></head><body>Error code 524</body></html>"


def scripted(wanted: Response, headers: Json, *, is_streamed: bool) -> Response:
    """A script's own body or error, with the usual headers."""
    body = wanted.body
    if body is None:
        code = "rate_limit_exceeded" if wanted.status == 429 else "api_error"
        body = error(wanted.status, code, f"The stand-in's script sent a {wanted.status}.").body
    elif is_streamed and wanted.status < 300 and isinstance(body, str | bytes):
        headers = headers | _EVENT_STREAM
    return replace(wanted, body=body, headers={**headers, **wanted.headers})


def whole(wanted: Response, headers: Json, reply: Json) -> Response:
    if wanted.error:
        return replace(error(500, "api_error", wanted.error, headers), delay=wanted.delay)
    body: Json | str = reply
    if wanted.end_early:
        body = to_json(reply)
        body = body[: len(body) // 2]
    return replace(wanted, body=body, headers={**headers, **wanted.headers})


def streamed(
    wanted: Response, headers: Json, wire: WireFormat, body: Json, reply: Json, seconds: float
) -> Response:
    """The reply's events, spread evenly over `seconds`."""
    events = [*wire.events(body, reply)]
    step = seconds / len(events)
    at = len(events) // 2 if wanted.after is None else len(events[: wanted.after])
    if wanted.error:
        events[at:] = [wire.error_event(reply, wanted.error, at)]
    elif wanted.cut or wanted.end_early:
        del events[at:]
    times = []
    if step or wanted.stall:
        times = [step * place + (wanted.stall if place >= at else 0) for place in range(len(events) + 1)]
    return replace(wanted, body=Stream(events, times), headers={**headers, **_EVENT_STREAM, **wanted.headers})


def through_proxy(response: Response, silence: float, limit: float) -> tuple[Response, float]:
    """The response and the seconds before it, once a proxy has ended any silence longer than `limit`."""
    if response.hang or silence > limit:
        return Response(524, _TIMED_OUT, {"content-type": "text/html", "server": "cloudflare"}), limit
    if isinstance(stream := response.body, Stream):
        for place, (before, due) in enumerate(zip([0.0, *stream.times], stream.times, strict=False)):
            if due - before > limit or math.isinf(due):
                cut = Stream(stream.events[:place], [*stream.times[:place], before + limit])
                return replace(response, body=cut, cut=True), silence
    return response, silence
