"""Gemini's generateContent API: litellm's translation of it, and its stream."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from evalmill._util.jsonio import encode, loads_exact
from evalmill.errors import UsageError
from evalmill.models.assembler import Assembler
from evalmill.models.endpoint import Endpoint
from evalmill.models.http import Received
from evalmill.models.litellm_library import as_completion, load_litellm
from evalmill.models.translation import Translated, Translation

_UNUSED = ("client", "timeout", "extra_headers", "logging_obj", "gemini_api_key", "api_base")
_NOT_VERTEX = dict.fromkeys(("vertex_project", "vertex_location"))
_TEXT_PART = {"text", "thought", "thoughtSignature"}


class GeminiTranslation(Translation):
    """For Google AI Studio."""

    provider = "gemini"

    def __init__(self, model: str, key: str, url: str | None) -> None:
        super().__init__(model)
        main = self._litellm.main
        if not (key := key or main.get_api_key_from_env()):
            raise UsageError(f"gemini/{model} needs an API key: set GEMINI_API_KEY.")
        self._key, self.url = main.vertex_chat_completion._get_token_and_url(
            model, None, key, None, None, None, False, self.provider, url
        )

    async def _translate(self, messages: list[Any], params: dict[str, Any]) -> Translated:
        from litellm.llms.vertex_ai.gemini.transformation import async_transform_request_body

        notes = {"custom_llm_provider": self.provider}
        headers = self._config.validate_environment({}, self._model, messages, params, notes, self._key)
        data = await async_transform_request_body(
            messages=messages,
            model=self._model,
            optional_params=params,
            litellm_params=notes,
            vertex_auth_header=None,
            context_caching=False,  # It would make a cache that is billed by the hour, in a call of its own.
            **notes | _NOT_VERTEX | dict.fromkeys(_UNUSED),
        )
        return Translated(encode(data), headers, {})

    async def send(self, endpoint: Endpoint, request: Translated) -> Received:
        """Gemini gives a very long reply in several calls."""
        received = await endpoint.send(request.headers, request.body)
        match received.data:
            case {"candidates": [{"finishReason": "CONTINUATION"}, *_]}:
                from litellm.llms.vertex_ai.gemini.long_decode import collect_hops_async, merge_hops

                async def post(body: Mapping[str, Any]) -> Any:
                    further = await endpoint.send(request.headers, encode(dict(body)))
                    return SimpleNamespace(json=lambda: further.data, headers={})

                parts = await collect_hops_async(received.data, loads_exact(request.body), post)
                return replace(received, data=merge_hops(parts))
        return received

    def completion(self, received: Received, hints: dict[str, Any]) -> Any:
        return gemini_completion(self._model, received)


def gemini_completion(model: str, received: Received) -> Any:
    """The chat completion for Gemini's reply, from AI Studio or Vertex."""
    litellm, reply = load_litellm(), received.data
    if isinstance(reply, list):  # The stream of a server that ignores `alt=sse`
        assembler = GeminiAssembler(())
        for event in reply:
            assembler.add(event)
        reply = assembler.whole()
    response = litellm.VertexGeminiConfig().transform_google_generate_content_to_openai_model_response(
        {"usageMetadata": {}, **reply},
        litellm.ModelResponse(),
        model,
        SimpleNamespace(optional_params={}, litellm_params={}),
        SimpleNamespace(headers=dict(received.headers)),
    )
    return as_completion(response, reply)


class GeminiAssembler(Assembler):
    """Joins the partial replies of Gemini's stream, which has no end mark, into one."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__(secrets)
        self._reply: dict[str, Any] = {}
        self._candidate: dict[str, Any] = {}
        self._parts: list[tuple[dict[str, Any], list[str]]] = []
        self._logprobs: dict[str, list[Any]] = {}

    def add(self, event: Any) -> None:
        for candidate in (event.pop("candidates", None) or ())[:1]:
            self._reply.pop("usageMetadata", None)  # Earlier counts are no totals.
            for part in (candidate.pop("content", None) or {}).get("parts") or ():
                self._add_part(part)
            for name, tokens in (candidate.pop("logprobsResult", None) or {}).items():
                if isinstance(tokens, list):
                    self._logprobs.setdefault(name, []).extend(tokens)
            self._candidate |= candidate
        self._reply |= event

    def _add_part(self, part: dict[str, Any]) -> None:
        self.wrote()
        self.is_writing = "text" in part and not part.get("thought")
        if "text" not in part:
            self._parts.append((part, []))
            return
        last, pieces = self._parts[-1] if self._parts else ({}, [])
        is_signed_twice = "thoughtSignature" in last and "thoughtSignature" in part
        is_same_kind = part.keys() <= _TEXT_PART and bool(part.get("thought")) == bool(last.get("thought"))
        if pieces and is_same_kind and not is_signed_twice:
            last |= part
            pieces.append(part["text"])
        elif part["text"] or len(part) > 1:
            self._parts.append((part, [part["text"]]))

    def whole(self) -> Any:
        counts = self._reply.get("usageMetadata") or {}
        self.has_usage = "candidatesTokenCount" in counts or bool(counts and not self._parts)
        if not self._candidate.get("finishReason"):
            return self._reply if (self._reply.get("promptFeedback") or {}).get("blockReason") else None
        parts = [part | {"text": "".join(pieces)} if pieces else part for part, pieces in self._parts]
        candidate = {"content": {"role": "model", "parts": parts}, **self._candidate}
        if self._logprobs:
            candidate["logprobsResult"] = self._logprobs
        return self._reply | {"candidates": [candidate]}
