"""One HTTP connection. It is written at this level because it must be able to break the protocol."""

import asyncio
from collections.abc import Callable
from http.client import responses
from typing import cast

import httptools

from evalmill.standin.exchange import Json, Request, Response, error, from_json, to_json

MAX_REQUEST_BYTES = 256 * 2**20

Send = Callable[[Response], None]
Handler = Callable[[Request, Send], None]


class HttpConnection(asyncio.Protocol):
    """Parses requests, and writes responses whole, slowly, in part or not at all."""

    def __init__(self, handle: Handler, transports: set[asyncio.Transport]) -> None:
        self._handle = handle
        self._transports = transports
        self._parser = httptools.HttpRequestParser(self)
        self._forget()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transports.add(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._transport)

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
        if response.hang or self._transport.is_closing():
            return
        if response.drop:
            self._transport.abort()
            return
        head, body = _encode(response)
        if response.cut:
            self._keep_alive, body = False, body[: len(body) // 2]
        if response.trickle:
            self._transport.write(head)
            self._trickle(memoryview(body), response.trickle)
        else:
            self._finish(head + body)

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
        body = from_json(raw)
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _encode(response: Response) -> tuple[bytes, bytes]:
    body = b"" if response.body is None else response.body
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else to_json(body)).encode()
    headers = {"server": "evalmill stand-in", "content-type": "application/json", "content-length": len(body)}
    for name, value in response.headers.items():
        headers[name.lower()] = value
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    head = f"HTTP/1.1 {response.status} {responses.get(response.status, 'Error')}\r\n{lines}\r\n"
    return head.encode(), body
