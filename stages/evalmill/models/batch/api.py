"""What the two batch APIs have in common."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode, urlsplit

from pyreqwest.exceptions import PyreqwestError
from pyreqwest.request import RequestBuilder
from pyreqwest.response import Response

from evalmill.errors import Trouble
from evalmill.jsonio import encode
from evalmill.models.batch.ledger import Submission
from evalmill.models.channel import FIRST_CONTACT_SECONDS
from evalmill.models.faults import Passing, excerpt, sort_status
from evalmill.models.http import MAX_REPLY_BYTES, Http, check_status, oversized
from evalmill.models.replies import decode
from evalmill.models.transport import Transport
from evalmill_pipeline.retry import Alarm, retry

T = TypeVar("T")

QUESTION_SECONDS = 60
TRANSFER_SECONDS = 3600
_CLOCKS_DIFFER_BY = 86400


class Line(NamedTuple):
    """One request, in the provider's form."""

    body: bytes
    hints: str = ""
    features: str = ""
    """Those that must be switched on for the whole batch."""


class Status(NamedTuple):
    id: str
    created_at: float
    total: int
    done: int
    has_ended: bool
    results: tuple[str, ...] = ()
    """The paths that hold them."""
    marks: tuple[Any, ...] = ()
    """What it shows of the token or the anchor that it was sent with."""
    refusal: Trouble | None = None
    """Why none of it was run."""


class Unfinished(Passing):
    """The batch expired or was cancelled before this request's turn. It is not billed."""

    def __init__(self, why: str) -> None:
        super().__init__("batch_expired", f"The batch ended before this request was run ({why}).", done=False)


class Crowded(Passing):
    """The batch is too large, alone or beside those that are open."""

    def __init__(self, message: str) -> None:
        super().__init__("rate_limit", message, done=False)


class BadLines(Trouble):
    """The batch was refused for some of its requests."""

    def __init__(self, by_place: dict[int, Trouble]) -> None:
        super().__init__("bad_request", str(next(iter(by_place.values()))))
        self.by_place = by_place


class NotFound(Trouble):
    pass


class Leaving(Alarm):
    """Rings when the run is ending, whether finished or halted."""

    has_rung = False

    def ring(self) -> None:
        self.has_rung = True
        super().ring()


