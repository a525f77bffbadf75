"""What the two transports have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from evalmill._util import redaction
from evalmill.config.models import ModelSpec
from evalmill.cost.catalog import Row
from evalmill.errors import UsageError
from evalmill.models.http import Http
from evalmill.models.providers import provider_named, public_url


class Transport(ABC):
    """Carries one request in OpenAI's chat form to one model, once."""

    def __init__(self, spec: ModelSpec, row: Row, http: Http) -> None:
        self.http = http
        self.name, self.model = spec.name, spec.model
        self.row = row
        self.prefix, _, self.bare_name = spec.model.partition("/")
        self.provider = provider_named(self.prefix).for_model(spec)
        self.url = self.provider.url
        self.key = self.provider.key
        self.at_home = self.url == self.provider.default_url
        try:
            parts = urlsplit(self.url or "")
        except ValueError:
            raise self._bad_url() from None
        self.endpoint = self.prefix if self.at_home else public_url(self.url or "")
        in_query = [value for key, value in parse_qsl(parts.query) if redaction.is_secret_name(key)]
        self.secrets = (self.key, unquote(parts.password or parts.username or ""), *in_query)
        for secret in self.secrets:
            redaction.register(secret)

    def check_access(self) -> None:
        """Raise UsageError unless there is an address, and a key where one is needed."""
        variable = self.provider.key_variable
        if self.provider.own_key_variable and not self.key:
            raise UsageError(f"{self.name} takes its key from {variable}, which is not set. Export it.")
        if self.provider.needs_key and self.at_home and not self.key:
            raise UsageError(
                f"{self.name} needs an API key: set {variable}. "
                f"For a local server, set {self.provider.url_variable} instead."
            )
        if not (self.key.isascii() and self.key.isprintable()):
            raise UsageError(f"{variable} holds a character that no key has. Copy the key again.")
        parts = urlsplit(self.url or "")
        if self.url and not (parts.scheme in ("http", "https") and parts.hostname):
            raise self._bad_url()

    @property
    def key_advice(self) -> str:
        """What to do when the provider refuses the credentials."""
        return f"Put a working key in {self.provider.key_variable}."

    def _bad_url(self) -> UsageError:
        return UsageError(
            f"{self.name} needs {self.provider.url_variable} to be a URL, such as http://localhost:8000/v1."
        )

    def check_params(self, params: dict[str, Any]) -> None:  # noqa: B027
        """Raise UsageError for a parameter that would be refused or dropped."""

    async def load(self) -> None:  # noqa: B027
        """Do any slow importing off the event loop."""

    @abstractmethod
    async def open(self) -> None:
        """Get ready for the first call."""

    @abstractmethod
    def pack(self, request: dict[str, Any]) -> bytes:
        """The request as JSON that `send` takes."""

    @abstractmethod
    async def send(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        """The chat completion and the response's headers."""

    @abstractmethod
    async def embed(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        """The response and its headers, for a request in the form of OpenAI's embeddings API."""

    async def close(self) -> None:  # noqa: B027
        """Stop whatever `open` started."""
