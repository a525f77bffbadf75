"""Anthropic's batch API. litellm translates each request and reply, as it does for an ordinary call."""

import re
import sys
from datetime import datetime
from functools import cached_property
from typing import Any

import httpx

from evalmill._util.jsonio import encode, loads
from evalmill.batch.api import BadLines, BatchApi, BatchLine, BatchStatus, Unfinished
from evalmill.batch.submissions import Submission
from evalmill.errors import Rejected
from evalmill.models.faults import TransientError, excerpt
from evalmill.models.litellm_transport import as_completion, load_litellm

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
        headers = self._headers_for([], {})
        return {name: headers[name] for name in headers.keys() - {"content-type", "accept"}}

    @cached_property
    def _config(self) -> Any:
        return load_litellm().AnthropicConfig()

    def _headers_for(self, messages: list[Any], params: dict[str, Any]) -> dict[str, str]:
        transport = self.transport
        headers: dict[str, str] = self._config.validate_environment(
            {}, transport.bare_name, messages, params, {}, transport.key or "none", self.base
        )
        return headers

    async def line(self, body: bytes) -> BatchLine:
        try:
            return await self._translate(loads(body))
        except Exception as error:
            raise Rejected("bad_request", excerpt(str(error), self.transport.secrets)) from None

    async def _translate(self, request: dict[str, Any]) -> BatchLine:
        litellm, model = load_litellm(), self.transport.bare_name
        from litellm.anthropic_beta_headers_manager import update_request_with_filtered_beta
        from litellm.llms.anthropic.chat.transformation import ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY

        messages = litellm.utils.validate_and_fix_openai_messages(request.pop("messages"))
        params = litellm.utils.get_optional_params(
            model=model, custom_llm_provider="anthropic", drop_params=False, messages=messages, **request
        )
        json_mode = params.pop("json_mode", False)
        headers, notes = self._headers_for(messages, params), {"api_base": self.base}
        hints = {
            "json_tools": json_mode and params.get("tools"),
            "prefix_prompt": self._config.get_prefix_prompt(messages),
        }
        data = await self._config.async_transform_request(model, messages, params, notes, headers)
        headers, data = update_request_with_filtered_beta(headers, data, "anthropic", api_base=self.base)
        hints["tool_name_reverse_map"] = notes.get(ANTHROPIC_TOOL_NAME_REVERSE_MAP_KEY)
        needed = encode({name: hint for name, hint in hints.items() if hint}).decode()
        return BatchLine(encode(data), sys.intern(needed), headers.get(_BETA, ""))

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
            return self._translate_back(outcome["message"], loads(hints))
        except Exception:
            raise TransientError("bad_reply", f"The reply holds no answer: {self.shown(outcome)}") from None

    def _translate_back(self, message: Any, hints: dict[str, Any]) -> Any:
        litellm = load_litellm()
        from litellm.llms.anthropic.chat.transformation import JsonModeRequest

        if tools := hints.pop("json_tools", None):
            hints |= {"json_mode": True, "response_format_schema": JsonModeRequest(tools=tools).tool_schema()}
        raw = httpx.Response(200)
        response = self._config.transform_parsed_response(message, raw, litellm.ModelResponse(), **hints)
        return as_completion(response, message)