class Api(ABC):
    path: str
    """Of the list of batches."""
    after: str
    """The parameter that names where a page of that list starts."""
    most_requests: int
    most_bytes: int

    def __init__(self, transport: Transport, http: Http, patience_s: float, leaving: Leaving) -> None:
        self.transport = transport
        self._http = http
        self._patience_s = patience_s
        self._leaving = leaving
        self._is_reached = False

    @property
    @abstractmethod
    def base(self) -> str: ...

    @property
    @abstractmethod
    def headers(self) -> dict[str, str]: ...

    @abstractmethod
    async def line(self, body: bytes) -> Line:
        """From what the transport packed."""

    @abstractmethod
    async def stage(self, lines: dict[str, Line]) -> str | None:
        """Do all that comes before the batch is created and costs nothing. Returns the anchor."""

    @abstractmethod
    async def create(self, submission: Submission, lines: dict[str, Line]) -> Status:
        """Ask once."""

    @abstractmethod
    def read_status(self, data: Any) -> Status: ...

    @abstractmethod
    def recognize(self, submission: Submission, status: Status) -> bool | None:
        """Whether the batch is this submission; None if only its results can tell."""

    @abstractmethod
    def read_result(self, result: Any, hints: str) -> Any:
        """The chat completion in a line of results. Raises the trouble that stands in its place."""

    async def status(self, batch_id: str) -> Status:
        return await self.patiently(
            lambda: self.ask(self.request("GET", f"{self.path}/{batch_id}"), self.read_status)
        )

    async def page(self, **query: object) -> tuple[list[Status], bool]:
        """Batches, newest first, and whether there are more."""

        def read(data: Any) -> tuple[list[Status], bool]:
            return [*map(self.read_status, data["data"])], bool(data.get("has_more"))

        return await self.patiently(
            lambda: self.ask(self.request("GET", self.path, query=urlencode(query)), read)
        )

    async def since(self, submission: Submission) -> list[Status]:
        """The account's batches that are new enough to be this submission."""
        found: list[Status] = []
        while True:
            page, has_more = await self.page(limit=100, **({self.after: found[-1].id} if found else {}))
            for status in page:
                if (
                    status.id == submission.anchor
                    or status.created_at < submission.sent_at - _CLOCKS_DIFFER_BY
                ):
                    return found
                found.append(status)
            if not (page and has_more):
                return found

    async def results(self, path: str) -> AsyncGenerator[Any]:
        """Each line's data, as it arrives. A line that is not a JSON object is left out."""
        request, rest = self.request("GET", path, is_large=True), b""
        try:
            async with AsyncExitStack() as stack:
                response = await stack.enter_async_context(request.build_streamed())
                if response.status != 200:
                    await self._content(response)
                while True:
                    chunk = await response.body_reader.read(1 << 18)
                    *lines, rest = (rest + (chunk.to_bytes() if chunk else b"\n")).split(b"\n")
                    for line in filter(None, map(_object, lines)):
                        yield line
                    if not chunk:
                        return
                    if len(rest) > MAX_REPLY_BYTES:
                        raise oversized()
        except PyreqwestError as error:
            raise self._trouble(error) from None

    def request(self, method: str, path: str, *, is_large: bool = False, query: str = "") -> RequestBuilder:
        """Only ever to the configured address, whatever URL a reply names."""
        parts = urlsplit(self.base)
        url = parts._replace(path=parts.path + path, query="&".join(filter(None, [parts.query, query])))
        limit = timedelta(seconds=TRANSFER_SECONDS if is_large else QUESTION_SECONDS)
        return self._http.client.request(method, url.geturl()).headers(self.headers).timeout(limit)

    def posting(self, body: bytes, *, is_large: bool = False) -> RequestBuilder:
        request = self.request("POST", self.path, is_large=is_large)
        return request.header("content-type", "application/json").body_bytes(body)

    async def ask(self, request: RequestBuilder, read: Callable[[Any], T]) -> T:
        try:
            async with request.build_streamed() as response:
                data = decode(await self._content(response), self.transport.secrets)
        except PyreqwestError as error:
            raise self._trouble(error) from None
        try:
            return read(data)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise Passing("bad_reply", f"This is not a batch API's reply: {self.shown(data)}") from None

    async def patiently(
        self, attempt: Callable[[], Awaitable[T]], again_after: tuple[type[Passing], ...] = (Passing,)
    ) -> T:
        """Try for as long as --max-outage allows."""
        try:
            return await attempt()
        except again_after as failure:
            first = failure
        began = monotonic()

        async def deserves_another(error: Exception) -> bool:
            patience_s = (
                self._patience_s if self._is_reached else min(self._patience_s, FIRST_CONTACT_SECONDS)
            )
            if not isinstance(error, again_after) or monotonic() + (error.wait or 0) > began + patience_s:
                return False
            await self._leaving.sleep(error.wait or 0)
            return not self._leaving.has_rung

        return await retry(attempt, first, deserves_another, self._leaving.sleep)

    def sort(self, status: int, error: Any) -> Trouble:
        return sort_status(status, encode(error).decode(), secrets=self.transport.secrets)

    def shown(self, data: Any) -> str:
        return excerpt(encode(data).decode(), self.transport.secrets)

    async def _content(self, response: Response) -> bytes:
        self._is_reached = True
        content = await response.body_reader.read(MAX_REPLY_BYTES)
        data = content.to_bytes() if content else b""
        if response.status in (404, 405, 410, 413, 501):
            message = (
                f"HTTP {response.status}: {excerpt(data.decode(errors='replace'), self.transport.secrets)}"
            )
            raise Crowded(message) if response.status == 413 else NotFound("no_batch", message)
        check_status(response, data, self.transport.secrets)
        return data

    def _trouble(self, error: PyreqwestError) -> Trouble:
        trouble = self._http.trouble(error)
        return (
            Passing("timeout", "The batch API did not reply in time.")
            if trouble.kind == "timeout"
            else trouble
        )


def _object(line: bytes) -> dict[str, Any] | None:
    try:
        data = decode(line, ()) if line else None
    except Passing:
        return None
    return data if isinstance(data, dict) else None
