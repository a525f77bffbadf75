"""What the two batch APIs have in common: requests, retries, statuses and files of results."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from pyreqwest.exceptions import PyreqwestError
from pyreqwest.request import RequestBuilder
from pyreqwest.response import Response

from evalmill._util.jsonio import encode
from evalmill.batch.submissions import Submission
from evalmill.errors import TaskError
from evalmill.models.faults import TransientError, excerpt, sort_status
from evalmill.models.http import MAX_REPLY_BYTES, Http, check_status, oversized
from evalmill.models.lines import Lines
from evalmill.models.rate_limited import FIRST_CONTACT_SECONDS
from evalmill.models.replies import decode
from evalmill.models.transport import Transport
from evalmill_pipeline.ratelimit.retry import Alarm, retry

T = TypeVar("T")

REQUEST_SECONDS = 60
TRANSFER_SECONDS = 3600
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""The errors raised by reading data of another shape."""
_CLOCKS_DIFFER_BY = 86400
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*"([\w-]{1,64})"')

ResultLine = tuple[str, dict[str, Any] | TaskError]
"""A request's id, and its line's data or why that cannot be read."""


class BatchLine(NamedTuple):
    """One request, in the provider's form."""

    body: bytes
    hints: str = ""
    features: str = ""
    """What a whole batch must share: the beta features to switch on, or the API that answers it."""


class BatchStatus(NamedTuple):
    """A batch as its provider describes it."""

    id: str
    created_at: float
    total: int
    done: int
    has_ended: bool
    results: tuple[str, ...] = ()
    """The paths of its result files."""
    labels: tuple[Any, ...] = ()
    """The token or the anchor that it was sent with, where the provider shows them."""
    refusal: TaskError | None = None
    """Why none of it was run."""


class Unfinished(TransientError):
    """The batch expired or was cancelled before this request's turn. It is not billed."""

    def __init__(self, why: str) -> None:
        super().__init__("batch_expired", f"The batch ended before this request was run ({why}).", done=False)


class BatchTooLarge(TransientError):
    """The batch is too large, alone or beside those that are open."""

    def __init__(self, message: str) -> None:
        super().__init__("rate_limit", message, done=False)


class BadLines(TaskError):
    """The batch was refused for some of its requests."""

    def __init__(self, by_place: dict[int, TaskError]) -> None:
        super().__init__("bad_request", str(next(iter(by_place.values()))))
        self.by_place = by_place


class BatchNotFound(TaskError):
    """The provider has no such batch, file or endpoint."""


