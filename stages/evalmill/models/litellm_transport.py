"""The transport for every provider whose API is not OpenAI's chat form. litellm translates."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from evalmill._util.jsonio import encode, loads, plain
from evalmill.errors import Halted, Rejected, TaskError, UsageError, causes_of, did_you_mean
from evalmill.models.decoding import decoded
from evalmill.models.faults import (
    CarriedFault,
    TransientError,
    Unreachable,
    excerpt,
    sort_model_status,
    sort_status,
)
from evalmill.models.http import timed_out
from evalmill.models.replies import is_broken
from evalmill.models.transport import Transport

if TYPE_CHECKING:
    from evalmill.models.litellm_http import PoolTransport

_QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_MODE": "PRODUCTION",  # else it reads .env files
    "LITELLM_LOG": "ERROR",
    "AIOHTTP_CONNECTOR_LIMIT": "0",
    "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "0",
}
# For these, litellm sends through a client that it is handed, and so through our pool.
_ON_OUR_POOL = (
    *("anthropic", "azure_ai", "bedrock", "deepseek", "fireworks_ai"),
    *("gemini", "groq", "mistral", "together_ai", "xai"),
)
# These also find credentials in files and on the machine, so a missing variable proves nothing.
_OWN_SIGN_IN = ("anthropic", "azure", "bedrock", "openai", "sagemaker", "vertex_ai")
_RAW = "llm_provider-"


@cache
def load_litellm() -> Any:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    import litellm

    litellm.suppress_debug_info = True
    return litellm


def _unpriced(call: dict[str, Any]) -> dict[str, Any]:
    """Spare a call litellm's search for a price, which doubles its CPU when the model has none."""
    utils = load_litellm().utils
    log, call = utils.function_setup(
        "acompletion", utils.Rules(), datetime.now(), litellm_call_id=str(uuid4()), **call
    )
    log.response_cost_calculator = lambda *_, **__: None
    return {**call, "litellm_logging_obj": log}


class LitellmTransport(Transport):
    """Sends a request through `litellm.acompletion`, with litellm's retries and logging off."""

    _pool: "PoolTransport | None" = None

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
        if self.at_home and not self.provider.own_key_variable and not self.prefix.startswith(_OWN_SIGN_IN):
            found = litellm.validate_environment(self.model)
            if not found["keys_in_environment"] and found["missing_keys"]:
                raise UsageError(f"{self.name} needs an API key: set {' or '.join(found['missing_keys'])}.")

    def check_params(self, params: dict[str, Any]) -> None:
        litellm = load_litellm()
        if not params:
            return
        try:
            litellm.utils.get_optional_params(
                model=self.bare_name, custom_llm_provider=self.prefix, drop_params=False, **params
            )
        except litellm.UnsupportedParamsError as error:
            raise UsageError(f"{self.name}: {_reason(error)}. Leave it out.") from None
        if self.row.get("supports_sampling_params") is False and params.get("top_k") is not None:
            raise UsageError(f"{self.name} does not take top_k. Leave it out.")

    async def load(self) -> None:
        await asyncio.to_thread(load_litellm)

    async def open(self) -> None:
        from evalmill.models.litellm_http import PoolTransport

        self._options: dict[str, Any] = {
            "model": self.model,
            "max_retries": 0,
            "timeout": self.http.timeout,
            "drop_params": False,
        }
        if not self.at_home:
            self._options["api_base"] = self.url
        provider = self.provider
        if provider.own_url or provider.own_key_variable or (provider.needs_key and not self.at_home):
            # Without a key, litellm would look in the environment.
            self._options["api_key"] = self.key or "none"
        if self.prefix in _ON_OUR_POOL:
            self._pool = PoolTransport(self.http, self.secrets)
            self._options["client"] = self._pool.client
            await self._pool.warm_up(lambda: self._complete({"messages": [{"role": "user", "content": "."}]}))
        elif self.prefix in load_litellm().openai_compatible_providers:
            self._options["allowed_openai_params"] = ["max_retries"]  # else some drop it, and retry unseen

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
            if exchange and exchange.headers is not None:
                shown = excerpt(exchange.content.decode(errors="replace"), self.secrets)
                raise TransientError("bad_reply", f"The reply holds no answer: {shown}") from None
            raise self._sort(error) from None
        data = as_completion(response, decoded(exchange.content) if exchange else None)
        if exchange and exchange.headers is not None:
            return data, exchange.headers
        raw = response.hidden_params.get("additional_headers") or {}
        return data, {name.removeprefix(_RAW): str(raw[name]) for name in raw if name.startswith(_RAW)}

    async def _complete(self, request: dict[str, Any]) -> Any:
        litellm, call = load_litellm(), request | self._options
        # litellm does not log an internal call. Logging costs CPU, outlives the loop and feeds callbacks.
        token = litellm.utils.is_internal_call.set(True)
        try:
            return await litellm.acompletion(**(call if self.row else _unpriced(call)))
        finally:
            litellm.utils.is_internal_call.reset(token)

    def _sort(self, error: BaseException) -> TaskError:
        """The fault behind litellm's exception, whose own status and class lose what the server said."""
        chain = [*causes_of(error)]
        names = " ".join(type(link).__name__ for link in chain)
        text = excerpt(str(error), self.secrets)
        if "UnsupportedParams" in names:
            return Rejected("bad_request", excerpt(_reason(error), self.secrets))
        if any(name in names for name in ("ConnectError", "ConnectorError", "ConnectTimeout")):
            return Unreachable("unreachable", f"No connection: {text}")
        if "NoCredentials" in names or "DefaultCredentials" in names:
            return Halted("bad_key", text)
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


def as_completion(response: Any, sent: Any) -> Any:
    """litellm's response as plain data, with the signs of failure that it drops from what the provider `sent`."""
    data = plain(response.model_dump(include={"choices", "model", "usage", "service_tier"}, warnings=False))
    sent = sent if isinstance(sent, dict) else {}
    data["error"] = sent.get("error")
    for choice in data["choices"]:
        originals = [sent, choice.get("provider_specific_fields") or {}]
        with suppress(LookupError, TypeError):
            originals.append({**sent["choices"][0]})
        for original in originals:
            choice["error"] = choice.get("error") or original.get("error")
        # litellm reports an unknown reason as a normal stop.
        reasons = [sent.get("stop_reason"), sent.get("stopReason")]
        reasons += [
            each.get(name) for each in originals for name in ("finish_reason", "native_finish_reason")
        ]
        choice["finish_reason"] = next(filter(is_broken, reasons), choice["finish_reason"])
    return data


def _reason(error: BaseException) -> str:
    """litellm's complaint, without its advice to drop the parameter silently."""
    return str(error).removeprefix("litellm.UnsupportedParamsError: ").split(". To drop")[0].strip()
