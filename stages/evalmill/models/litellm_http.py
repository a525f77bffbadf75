"""Carries litellm's requests on our HTTP pool, so that streams, limits and errors work as on the direct path."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache

import httpx
from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

from evalmill._util.jsonio import encode
from evalmill.errors import TaskError
from evalmill.models.endpoint import Endpoint
from evalmill.models.faults import CarriedFault
from evalmill.models.http import Http, Received, check_status
from evalmill.models.replies import decode

_NOT_FORWARDED = ("host", "content-length", "accept-encoding", "connection")
_OF_THE_BODY = ("content-", "transfer-")


class Exchange:
    """The reply that one attempt got, before litellm rewrote it."""

    received: Received | None = None


_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class PoolTransport(httpx.AsyncBaseTransport):
    """The httpx transport behind the client that litellm is handed. litellm sees every reply whole."""

    def __init__(
        self, http: Http, secrets: Sequence[str], endpoint_at: Callable[[str], Endpoint | None]
    ) -> None:
        self._http, self._secrets = http, secrets
        self._endpoint_at = lru_cache(16)(endpoint_at)
        self.client = AsyncHTTPHandler(transport=self, follow_redirects=False)

    def begin(self) -> Exchange:
        """Let this task's requests through. Any other is stopped short of the network."""
        exchange = Exchange()
        _exchange.set(exchange)
        return exchange

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (exchange := _exchange.get()) is None:
            raise CarriedFault(TaskError("unsent", ""))
        try:
            received = exchange.received = await self._send(request)
        except TaskError as fault:
            raise CarriedFault(fault) from None
        kept = {name: value for name, value in received.headers.items() if not name.startswith(_OF_THE_BODY)}
        headers = httpx.Headers(kept | {"content-type": "application/json"}, encoding="utf-8")
        return httpx.Response(200, headers=headers, content=encode(received.data))

    async def _send(self, request: httpx.Request) -> Received:
        url = str(request.url)
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_FORWARDED}
        is_signed = "x-amz-date" in headers  # AWS's signature covers the address and the body.
        if request.method == "POST" and not is_signed and (endpoint := self._endpoint_at(url)):
            return await endpoint.send(headers, request.content)
        response, content = await self._http.send(request.method, url, headers, request.content)
        check_status(response, content, self._secrets)
        return Received(decode(content, self._secrets), response.headers)