class BatchApi(ABC):
    """A client for one provider's batch endpoints."""

    path: str
    """The path of the list of batches."""
    after: str
    """The parameter that names where a page of that list starts."""
    max_requests: int
    max_bytes: int

    def __init__(self, transport: Transport, http: Http, max_outage_s: float, ending: Alarm) -> None:
        self.transport = transport
        self._http = http
        self._max_outage_s = max_outage_s
        self._ending = ending
        self._is_reached = False

    @property
    @abstractmethod
    def base(self) -> str: ...

    @property
    @abstractmethod
    def headers(self) -> dict[str, str]: ...

    async def line(self, body: bytes) -> BatchLine:
        """The request that the transport packed, as a line of a batch."""
        return BatchLine(body)

    @abstractmethod
    async def stage(self, lines: dict[str, BatchLine]) -> str | None:
        """Do all that comes before the batch is created and costs nothing. Returns the anchor."""

    @abstractmethod
    async def create(self, submission: Submission, lines: dict[str, BatchLine]) -> BatchStatus:
        """Create the batch, with no retry, since a second request could create another."""

    @abstractmethod
    def read_status(self, data: Any) -> BatchStatus: ...

    @abstractmethod
    def read_result(self, result: Any, hints: str) -> Any:
        """The chat completion in a line of results. Raises the fault that stands in its place."""

    async def status(self, batch_id: str) -> BatchStatus:
        return await self._get(f"{self.path}/{quote(batch_id, safe='')}", self.read_status)

    async def page(self, **query: object) -> tuple[list[BatchStatus], bool]:
        """Batches, newest first, and whether there are more."""

        def read(data: Any) -> tuple[list[BatchStatus], bool]:
            return [*map(self.read_status, data["data"])], bool(data.get("has_more"))

        return await self._get(self.path, read, urlencode(query))

    async def _get(self, path: str, read: Callable[[Any], T], query: str = "") -> T:
        return await self.with_retries(lambda: self.ask(self.request("GET", path, query=query), read))

    async def since(self, submission: Submission) -> list[BatchStatus]:
        """The account's batches that are new enough to be this submission."""
        found: list[BatchStatus] = []
        earliest = submission.sent_at - _CLOCKS_DIFFER_BY
        while True:
            page, has_more = await self.page(limit=100, **({self.after: found[-1].id} if found else {}))
            for status in page:
                if status.id == submission.anchor or status.created_at < earliest:
                    return found
                found.append(status)
            if not (page and has_more):
                return found

    async def recognize(self, submission: Submission, status: BatchStatus) -> bool | None:
        """Whether the batch is this submission; None if only its results can tell, and it has none yet."""
        if status.labels:
            return submission.token in status.labels or submission.anchor in status.labels
        if status.total != len(submission.records):
            return False

        async def by_first_result() -> bool:
            with suppress(BatchNotFound):
                async with self.results(status.results[0]) as results:
                    async for custom_id, _ in results:
                        return custom_id.startswith(submission.token)
            return False

        return await self.with_retries(by_first_result) if status.has_ended else None

    @asynccontextmanager
    async def results(self, path: str) -> AsyncIterator[AsyncIterator[ResultLine]]:
        async def chunks(response: Response) -> AsyncIterator[bytes]:
            while chunk := await response.body_reader.read(1 << 18):
                yield chunk.to_bytes()

        async with (
            self._reply_to(self.request("GET", path, is_large=True)) as response,
            aclosing(read_results(chunks(response), self.transport.secrets)) as results,
        ):
            yield results

    def request(self, method: str, path: str, *, is_large: bool = False, query: str = "") -> RequestBuilder:
        """A request to the configured address, whatever URL a reply has named."""
        parts = urlsplit(self.base)
        url = parts._replace(path=parts.path + path, query="&".join(filter(None, [parts.query, query])))
        limit = timedelta(seconds=TRANSFER_SECONDS if is_large else REQUEST_SECONDS)
        return (
            self._http.client_for(self.base)
            .request(method, url.geturl())
            .headers(self.headers)
            .timeout(limit)
        )

    def posting(self, body: bytes, *, is_large: bool = False) -> RequestBuilder:
        request = self.request("POST", self.path, is_large=is_large)
        return request.header("content-type", "application/json").body_bytes(body)

    async def ask(self, request: RequestBuilder, read: Callable[[Any], T]) -> T:
        async with self._reply_to(request) as response:
            data = decode(await _content(response), self.transport.secrets)
        return self.parse(data, read, "This is not a batch API's reply")

    def parse(self, data: Any, read: Callable[[Any], T], complaint: str) -> T:
        """What `read` makes of the data. Data of another shape is a bad reply."""
        try:
            return read(data)
        except UNREADABLE:
            raise TransientError("bad_reply", f"{complaint}: {self.shown(data)}") from None

    async def with_retries(
        self,
        attempt: Callable[[], Awaitable[T]],
        again_after: tuple[type[TransientError], ...] = (TransientError,),
    ) -> T:
        """The result of `attempt`, retried for as long as --max-outage allows."""
        try:
            return await attempt()
        except again_after as failure:
            first = failure
        began = monotonic()

        async def deserves_another(error: Exception) -> bool:
            max_outage_s = min(self._max_outage_s, math.inf if self._is_reached else FIRST_CONTACT_SECONDS)
            if not isinstance(error, again_after) or monotonic() + (error.wait or 0) > began + max_outage_s:
                return False
            await self._ending.sleep(error.wait or 0)
            return not self._ending.has_rung()

        return await retry(attempt, first, deserves_another, self._ending.sleep)

    def sort(self, status: int, error: Any) -> TaskError:
        return sort_status(status, encode(error).decode(), secrets=self.transport.secrets)

    def shown(self, data: Any) -> str:
        return excerpt(encode(data).decode(), self.transport.secrets)

    @asynccontextmanager
    async def _reply_to(self, request: RequestBuilder) -> AsyncIterator[Response]:
        """The response if it is a success. Raises the fault that any other stands for."""
        try:
            async with request.build_streamed() as response:
                self._is_reached = True
                if not 200 <= response.status < 300:
                    self._refuse(response, await _content(response))
                yield response
        except PyreqwestError as error:
            fault = self._http.classify(error)
            if fault.kind == "timeout":
                fault.message = "The batch API did not reply in time."
            raise fault from None

    def _refuse(self, response: Response, content: bytes) -> None:
        secrets = self.transport.secrets
        if response.status in (404, 405, 410, 413, 501):
            message = f"HTTP {response.status}: {excerpt(content.decode(errors='replace'), secrets)}"
            raise BatchTooLarge(message) if response.status == 413 else BatchNotFound("no_batch", message)
        check_status(response, content, secrets)


async def _content(response: Response) -> bytes:
    content = await response.body_reader.read(MAX_REPLY_BYTES)
    return content.to_bytes() if content else b""


async def read_results(chunks: AsyncIterator[bytes], secrets: Sequence[str]) -> AsyncGenerator[ResultLine]:
    """Each line's result. An unreadable line fails only its own request, and one that names none is left out."""
    lines = Lines(MAX_REPLY_BYTES)
    async for chunk in chunks:
        for line in lines.feed(chunk):
            if result := _read_line(line, secrets):
                yield result
    if last := bytes(lines.begun).strip():
        result = _read_line(last, secrets)
        # Taken for the end, it would have all later requests paid for again.
        if len(last) <= MAX_REPLY_BYTES and not (result and isinstance(result[1], dict)):
            raise TransientError("connection", "The file of results ends in the middle of a line.")
        if result:
            yield result


def _read_line(line: bytes, secrets: Sequence[str]) -> ResultLine | None:
    try:
        if len(line) > MAX_REPLY_BYTES:
            raise oversized()
        data = decode(line, secrets) if line.lstrip().startswith(b"{") else None
    except TaskError as fault:
        named = _CUSTOM_ID.search(line)
        return named and (named[1].decode(), fault)
    return None if data is None else (str(data.get("custom_id")), data)
