"""Recognising a provider's failure under the exceptions that frameworks wrap it in."""

from collections.abc import Iterator

from evalmill.errors import Fault, Trouble, UsageError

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
# OpenAI's client raises these over what the model wrote.
_THE_MODELS_OWN = ("LengthFinishReasonError", "ContentFilterFinishReasonError")


def outage_behind(error: BaseException | None) -> Exception | None:
    """Our own trouble, or a provider's failure as a Fault, if either led to this exception."""
    for cause in causes_of(error):
        if isinstance(cause, Trouble | UsageError):
            return cause
        if _is_a_providers(type(cause)):
            return Fault("provider_error", f"{type(cause).__name__}: {cause}")
    return None


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and all that led to it."""
    waiting, seen = [error], set()
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            waiting += [cause.__context__, cause.__cause__]
            waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()


def _is_a_providers(kind: type) -> bool:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return kind.__name__ not in _THE_MODELS_OWN and not names.isdisjoint(_PROVIDER_ERRORS)
