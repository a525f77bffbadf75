"""One HTTP connection. It is written at this level because it must be able to break the protocol."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable
from http.client import responses
from typing import cast

import httptools

from evalmill._util.jsonio import loads_exact
from evalmill.standin.exchange import Json, Request, Response, Stream, error, from_json, to_json

MAX_REQUEST_BYTES = 256 * 2**20

Send = Callable[[Response], None]
Handler = Callable[[Request, Send], None]


class HttpConnection(asyncio.Protocol):
    """Parses requests, and writes responses whole, slowly, in part or not at all."""

    def __init__(self, handle: Handler, transports: set[asyncio.Transport]) -> None:
        self._handle = handle
        self._transports = transports
        self._parser = httptools.HttpRequestParser(self)
        self._stream: Stream | None = None
        self._forget()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transports.add(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._transport)
        self._end_stream(is_whole=False)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_REQUEST_BYTES:
            return self._refuse(413, f"The stand-in takes requests of up to {MAX_REQUEST_BYTES} bytes.")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, "The stand-in speaks plain HTTP/1.1.")
        return None

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, _, query = self._url.decode("latin-1").partition("?")
        raw = b"".join(self._body)
        request = Request(self._parser.get_method().decode(), path, self._headers, _object(raw), raw, query)
        self._forget()
        self._keep_alive = self._parser.should_keep_alive()
        self._handle(request, self._send)

    def _forget(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []
        self._received = 0

    def _refuse(self, status: int, message: str) -> None:
        self._keep_alive = False
        self._send(error(status, "invalid_request_error", message))

    def _send(self, response: Response) -> None:
        self._stream = stream = response.body if isinstance(response.body, Stream) else None
        if self._transport.is_closing():
            self._end_stream(is_whole=False)
            return
        if response.hang:
            return
        if response.drop:
            self._transport.abort()
            return
        head, body = _encode(response)
        if response.cut:
            self._keep_alive, body = False, body[: len(body) // 2]
        if stream:
            ending = b"" if response.cut else b"0\r\n\r\n"
            if stream.times:
                self._transport.write(head)
                self._play(stream, 0, asyncio.get_running_loop().time(), ending)
                return
            body = _chunks(stream.events) + ending
            self._end_stream(is_whole=True)
        if response.trickle:
            self._transport.write(head)
            self._trickle(memoryview(body), response.trickle)
        else:
            self._finish(head + body)

    def _play(self, stream: Stream, sent: int, began: float, ending: bytes) -> None:
        """Write the events that are due, and come back for the next."""
        if self._transport.is_closing():
            return
        loop = asyncio.get_running_loop()
        due = bisect_right(stream.times, loop.time() - began)
        if due == len(stream.times):
            self._end_stream(is_whole=True)
            self._finish(_chunks(stream.events[sent:]) + ending)
            return
        self._transport.write(_chunks(stream.events[sent:due]))
        wait = began + stream.times[due] - loop.time()
        loop.call_later(min(max(wait, 0.001), 3600), self._play, stream, due, began, ending)

    def _end_stream(self, *, is_whole: bool) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.on_end(is_whole)

    def _trickle(self, rest: memoryview, pause: float) -> None:
        if self._transport.is_closing():
            return
        if len(rest) <= 1:
            self._finish(bytes(rest))
        else:
            self._transport.write(rest[:1])
            asyncio.get_running_loop().call_later(pause, self._trickle, rest[1:], pause)

    def _finish(self, data: bytes) -> None:
        self._transport.write(data)
        if not self._keep_alive:
            self._transport.close()


def _object(raw: bytes) -> Json:
    try:
        try:
            body = loads_exact(raw)
        except ValueError:  # The slower reader also takes NaN and lone surrogates.
            body = from_json(raw)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _chunks(events: list[str]) -> bytes:
    """Each event as a chunk of its own. They are ASCII, so their characters are their bytes."""
    return "".join([f"{len(event):x}\r\n{event}\r\n" for event in events]).encode()


def _encode(response: Response) -> tuple[bytes, bytes]:
    is_stream = isinstance(response.body, Stream)
    body = b"" if response.body is None or is_stream else response.body
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else to_json(body)).encode()
    headers = {"server": "evalmill stand-in", "content-type": "application/json", "content-length": len(body)}
    if is_stream:
        del headers["content-length"]
        headers["transfer-encoding"] = "chunked"
    for name, value in response.headers.items():
        headers[name.lower()] = value
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    head = f"HTTP/1.1 {response.status} {responses.get(response.status, 'Error')}\r\n{lines}\r\n"
    return head.encode(), body
