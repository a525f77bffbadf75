"""The transport for providers that only `litellm.acompletion` can call."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlsplit
from uuid import uuid4

from evalmill._util.jsonio import encode, loads
from evalmill.errors import Halted, Rejected, TaskError, UsageError, causes_of, did_you_mean
from evalmill.models.anthropic import AnthropicAssembler
from evalmill.models.chat_stream import ChatAssembler
from evalmill.models.endpoint import Endpoint
from evalmill.models.faults import (
    CarriedFault,
    TransientError,
    Unreachable,
    excerpt,
    sort_model_status,
    sort_status,
)
from evalmill.models.gemini import GeminiAssembler, gemini_completion
from evalmill.models.http import Received, timed_out
from evalmill.models.litellm_library import as_completion, complaint, load_litellm
from evalmill.models.replies import stated_fault, states_error
from evalmill.models.transport import Transport

if TYPE_CHECKING:
    from evalmill.models.litellm_http import PoolTransport

# For these, litellm sends through a client that it is handed, and so through our pool.
_ON_OUR_POOL = (
    *("anthropic", "azure_ai", "bedrock", "deepseek", "fireworks_ai"),
    *("gemini", "groq", "mistral", "together_ai", "vertex_ai", "vertex_ai_beta", "xai"),
)
_AWS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_REGION_NAME."
_GOOGLE = "Set GOOGLE_APPLICATION_CREDENTIALS or run `gcloud auth application-default login`, and set VERTEXAI_PROJECT."
# These also find credentials in files and on the machine, so a missing variable proves nothing.
_SIGN_IN = {
    **dict.fromkeys(("bedrock", "sagemaker", "sagemaker_chat"), _AWS),
    **dict.fromkeys(("vertex_ai", "vertex_ai_beta"), _GOOGLE),
    "azure": "Set AZURE_API_BASE and AZURE_API_KEY.",
    "azure_ai": "Set AZURE_AI_API_BASE and AZURE_AI_API_KEY.",
}
_NO_SIGN_IN = ("Credential", "ProfileNotFound", "RefreshError", "SSOToken", "TokenRetrieval")
_PACKAGES = {"google": "'evalmill[vertex]'", "vertexai": "google-cloud-aiplatform", "azure": "azure-identity"}
_CHAT_STREAMS = (b',"stream":true,"stream_options":{"include_usage":true}', b',"stream":true')
_RAW = "llm_provider-"


class LitellmTransport(Transport):
    """Sends a request through `litellm.acompletion`, with litellm's retries and logging off."""

    _is_tried = False

    def check_access(self) -> None:
        super().check_access()
        litellm = load_litellm()
        if self.prefix not in litellm.provider_list:
            known = [getattr(provider, "value", provider) for provider in litellm.provider_list]
            hint = did_you_mean(self.prefix, known)
            raise UsageError(
                f"{self.name}: there is no provider {self.prefix!r}. {hint if len(hint) < 80 else ''} "
                f"For an OpenAI-compatible server, write openai/{self.model} and set OPENAI_BASE_URL."
            )
        is_checked = (
            self.provider.needs_key or self.provider.own_key_variable or self.prefix.startswith((*_SIGN_IN,))
        )
        if self.at_home and not is_checked:
            found = litellm.validate_environment(self.model)
            if not found["keys_in_environment"] and found["missing_keys"]:
                raise UsageError(f"{self.name} needs an API key: set {' or '.join(found['missing_keys'])}.")

    @property
    def key_advice(self) -> str:
        return _SIGN_IN.get(self.prefix) or super().key_advice

    def check_params(self, params: dict[str, Any]) -> None:
        self._check_mapping(params)
        if isinstance(stop := params.get("stop"), list) and len(stop) > 4:
            raise UsageError(f"{self.name} would be sent only the first 4 of `stop`. Give no more.")
        if not self._is_tried:
            with ThreadPoolExecutor(1) as thread:  # This one may be running a loop.
                thread.submit(Context().run, asyncio.run, self._try_out(loads(encode(params)))).result()
            self._is_tried = True

    def _check_mapping(self, params: dict[str, Any]) -> None:
        litellm = load_litellm()
        if not params:
            return
        try:
            mapped = litellm.utils.get_optional_params(
                model=self.bare_name, custom_llm_provider=self.prefix, drop_params=False, **params
            )
        except litellm.UnsupportedParamsError as error:
            raise UsageError(f"{self.name}: {complaint(error, self.secrets)}. Leave it out.") from None
        thinking = params.get("thinking")
        if isinstance(thinking, dict) and str(thinking.get("budget_tokens") or "") not in str(mapped):
            raise UsageError(
                f"{self.name} does not take thinking.budget_tokens. Give reasoning_effort instead."
            )
        if self.row.get("supports_sampling_params") is False and params.get("top_k") is not None:
            raise UsageError(f"{self.name} does not take top_k. Leave it out.")

    async def _try_out(self, params: dict[str, Any]) -> None:
        """Make a call that is stopped before it is sent. It finds the credentials, and does litellm's late imports."""
        try:
            with suppress(CarriedFault):
                await self._complete(
                    {"messages": [{"role": "user", "content": "."}], **params}, is_trial=True
                )
        except Exception as error:
            stop = self._stop_for(error) or self._not_signed_in(error)
            raise UsageError(f"{self.name} cannot be called. {stop.message}") from None

    async def load(self) -> None:
        await asyncio.to_thread(load_litellm)

    async def open(self) -> None:
        """Nothing is left to do after the trial call."""

    @cached_property
    def _options(self) -> dict[str, Any]:
        options = {"model": self.model, "max_retries": 0, "timeout": self.http.timeout, "drop_params": False}
        if not self.at_home:
            options["api_base"] = self.url
        provider = self.provider
        is_chosen = provider.needs_key or (
            self.key and self.prefix == "gemini"
        )  # else GOOGLE_API_KEY would win
        if provider.own_url or provider.own_key_variable or is_chosen:
            # Without a key, litellm would look in the environment.
            options["api_key"] = self.key or "none"
        if self.prefix not in _ON_OUR_POOL and self.prefix in load_litellm().openai_compatible_providers:
            options["allowed_openai_params"] = ["max_retries"]  # else some drop it, and retry unseen
        return options

    @cached_property
    def _pool(self) -> "PoolTransport | None":
        from evalmill.models.litellm_http import PoolTransport

        return (
            PoolTransport(self.http, self.secrets, self._endpoint_at) if self.prefix in _ON_OUR_POOL else None
        )

    def _endpoint_at(self, url: str) -> Endpoint | None:
        """What streams the replies of this address, if it is of an API whose stream is known."""
        parts = urlsplit(url)
        start, _, verb = parts.path.rpartition(":")
        if verb == "generateContent":
            query = f"{parts.query}&alt=sse".lstrip("&")
            streamed = parts._replace(path=f"{start}:streamGenerateContent", query=query).geturl()
            return Endpoint(self.http, url, self.secrets, GeminiAssembler, (b"",), streamed)
        if verb == "rawPredict" and "/publishers/anthropic/" in start:
            streamed = parts._replace(path=f"{start}:streamRawPredict").geturl()
            return Endpoint(self.http, url, self.secrets, AnthropicAssembler, stream_url=streamed)
        if self.prefix == "anthropic" or parts.path.endswith("/v1/messages"):
            return Endpoint(self.http, url, self.secrets, AnthropicAssembler)
        if parts.path.endswith("/chat/completions") and self.row.get("supports_native_streaming", True):
            return Endpoint(self.http, url, self.secrets, ChatAssembler, _CHAT_STREAMS)
        return None

    def pack(self, request: dict[str, Any]) -> bytes:
        return encode(request)

    async def send(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        exchange = self._pool.begin() if self._pool else None
        try:
            async with asyncio.timeout(self.http.timeout + bool(exchange)):
                response = await self._complete(loads(body))  # a copy, since litellm edits it
        except TimeoutError:
            raise timed_out(self.http.timeout) from None
        except CarriedFault as carried:
            raise carried.fault from None
        except Exception as error:
            if stop := self._stop_for(error):
                raise stop from None
            if not (exchange and (received := exchange.received)):
                raise self._sort(error) from None
            with suppress(Exception):  # litellm raises for a Gemini model's malformed tool call.
                if "candidates" in received.data:
                    return received.handed_on(gemini_completion(self.bare_name, received))
            raise self._no_answer(received) from None
        if exchange and (received := exchange.received):
            return received.handed_on(as_completion(response, received.data))
        return as_completion(response, None), _headers_of(response)

    async def embed(self, body: bytes) -> tuple[Any, Mapping[str, str]]:
        litellm = load_litellm()
        token = litellm.utils.is_internal_call.set(True)
        try:
            async with asyncio.timeout(self.http.timeout):
                response = await litellm.aembedding(**loads(body) | self._options)
        except TimeoutError:
            raise timed_out(self.http.timeout) from None
        except Exception as error:
            raise self._stop_for(error) or self._sort(error) from None
        finally:
            litellm.utils.is_internal_call.reset(token)
        return response.model_dump(include={"data", "usage"}, warnings=False), _headers_of(response)

    async def _complete(self, request: dict[str, Any], is_trial: bool = False) -> Any:
        litellm, call = load_litellm(), request | self._options
        if self._pool:
            call["client"] = self._pool.client
        if is_trial or not self.row:
            log, call = litellm.utils.function_setup(
                "acompletion", litellm.utils.Rules(), datetime.now(), litellm_call_id=str(uuid4()), **call
            )
            # The search for a price doubles a call's CPU when the model has none.
            log.response_cost_calculator = lambda *_, **__: None
            if is_trial:
                log.pre_call = _stop_unsent
            call["litellm_logging_obj"] = log
        # litellm does not log an internal call. Logging costs CPU, outlives the loop and feeds callbacks.
        token = litellm.utils.is_internal_call.set(True)
        try:
            return await litellm.acompletion(**call)
        finally:
            litellm.utils.is_internal_call.reset(token)

    def _no_answer(self, received: Received) -> TaskError:
        """The fault for a reply that litellm could not read."""
        if isinstance(received.data, dict) and states_error(received.data):
            return stated_fault(received.data, self.secrets)
        shown = excerpt(encode(received.data).decode(), self.secrets)
        return TransientError("bad_reply", f"The reply holds no answer: {shown}")

    def _stop_for(self, error: BaseException) -> Halted | None:
        """What stops the run, if a package or the credentials are missing, however litellm wrapped that."""
        for link in reversed([*causes_of(error)]):
            if isinstance(link, ImportError):
                # A module's name is no safe guess at its package's, which litellm's own message may give.
                package = _PACKAGES.get((link.name or "").partition(".")[0])
                said = complaint(link if package else error, self.secrets).rstrip(".")
                fix = f"Run: pip install {package}" if package else "Install the package that it lacks."
                return Halted("missing_package", f"litellm cannot import what it needs: {said}. {fix}")
            if any(word in type(link).__name__ for word in _NO_SIGN_IN) and not getattr(link, "retryable", 0):
                return self._not_signed_in(link)
        return None

    def _not_signed_in(self, error: BaseException) -> Halted:
        said = complaint(error, self.secrets).rstrip(".")
        return Halted("bad_key", f"{said}. {_SIGN_IN.get(self.prefix, '')}".strip())

    def _sort(self, error: BaseException) -> TaskError:
        """The fault behind litellm's exception, whose own status and class lose what the server said."""
        chain = [*causes_of(error)]
        names = " ".join(type(link).__name__ for link in chain)
        text = complaint(error, self.secrets)
        if "UnsupportedParams" in names:
            return Rejected("bad_request", text)
        if any(
            name in names
            for name in ("ConnectError", "ConnectorError", "ConnectTimeout", "NewConnectionError")
        ):
            return Unreachable("unreachable", f"No connection: {text}")
        if isinstance(error, load_litellm().Timeout):
            return timed_out(self.http.timeout)
        for link in reversed(chain):
            response: Any = getattr(link, "response", None)
            # litellm's own exceptions carry made-up responses.
            if hasattr(response, "text") and not type(link).__module__.startswith("litellm"):
                return sort_model_status(response.status_code, response.text, response.headers, self.secrets)
        status = getattr(error, "status_code", None)
        # For an error under HTTP 200 that has no code, litellm makes up a 422, on a bare Exception.
        if status == 422 and type(chain[-1]) is Exception:
            return TransientError("provider_error", f"An error under HTTP 200: {text}")
        if isinstance(status, int) and 400 <= status < 500:
            headers = getattr(error, "litellm_response_headers", None) or {}
            return sort_status(status, str(error), headers, self.secrets)
        return TransientError("connection", text)


def _headers_of(response: Any) -> dict[str, str]:
    raw = response.hidden_params.get("additional_headers") or {}
    return {name.removeprefix(_RAW): str(raw[name]) for name in raw if name.startswith(_RAW)}


def _stop_unsent(*_: object, **__: object) -> NoReturn:
    raise CarriedFault(TaskError("unsent", ""))
