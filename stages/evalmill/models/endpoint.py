"""One model's address, and the choice of whether to ask it for a stream."""

import math
import re
from collections.abc import Mapping, Sequence
from time import monotonic

from pyreqwest.http import Url
from pyreqwest.response import Response

from evalmill.errors import Rejected, TaskError
from evalmill.models.assembler import Assembler
from evalmill.models.faults import TransientError
from evalmill.models.http import Http, Received, check_status
from evalmill.models.lines import EVENT_START, LAST_CHUNK
from evalmill.models.replies import decode

QUICK_REPLIES, QUICK_S, SLOW_S = 32, 0.25, 2.0
LONG_S = 20.0
"""Proxies wait longer than this."""
BUSY_EVENTS = 12_000
"""So many events a second take about a third of a core to read."""
_EVENTS_TO_OPEN = 12
_ABOUT_STREAMS = rb"(?i)\bstream|include_usage|extra (inputs|fields)|additional properties"
_NO_STREAMS = r"(?i)(?=.*\bstream).*(support|implement)"


class ReplyTimes:
    """Tells when replies are better read whole: they are all quick, or so many short ones that CPU is scarce."""

    def __init__(self) -> None:
        self.whole_within_s = 0.0
        """While above 0, replies are read whole, until one takes longer than this."""
        self._enough = QUICK_REPLIES
        self._restart()

    def _restart(self) -> None:
        self._quick = self._short = self._events = 0
        self._since = monotonic()

    def add(self, seconds: float, events: int) -> None:
        if seconds > (self.whole_within_s or LONG_S):
            self._enough *= 2 if self.whole_within_s else 1
            self.whole_within_s = 0.0
            self._restart()
        elif not self.whole_within_s:
            self._quick = self._quick + 1 if seconds < QUICK_S else 0
            self._short += 1
            self._events += events + _EVENTS_TO_OPEN
            if self._quick >= self._enough:
                self.whole_within_s = SLOW_S
            elif self._short >= self._enough and self._events > BUSY_EVENTS * max(
                1, monotonic() - self._since
            ):
                self.whole_within_s = LONG_S


class Endpoint:
    """Posts requests, and has them streamed unless replies prove short, or streams are refused or flawed."""

    def __init__(
        self,
        http: Http,
        url: Url | str,
        secrets: Sequence[str],
        assembler: type[Assembler],
        asks: Sequence[bytes] = (b',"stream":true',),
        stream_url: Url | str | None = None,
    ) -> None:
        """`asks` are what may be added to a request's members to ask for a stream, best first."""
        self._http, self._secrets, self._assembler = http, secrets, assembler
        self._url, self._stream_url = url, stream_url or url
        self._asks, self._refused = asks, set[bytes]()
        self._times = ReplyTimes()
        self._was_cut = self._is_flawed = self._is_sound = False

    async def send(self, headers: Mapping[str, str], body: bytes) -> Received:
        """The reply to a request, which is a JSON object without `stream`."""
        sent_at, ask = monotonic(), self._ask()
        try:
            if ask is None:
                received = self._read(*await self._http.send("POST", self._url, headers, body))
            else:
                received = await self._streamed(headers, body, ask)
        except TransientError as fault:
            if fault.timed_out or (fault.maybe_billed and monotonic() - sent_at > SLOW_S):
                self._was_cut |= ask is None
                self._times.add(math.inf, 0)
            raise
        self._times.add(monotonic() - sent_at, received.events)
        return received

    def _ask(self) -> bytes | None:
        # A lesser kind of stream may leave the cost unknown, so it is only for replies that need it.
        if not self._was_cut and (self._times.whole_within_s or self._refused or self._is_flawed):
            return None
        return next((ask for ask in self._asks if ask not in self._refused), None)

    def _read(self, response: Response, content: bytes) -> Received:
        if response.status != 200:
            check_status(response, content, self._secrets)
        if content[:1] != b"{" and EVENT_START.match(content):  # Some servers stream unasked.
            assembler = self._assembler(self._secrets)
            assembler.feed(content + LAST_CHUNK)
            return Received(assembler.result(), response.headers)
        return Received(decode(content, self._secrets), response.headers)

    async def _streamed(self, headers: Mapping[str, str], body: bytes, ask: bytes) -> Received:
        assembler = self._assembler(self._secrets)
        try:
            received = await self._http.stream(
                self._stream_url, headers, b"".join((memoryview(body)[:-1], ask, b"}")), assembler
            )
        except TaskError as fault:
            is_missing = self._stream_url != self._url and lacks_path(fault)
            if not (is_missing or _refuses_streams(fault, assembler.unstreamed)):
                self._is_flawed |= assembler.is_over and fault.kind == "broken_stream" and not self._is_sound
                raise
        else:
            if assembler.events:
                self._is_sound |= assembler.has_usage
                self._is_flawed = not self._is_sound
            return received
        self._refused.add(ask)
        try:
            return await self.send(headers, body)
        except TaskError as fault:
            if isinstance(fault, Rejected) or lacks_path(fault):  # So it was not the stream that was refused.
                self._refused.discard(ask)
            raise


def lacks_path(fault: TaskError) -> bool:
    """Whether a server may have nothing at the path that was asked for."""
    return fault.message.startswith(("HTTP 404", "HTTP 405", "HTTP 501"))


def _refuses_streams(fault: TaskError, body: bytes) -> bool:
    if isinstance(fault, TransientError):
        return not fault.maybe_billed and bool(re.match(_NO_STREAMS, fault.message))
    # The field may be named only beside the message.
    return fault.kind == "bad_request" and bool(re.search(_ABOUT_STREAMS, body or fault.message.encode()))
