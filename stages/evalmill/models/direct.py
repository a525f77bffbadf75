"""The transport for OpenAI-compatible chat endpoints: one plain POST."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from pyreqwest.http import HeaderMap, Url

from evalmill import registry
from evalmill._util.jsonio import dumps
from evalmill.config.models import ModelSpec
from evalmill.cost.catalog import Row
from evalmill.models.http import Http, check_status
from evalmill.models.providers import STAND_IN
from evalmill.models.replies import decode
from evalmill.models.transport import Transport

ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}


class DirectTransport(Transport):
    """Posts requests as they are."""

    def __init__(self, spec: ModelSpec, row: Row, http: Http) -> None:
        super().__init__(spec, row, http)
        self._servers = ExitStack()
        self._at_openai = self.prefix == "openai" and self.at_home
        # OpenAI's reasoning models refuse the older name, and many other servers know only that one.
        self._renames_cap = self._at_openai or (self.prefix == "openai" and row.get("supports_reasoning"))

    def check_access(self) -> None:
        super().check_access()
        if self.prefix != STAND_IN:
            self._chat_url(self.url or "")

    async def open(self) -> None:
        url = self.url or ""
        if self.prefix == STAND_IN:
            url = f"{self._servers.enter_context(registry.load('servers', 'standin')()).url}/v1"
        self._target = self._chat_url(url)
        self._headers = HeaderMap({"content-type": "application/json", **self.credentials()})

    def credentials(self) -> dict[str, str]:
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        if self.prefix == "openai" and not self.provider.own_url:
            headers |= {
                header: os.environ[name] for name, header in ACCOUNT_HEADERS.items() if os.getenv(name)
            }
        return headers

    def _chat_url(self, base: str) -> Url:
        parts = urlsplit(base)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        if not path and self.prefix.startswith("ollama"):
            path = "/v1"
        try:
            return Url(parts._replace(path=f"{path}/chat/completions").geturl())
        except ValueError:
            raise self._bad_url() from None

    def pack(self, request: dict[str, Any]) -> bytes:
        payload = {**request, "model": self.bare_name}
        if self._renames_cap and "max_tokens" in payload:
            payload.setdefault("max_completion_tokens", payload.pop("max_tokens"))
        return dumps(payload)

    async def send(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        response, content = await self.http.send("POST", self._target, self._headers, body)
        if response.status != 200:
            check_status(response, content, self.secrets)
        return decode(content, self.secrets), response.headers

    async def close(self) -> None:
        self._servers.close()
