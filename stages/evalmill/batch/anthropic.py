"""Anthropic's batch API. litellm translates each request and reply, as it does for an ordinary call."""

import re
import sys
from datetime import datetime
from functools import cached_property
from typing import Any

from evalmill._util.jsonio import encode, loads
from evalmill.batch.api import BadLines, BatchApi, BatchLine, BatchStatus, Unfinished
from evalmill.batch.submissions import Submission
from evalmill.errors import Rejected
from evalmill.models.anthropic import AnthropicTranslation
from evalmill.models.faults import TransientError
from evalmill.models.http import Received
from evalmill.models.litellm_library import complaint

_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_BETA = "anthropic-beta"
_NAMED_REQUEST = re.compile(r"\brequests\.(\d+)\b")


class Anthropic(BatchApi):
    """Anthropic's Message Batches."""

    path = "/v1/messages/batches"
    after = "after_id"
    max_requests = 100_000
    max_bytes = 256_000_000

    @cached_property
    def base(self) -> str:
        return (self.transport.url or "").removesuffix("/v1/messages")

    @cached_property
    def headers(self) -> dict[str, str]:
        headers = self._translation.headers([], {})
        return {name: headers[name] for name in headers.keys() - {"content-type", "accept"}}

    @cached_property
    def _translation(self) -> AnthropicTranslation:
        return AnthropicTranslation(self.transport.bare_name, self.transport.key, self.base)

    async def line(self, body: bytes) -> BatchLine:
        try:
            body, headers, hints = await self._translation.request(loads(body))
        except Exception as error:
            raise Rejected("bad_request", complaint(error, self.transport.secrets)) from None
        return BatchLine(body, sys.intern(encode(hints).decode()), headers.get(_BETA, ""))

    async def stage(self, lines: dict[str, BatchLine]) -> str | None:
        """The id of the newest batch so far. Ours will come after it, and can carry no label."""
        newest, _ = await self.page(limit=1)
        return newest[0].id if newest else None

    async def create(self, submission: Submission, lines: dict[str, BatchLine]) -> BatchStatus:
        items = (
            b'{"custom_id":"%b","params":%b}' % (name.encode(), line.body) for name, line in lines.items()
        )
        request = self.posting(b'{"requests":[%b]}' % b",".join(items), is_large=True)
        if features := next(iter(lines.values())).features:
            request = request.headers({_BETA: features})
        try:
            return await self.ask(request, self.read_status)
        except Rejected as refusal:
            if named := _NAMED_REQUEST.search(refusal.message):
                raise BadLines({int(named[1]): refusal}) from None
            raise

    def read_status(self, data: Any) -> BatchStatus:
        counts = data["request_counts"]
        total = sum(
            int(counts[name]) for name in ("processing", "succeeded", "errored", "canceled", "expired")
        )
        return BatchStatus(
            str(data["id"]),
            datetime.fromisoformat(data["created_at"]).timestamp(),
            total,
            total - int(counts["processing"]),
            data["processing_status"] == "ended",
            (f"{self.path}/{data['id']}/results",),
        )

    def read_result(self, result: Any, hints: str) -> Any:
        outcome = result["result"]
        if outcome["type"] in ("expired", "canceled"):
            raise Unfinished(outcome["type"])
        if outcome["type"] != "succeeded":
            error = outcome["error"]
            raise self.sort(_STATUSES.get(error.get("error", error).get("type"), 500), error)
        try:
            return self._translation.completion(Received(outcome["message"], {}), loads(hints))
        except Exception:
            raise TransientError("bad_reply", f"The reply holds no answer: {self.shown(outcome)}") from None
