"""OpenAI's batch API: a file of requests goes up, and an output file and an error file come back."""

from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from pyreqwest.multipart import FormBuilder, PartBuilder

from evalmill._util.jsonio import encode
from evalmill.batch.api import BadLines, BatchApi, BatchLine, BatchStatus, BatchTooLarge, Unfinished
from evalmill.batch.submissions import Submission
from evalmill.errors import Halted, TaskError
from evalmill.models.direct import RESPONSES, DirectTransport, base_path
from evalmill.models.faults import TransientError
from evalmill.models.responses_reply import as_completion

_LINE = b'{"custom_id":"%b","method":"POST","url":"%b","body":%b}\n'
_ENDED = ("completed", "expired", "cancelled", "failed")
_TOO_MUCH = ("token_limit_exceeded", "request_limit_exceeded", "maximum_requests_exceeded")


class OpenAI(BatchApi):
    """OpenAI's Batch API, for chat completions and responses."""

    path = "/batches"
    after = "after"
    max_requests = 50_000
    max_bytes = 200_000_000
    transport: DirectTransport

    @cached_property
    def base(self) -> str:
        parts = urlsplit(self.transport.url or "")
        return parts._replace(path=base_path(parts.path)).geturl()

    @cached_property
    def headers(self) -> dict[str, str]:
        return self.transport.credentials()

    async def line(self, body: bytes) -> BatchLine:
        api, body = self.transport.routed(body)
        return BatchLine(body, api if api == RESPONSES else "", f"/v1{api}")

    async def stage(self, lines: dict[str, BatchLine]) -> str:
        async def upload() -> str:
            content = b"".join(
                _LINE % (name.encode(), line.features.encode(), line.body) for name, line in lines.items()
            )
            file = PartBuilder.from_bytes(content).file_name("evalmill.jsonl").mime("application/jsonl")
            form = FormBuilder().text("purpose", "batch").part("file", file)
            request = self.request("POST", "/files", is_large=True).multipart(form)
            return await self.ask(request, lambda data: str(data["id"]))

        return await self.with_retries(upload)

    async def create(self, submission: Submission, lines: dict[str, BatchLine]) -> BatchStatus:
        endpoint = next(iter(lines.values())).features
        given = {"input_file_id": submission.anchor, "endpoint": endpoint, "completion_window": "24h"}
        body = encode(given | {"metadata": {"evalmill": submission.token}})
        return await self.ask(self.posting(body), self.read_status)

    def read_status(self, data: Any) -> BatchStatus:
        counts = data.get("request_counts") or {}
        files = filter(None, (data.get("output_file_id"), data.get("error_file_id")))
        errors = (data.get("errors") or {}).get("data") or []
        # Replies that are billed and not yet in a file must not be taken for missing.
        is_unwritten = counts.get("completed") and not data.get("output_file_id")
        return BatchStatus(
            str(data["id"]),
            float(data["created_at"]),
            int(counts.get("total") or 0),
            int(counts.get("completed") or 0) + int(counts.get("failed") or 0),
            data["status"] in _ENDED and not is_unwritten,
            tuple(f"/files/{name}/content" for name in files),
            ((data.get("metadata") or {}).get("evalmill"), data.get("input_file_id")),
            self._refusal(errors) if data["status"] == "failed" else None,
        )

    def _refusal(self, errors: list[Any]) -> TaskError:
        if too_large := [error for error in errors if error.get("code") in _TOO_MUCH]:
            return BatchTooLarge(self.shown({"error": too_large[0]}))
        faults = [(error.get("line"), self.sort(400, {"error": error})) for error in errors]
        for line, fault in faults:
            if isinstance(fault, Halted) or not line:
                return fault
        if not faults:
            return Halted("batch_refused", "The provider gave no reason.")
        return BadLines({line - 1: fault for line, fault in faults})

    def read_result(self, result: Any, hints: str) -> Any:
        if response := result.get("response"):
            if response["status_code"] != 200:
                raise self.sort(response["status_code"], response.get("body") or result)
            return as_completion(response["body"]) if hints == RESPONSES else response["body"]
        code = result["error"].get("code")
        if code in ("batch_expired", "batch_cancelled"):
            raise Unfinished(code)
        # With no status to go by, it is the request's own fault only if the text says which.
        fault = self.sort(400, result)
        if fault.kind == "bad_request":
            raise TransientError("provider_error", self.shown(result), done=False)
        raise fault
