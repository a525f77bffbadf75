"""The transport for Anthropic and Gemini: litellm translates, and evalmill does all the rest."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from evalmill._util.jsonio import loads_exact
from evalmill.errors import Rejected
from evalmill.models.anthropic import AnthropicTranslation
from evalmill.models.gemini import GeminiTranslation
from evalmill.models.litellm_library import complaint
from evalmill.models.litellm_transport import LitellmTransport
from evalmill.models.translation import Translation

TRANSLATIONS = {"anthropic": AnthropicTranslation, "gemini": GeminiTranslation}
# Any other parameter may be an option of litellm's own, such as extra_headers, which only `acompletion` reads.
TRANSLATED_PARAMS = {
    *("messages", "max_tokens", "max_completion_tokens", "stop", "n", "user", "safety_settings"),
    *(
        "temperature",
        "top_p",
        "top_k",
        "seed",
        "presence_penalty",
        "frequency_penalty",
        "logprobs",
        "top_logprobs",
    ),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("reasoning_effort", "thinking", "output_config", "cache_control", "service_tier", "speed"),
}


class TranslatedTransport(LitellmTransport):
    """Sends what `litellm.acompletion` would, at a fraction of its CPU."""

    @cached_property
    def translation(self) -> Translation:
        return TRANSLATIONS[self.prefix](self.bare_name, self._options.get("api_key", ""), self.url or "")

    def check_params(self, params: dict[str, Any]) -> None:
        self.translation  # noqa: B018  It may lack a key.
        if params.keys() <= TRANSLATED_PARAMS:
            self._check_mapping(params)
        else:
            super().check_params(params)

    async def open(self) -> None:
        endpoint = self._endpoint_at(self.translation.url)
        assert endpoint
        self._endpoint = endpoint

    async def send(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        request, translation = loads_exact(body), self.translation
        if not request.keys() <= TRANSLATED_PARAMS:
            return await super().send(body)
        try:
            translated = await translation.request(request)
        except Exception as error:
            raise self._stop_for(error) or Rejected("bad_request", complaint(error, self.secrets)) from None
        del request  # It may be large, and the reply far off.
        received = await translation.send(self._endpoint, translated)
        try:
            return received.handed_on(translation.completion(received, translated.hints))
        except Exception as error:
            raise self._stop_for(error) or self._no_answer(received) from None
