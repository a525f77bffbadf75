"""Recognising the failure of a service that users' code calls for itself, under whatever wraps it."""

import re
from time import monotonic
from traceback import walk_tb

from evalmill._util.hooks import describe
from evalmill._util.threads import Abandoned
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

_OUTAGE_WORDS = (
    r"(?i)rate[ _-]?limit|too many requests|insufficient[ _]quota|credit[ _]balance|overloaded"
    r"|(service|temporarily)[ _]?unavailable|bad[ _]?gateway|gateway[ _]?time|internal[ _]?server[ _]?error"
    r"|server_error|authentication[ _]?error|(api|connect|read)[ _]?timeout|connect(ion)?[ _]?(error|refused|reset)"
    r"|resource[ _]?(has been )?exhausted|too many (clients|connections)|throttling[ _]?exception"
    r"|((error|status)[ _]?code|http( error| status)?|(code|status)\W?[:=])\W{0,4}(401|402|429|5\d\d)\b"
    r"|\b5\d\d server error"
)
_WAITING_MODULES = (
    r"(socket|ssl|http|urllib|subprocess|selectors|concurrent|anyio\.to_thread"
    r"|asyncio\.(threads|streams|subprocess|taskgroups))(\.|$)"
)
_BAD_REQUEST_STATUSES = (400, 404, 406, 409, 410, 412, 413, 414, 416, 422)
_UNANSWERED_IN_AN_OUTAGE = 3


def outage_behind(error: BaseException | None) -> Exception | None:
    """Return the error of evalmill's, or a service's failure as a Fault, that led to this exception."""
    for cause in causes_of(error):
        if found := cause if isinstance(cause, TaskError | UsageError) else as_outage(cause):
            return found
    return None


def as_outage(error: BaseException) -> Fault | None:
    """Return a client's exception, or one that passes on a service's failure, as a Fault; None for any other."""
    kind = type(error)
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if kind.__name__ in _THE_MODELS_OWN:
        return None
    if names & _PROVIDER_ERRORS:
        return Fault("provider_error", describe(error))
    is_outage = (
        names & _HTTP_ERRORS
        or tells_of_outage(f"{kind.__name__}: {error} {getattr(error, 'stderr', '')}")
        or (isinstance(error, TimeoutError) and was_waiting(error))
    )
    return Fault("agent_outage", describe(error)) if is_outage else None


def tells_of_outage(text: str) -> bool:
    return bool(re.search(_OUTAGE_WORDS, text[:20_000]))


def is_bad_request(error: BaseException) -> bool:
    """Whether a service refused what it was asked for, as with 404 Not Found, rather than failed."""
    return any(
        getattr(holder, name, None) in _BAD_REQUEST_STATUSES
        for cause in causes_of(error)
        for holder in (cause, getattr(cause, "response", None))
        for name in ("status_code", "status")
    )


def was_waiting(error: BaseException) -> bool:
    """Whether the code that an exception stopped was in a library, where it may have been waiting for a service."""
    for cause in causes_of(error):
        stack = (
            cause.stack if isinstance(cause, Abandoned) else [at for at, _ in walk_tb(cause.__traceback__)]
        )
        for frame in stack:
            module = str(frame.f_globals.get("__name__"))
            is_package = "-packages" in frame.f_code.co_filename and not module.startswith(
                ("evalmill", "anyio")
            )
            if is_package or re.match(_WAITING_MODULES, module):
                return True
    return False


class Liveness:
    """Tells a service that has stopped answering from one that is slow on some tasks."""

    def __init__(self) -> None:
        self._waiting: dict[int, float] = {}
        """When each task's unanswered request was sent."""
        self._answered = 0.0
        """When the newest request that has been answered was sent."""

    def sent(self, task: int) -> None:
        self._waiting[task] = monotonic()

    def answered(self, task: int) -> None:
        self._answered = max(self._answered, self._waiting.pop(task, 0.0))

    def is_down(self, timeout_s: float) -> bool:
        """Whether several tasks have each waited half the timeout, and nothing sent after theirs was answered."""
        self._waiting = {task: sent for task, sent in self._waiting.items() if sent > self._answered}
        long_ago = monotonic() - timeout_s / 2
        return sum(sent <= long_ago for sent in self._waiting.values()) >= _UNANSWERED_IN_AN_OUTAGE

    def outage(self, timeout_s: float, *, was_answered: bool = False) -> Fault | None:
        """The error that a timeout is, unless answers, to other tasks or to this one's calls, show no outage."""
        if (self._answered or was_answered) and not self.is_down(timeout_s):
            return None
        return Fault(
            "timeout",
            f"No answer came within {timeout_s:g} s, and no other task was getting one, so the agent or a service "
            "that it calls may be down. If it is only slow, raise --timeout.",
        )
