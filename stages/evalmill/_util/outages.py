"""Recognising the failure of a service that users' code calls for itself, under whatever wraps it."""

from evalmill._util.hooks import describe
from evalmill.errors import Fault, TaskError, UsageError, causes_of

# By name, since none of these packages need be installed.
_PROVIDER_ERRORS = {
    ("anthropic", "AnthropicError"),
    ("botocore", "BotoCoreError"),
    ("botocore", "ClientError"),
    ("cohere", "ApiError"),
    ("google", "APIError"),
    ("google", "GoogleAPICallError"),
    ("groq", "GroqError"),
    ("huggingface_hub", "HfHubHTTPError"),
    ("huggingface_hub", "InferenceTimeoutError"),
    ("mistralai", "MistralError"),
    ("ollama", "ResponseError"),
    ("openai", "OpenAIError"),  # litellm's errors derive from it.
    ("pydantic_ai", "ModelAPIError"),
}
_HTTP_ERRORS = {
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("aiohttp", "ClientResponseError"),
    ("builtins", "ConnectionRefusedError"),
    ("builtins", "ConnectionResetError"),
    *((client, name) for client in ("httpx", "httpx2") for name in ("HTTPStatusError", "TransportError")),
    *(("requests", name) for name in ("ChunkedEncodingError", "ConnectionError", "HTTPError", "Timeout")),
    ("urllib", "URLError"),
}
# OpenAI's client raises these over what the model wrote.
_THE_MODELS_OWN = ("LengthFinishReasonError", "ContentFilterFinishReasonError")


def outage_behind(error: BaseException | None) -> Exception | None:
    """Return the error of evalmill's, or a service's failure as a Fault, that led to this exception."""
    for cause in causes_of(error):
        if found := cause if isinstance(cause, TaskError | UsageError) else as_outage(cause):
            return found
    return None


def as_outage(error: BaseException) -> Fault | None:
    """Return a provider's or an HTTP client's exception as a Fault, and None for any other."""
    kind = type(error)
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if kind.__name__ in _THE_MODELS_OWN or names.isdisjoint(_PROVIDER_ERRORS | _HTTP_ERRORS):
        return None
    return Fault("provider_error" if names & _PROVIDER_ERRORS else "agent_outage", describe(error))
