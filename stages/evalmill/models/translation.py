"""litellm's translation for one model, without the rest of `acompletion`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple
from uuid import uuid4

from evalmill._util.jsonio import encode
from evalmill.models.endpoint import Endpoint
from evalmill.models.http import Received
from evalmill.models.litellm_library import load_litellm

_MARK = uuid4().hex
_MOST_TEMPLATES = 64
_LARGEST_TEMPLATE = 1 << 18


class Translated(NamedTuple):
    """A request in the provider's form."""

    body: bytes
    headers: dict[str, str]
    hints: dict[str, Any]
    """What it takes to translate the reply, as plain data."""


class Translation(ABC):
    """Takes those steps of `acompletion` that shape what a model is sent, and how its reply is read."""

    provider: str
    url: str

    def __init__(self, model: str) -> None:
        self._litellm, self._model = load_litellm(), model
        self._config = self._litellm.utils.ProviderConfigManager.get_provider_chat_config(
            model, self._litellm.LlmProviders(self.provider)
        )
        self._templates: dict[bytes, Translated] = {}

    async def request(self, request: dict[str, Any]) -> Translated:
        """Translate a request, which is edited on the way.

        Most of a run's requests differ only in the user's last text, which litellm passes on as it is unless it
        is blank. So those are translated once, with a mark in its place.
        """
        last = request["messages"][-1]
        text = last.get("content")
        if last.get("role") != "user" or type(text) is not str or not text or text.isspace():
            return await self._translate(*self._mapped(request))
        last["content"] = _MARK
        key = encode(request)
        if (template := self._templates.get(key)) is None:
            template = await self._translate(*self._mapped(request))
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
            if len(template.body) <= _LARGEST_TEMPLATE:
                self._templates[key] = template
        body, headers, hints = template
        return Translated(body.replace(_MARK.encode(), encode(text)[1:-1]), headers, hints)

    def _mapped(self, request: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The request's messages, tidied, and its parameters under the provider's names."""
        utils, named = self._litellm.utils, {"model": self._model, "custom_llm_provider": self.provider}
        messages = request.pop("messages")
        unsigned = utils.messages_without_foreign_thought_signatures(
            "acompletion", messages=messages, **named
        )
        messages = utils.validate_and_fix_openai_messages(unsigned or messages, self._model)
        messages = [
            *self._config.translate_developer_role_to_system_role(
                messages, api_base=self.url, model_info=None, **named
            )
        ]
        request["tool_choice"] = utils.validate_chat_completion_tool_choice(request.get("tool_choice"))
        request["thinking"] = utils.validate_and_fix_thinking_param(request.get("thinking"))
        return messages, utils.get_optional_params(drop_params=False, messages=messages, **named, **request)

    @abstractmethod
    async def _translate(self, messages: list[Any], params: dict[str, Any]) -> Translated: ...

    async def send(self, endpoint: Endpoint, request: Translated) -> Received:
        return await endpoint.send(request.headers, request.body)

    @abstractmethod
    def completion(self, received: Received, hints: dict[str, Any]) -> Any:
        """The chat completion for the provider's reply to a request with these hints."""
