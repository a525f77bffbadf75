"""Carries litellm's requests on our HTTP pool, so that limits, redirects and errors work as on the direct path."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar

import httpx
from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

from evalmill.errors import TaskError
from evalmill.models.faults import CarriedFault
from evalmill.models.http import Http, check_status

_NOT_FORWARDED = ("host", "content-length", "accept-encoding", "connection")


class Exchange:
    """The response that one attempt got, before litellm rewrote it."""

    headers: Mapping[str, str] | None = None
    content = b""


_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class PoolTransport(httpx.AsyncBaseTransport):
    """The httpx transport behind the client that litellm is handed."""

    def __init__(self, http: Http, secrets: Iterable[str]) -> None:
        self._http = http
        self._secrets = secrets
        self.client = AsyncHTTPHandler(transport=self, follow_redirects=False)

    def begin(self) -> Exchange:
        exchange = Exchange()
        _exchange.set(exchange)
        return exchange

    async def warm_up(self, call: Callable[[], Awaitable[object]]) -> None:
        """Make a call that is stopped short of the network, so that litellm's late imports delay no real one."""
        _exchange.set(None)
        with suppress(Exception, CarriedFault):
            await call()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        exchange = _exchange.get()
        if exchange is None:
            raise CarriedFault(TaskError("warm_up", ""))
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_FORWARDED}
        try:
            response, content = await self._http.send(
                request.method, str(request.url), headers, request.content
            )
            check_status(response, content, self._secrets)
        except TaskError as fault:
            raise CarriedFault(fault) from None
        exchange.headers, exchange.content = response.headers, content
        return httpx.Response(200, headers={"content-type": "application/json"}, content=content)
