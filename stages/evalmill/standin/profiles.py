"""The providers that a strict stand-in can be, each as data."""

from collections.abc import Callable
from typing import NamedTuple

from evalmill.standin import refusals
from evalmill.standin.exchange import Json
from evalmill.standin.refusals import Refusal, Rule

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_GOOGLE_STATUSES = {
    400: "INVALID_ARGUMENT",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_RPC = "type.googleapis.com/google.rpc."


def anthropic_type(status: int) -> str:
    return _ANTHROPIC_TYPES.get(status, "api_error")


def _openai_error(refusal: Refusal, wait: int) -> Json:
    kind = refusal.type or ("server_error" if refusal.status >= 500 else "invalid_request_error")
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def _anthropic_error(refusal: Refusal, wait: int) -> Json:
    cause = {"type": anthropic_type(refusal.status), "message": refusal.message}
    return {"type": "error", "error": cause, "request_id": "req_standin"}


def _google_error(refusal: Refusal, wait: int) -> Json:
    status = _GOOGLE_STATUSES.get(refusal.status, "INTERNAL")
    cause: Json = {"code": refusal.status, "message": refusal.message, "status": status}
    if refusal.status == 429:
        # A daily quota comes with a short delay too, after which it is still spent.
        cause["details"] = [
            {"@type": f"{_RPC}QuotaFailure", "violations": [{"quotaId": refusal.code}]},
            {"@type": f"{_RPC}RetryInfo", "retryDelay": f"{wait}s"},
        ]
    elif refusal.code == "API_KEY_INVALID":
        cause["details"] = [{"@type": f"{_RPC}ErrorInfo", "reason": refusal.code}]
    return {"error": cause}


def _vllm_error(refusal: Refusal, wait: int) -> Json:
    kind = {400: "BadRequestError", 404: "NotFoundError"}.get(refusal.status, "InternalServerError")
    return {
        "error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.status}
    }


def _openrouter_error(refusal: Refusal, wait: int) -> Json:
    cause: Json = {"message": refusal.message, "code": refusal.status}
    if refusal.status == 402 and refusal.code:
        cause["metadata"] = {"reason": refusal.code, "headers": {"Retry-After": str(wait)}}
    return {"error": cause}


_THROTTLED = Refusal(429, "Rate limit reached for requests.", "rate_limit_exceeded", type="requests")
_OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details."
_PER_MINUTE = Refusal(429, _OVER_QUOTA, "GenerateRequestsPerMinutePerProjectPerModel")


class Profile(NamedTuple):
    """How one provider differs from the others. The defaults are OpenAI's."""

    variables: str
    """The start of the environment variables that point a client at it."""
    routes: str
    rules: tuple[Rule, ...] = ()
    base: str = "/v1"
    error: Callable[[Refusal, int], Json] = _openai_error
    """The body of an error, given the seconds to wait."""
    no_key: Refusal | None = Refusal(401, "You didn't provide an API key.")
    wrong_key: Refusal | None = Refusal(401, "Incorrect API key provided.", "invalid_api_key")
    throttled: Refusal = _THROTTLED
    busy: Refusal = _THROTTLED
    no_credit: Refusal = Refusal(429, _OVER_QUOTA, "credit_balance_exhausted", type="insufficient_quota")
    malformed_call: Refusal | None = None
    """The error for a tool call that the model got wrong."""
    reasoning_field: str | None = None
    """The key of a chat message that holds its reasoning, which must come back in a tool loop."""
    context: int | None = None
    """The context of a model that litellm's table lacks."""
    lists_models: bool = True
    """Its models are the ones in litellm's table."""
    cuts_prompts: bool = False
    sends_limits: bool = True
    always_sends_usage: bool = False
    reports_cost: bool = False


PROFILES = {
    "openai": Profile("OPENAI", "chat responses embeddings batches", refusals.OPENAI),
    "anthropic": Profile(
        "ANTHROPIC",
        "messages batches",
        refusals.ANTHROPIC,
        base="",
        error=_anthropic_error,
        no_key=Refusal(401, "x-api-key header is required"),
        wrong_key=Refusal(401, "invalid x-api-key"),
        no_credit=Refusal(402, "Your credit balance is too low to access the API."),
    ),
    "gemini": Profile(
        "GEMINI",
        "gemini",
        refusals.GEMINI,
        base="/v1beta",
        error=_google_error,
        no_key=Refusal(403, "Method doesn't allow unregistered callers. Please use an API key."),
        wrong_key=Refusal(400, "API key not valid. Please pass a valid API key.", "API_KEY_INVALID"),
        throttled=_PER_MINUTE,
        busy=Refusal(503, "The model is overloaded. Please try again later."),
        no_credit=Refusal(429, _OVER_QUOTA, "GenerateRequestsPerDayPerProjectPerModel"),
        sends_limits=False,
    ),
    "vllm": Profile(
        "HOSTED_VLLM",
        "chat responses embeddings",
        refusals.VLLM,
        error=_vllm_error,
        no_key=None,
        wrong_key=None,
        reasoning_field="reasoning",
        context=32_768,
        lists_models=False,
        sends_limits=False,
    ),
    "ollama": Profile(
        "OLLAMA",
        "chat responses embeddings",
        base="",
        no_key=None,
        wrong_key=None,
        busy=Refusal(503, "server busy, please try again. maximum pending requests exceeded"),
        reasoning_field="reasoning",
        context=4096,
        lists_models=False,
        cuts_prompts=True,
        sends_limits=False,
    ),
    "openrouter": Profile(
        "OPENROUTER",
        "chat responses embeddings",
        refusals.OPENROUTER,
        base="/api/v1",
        error=_openrouter_error,
        no_key=Refusal(401, "No auth credentials found"),
        wrong_key=Refusal(401, "User not found."),
        busy=Refusal(
            402,
            "This request would exceed your available credits given your current in-flight requests.",
            "in_flight_budget_exhausted",
        ),
        no_credit=Refusal(402, "Insufficient credits."),
        reasoning_field="reasoning_details",
        always_sends_usage=True,
        lists_models=False,
        reports_cost=True,
    ),
    "deepseek": Profile(
        "DEEPSEEK",
        "chat",
        refusals.DEEPSEEK,
        wrong_key=Refusal(401, "Authentication Fails, Your api key is invalid", type="authentication_error"),
        no_credit=Refusal(402, "Insufficient Balance", "invalid_request_error", type="unknown_error"),
        reasoning_field="reasoning_content",
        sends_limits=False,
        always_sends_usage=True,
    ),
    "groq": Profile(
        "GROQ",
        "chat",
        refusals.GROQ,
        base="/openai/v1",
        busy=Refusal(498, "The flex tier is at capacity. Please try again.", "capacity_exceeded"),
        no_credit=Refusal(400, "The organization has reached its spend limit.", "blocked_api_access"),
        malformed_call=Refusal(400, "Failed to call a function. See 'failed_generation'.", "tool_use_failed"),
        reasoning_field="reasoning",
    ),
}
