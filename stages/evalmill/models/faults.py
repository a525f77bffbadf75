"""Sorts what a server answered, once for every transport: transient, this task's own, or the run's."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from evalmill._util import redaction
from evalmill._util.jsonio import loads, well_formed
from evalmill.errors import AgentFault, Fault, Halted, Rejected, TaskError
from evalmill.models.headers import NO_HEADERS, retry_after
from evalmill.models.providers import DAILY_QUOTA, MALFORMED_CALL, MEANS_WAIT, OVERLOADED, RETRY_DELAY
from evalmill.records import Usage

NOT_FOUND = "not_found"
"""The kind of a proxy's 404: a server that is being replaced, or a wrong address."""
_SHOWN = 600
_READ = 20_000


class TransientError(Fault):
    """A fault that another attempt may get past."""

    def __init__(self, kind: str, message: str, *, wait: float | None = None, done: bool = True) -> None:
        super().__init__(kind, message)
        self.wait = wait
        """Seconds that the server asked for."""
        self.maybe_done = done
        """The request may have been carried out."""
        self.maybe_billed = done
        """A provider may bill it. It does not bill an error that it states itself."""
        self.timed_out = kind == "timeout"
        """evalmill or a proxy gave up waiting, while the model may have worked on to its longest reply."""


class Unreachable(TransientError):
    """No connection was made, so the request itself cannot be to blame."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message, done=False)


class Throttled(TransientError):
    """A refusal for now, by a quota."""

    headers: Mapping[str, str] = NO_HEADERS


class MalformedCall(Rejected, AgentFault):
    """A tool call that the provider could not read. It reports an error, but the failure is the model's."""

    usage: Usage | None = None
    """Of the reply that held it, if that had any."""


def malformed_call(report: str, secrets: Iterable[str]) -> MalformedCall | None:
    """The model's failure, if that is what a provider's error or finish reason tells of."""
    if not re.search(MALFORMED_CALL, report[:_READ], re.I):
        return None
    return MalformedCall(
        "malformed_tool_call", f"The model wrote a tool call that cannot be read: {excerpt(report, secrets)}"
    )


class CarriedFault(BaseException):
    """Carries a fault past litellm's handlers, which would rewrite it, slowly, and sometimes retry."""

    def __init__(self, fault: TaskError) -> None:
        self.fault = fault


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.I)


_NO_CREDIT = _any_of(
    r"insufficient[_ ](quota|credits|balance|funds)",
    r"credit[_ ]balance",
    r"spend(ing)?[_ ](limit|cap)",
    r"usage_limit_exceeded|specified (\w+ )?API usage limits",
    r"billing[_ ](not_active|hard[_ ]limit|error)|budget_exceeded",
)
_BAD_KEY = _any_of(
    r"(invalid|incorrect)[_ ]api[_ ]key|API[_ ]key[_ ](not valid|invalid)|authentication_error"
)
_NO_MODEL = _any_of(
    r"model[_ ](not_found|not exist|decommissioned|identifier is invalid)",
    r"DeploymentNotFound|(invalid|unknown) model|not a valid model",
)
_TOO_LONG = _any_of(
    r"context[_ ]?(length|window|size)",
    r"(prompt|input) is too long|string_above_max_length|maximum number of tokens",
)
_FILTERED = _any_of(r"content[_ ]?(filter|policy|management)|moderation|invalid_prompt|flagged")
_TIMED_OUT = _any_of(
    r"(request|read|upstream|gateway|operation|first byte)[ _]?(was )?time(d |-)?out", r"deadline[ _]exceeded"
)
_OVER_LIMIT = re.compile(r"Limit:? (\d[\d,]{0,20})\b.{0,40}?Requested:? ~?(\d[\d,]{0,20})", re.I)


def sort_status(
    status: int, body: str, headers: Mapping[str, str] = NO_HEADERS, secrets: Iterable[str] = ()
) -> TaskError:
    """The fault that an HTTP error stands for."""
    body = body[:_READ]
    message = f"HTTP {status}: {excerpt(body, secrets)}"
    # First, since such an error quotes what the model wrote, which may hold any of the words below.
    if malformed := malformed_call(body, secrets):
        return malformed
    if status == 402 and re.search(MEANS_WAIT, body):
        return _throttled(message, body, headers)
    if status == 429 and re.search(DAILY_QUOTA, body):
        return Halted("daily_quota", f"Resume the run once the day's quota is reset, or raised. {message}")
    if kind := _run_fault(status, body):
        return Halted(kind, message)
    if kind := _own_fault(status, body):
        return Rejected(kind, message)
    if status == 429:
        return _throttled(message, body, headers)
    timed_out = _proxy_timed_out(status, body)
    is_lost = timed_out or (status in (502, 520) and not _is_json(body))  # a proxy's broken connection
    if headers.get("x-should-retry") == "false" and not is_lost:
        return Fault("provider_error", message)
    done = is_lost or status not in (408, *OVERLOADED)
    fault = TransientError("provider_error", message, wait=_wait(body, headers), done=done)
    fault.maybe_billed, fault.timed_out = is_lost, timed_out
    return fault


def sort_model_status(
    status: int, body: str, headers: Mapping[str, str], secrets: Iterable[str]
) -> TaskError:
    """`sort_status` for a model's API. That speaks JSON, so a page is a proxy's, and says nothing of the request."""
    fault = sort_status(status, body, headers, secrets)
    if status in (404, 405) and not _is_json(body):
        return TransientError(NOT_FOUND, fault.message, done=False)
    if isinstance(fault, Rejected) and body.lstrip().startswith("<"):
        return TransientError("bad_reply", fault.message, done=False)
    return fault


def _throttled(message: str, body: str, headers: Mapping[str, str]) -> Throttled:
    throttled = Throttled("rate_limit", message, wait=_wait(body, headers), done=False)
    throttled.headers = headers
    return throttled


def _wait(body: str, headers: Mapping[str, str]) -> float | None:
    return float(found[1]) if (found := re.search(RETRY_DELAY, body)) else retry_after(headers)


def _is_json(body: str) -> bool:
    return body.lstrip().startswith(("{", "["))


def _proxy_timed_out(status: int, body: str) -> bool:
    if status in (504, 524, 598):
        return True
    # A 408 that is not a gateway's JSON means that the request itself never arrived whole.
    may_say_so = status in (500, 502, 503) or (status == 408 and _is_json(body))
    return may_say_so and bool(_TIMED_OUT.search(body))


def _run_fault(status: int, body: str) -> str | None:
    if status == 402 or (status in (400, 403, 429) and _NO_CREDIT.search(body)):
        return "no_credit"
    if status == 404 or (status in (400, 403) and _NO_MODEL.search(body)):
        return "unknown_model"
    if status in (401, 407) or (status == 400 and _BAD_KEY.search(body)):
        return "bad_key"
    # A firewall's page about one prompt is a 403 too, but not in JSON.
    if status == 403 and _is_json(body) and not _FILTERED.search(body):
        return "bad_key"
    return "bad_endpoint" if status < 400 or status == 405 else None


def _own_fault(status: int, body: str) -> str | None:
    if status == 429:
        return "too_large" if _exceeds_whole_limit(body) else None
    if status >= 500 or status in (408, 409, 423, 425, 499, *OVERLOADED):
        return None
    if status == 413 or _TOO_LONG.search(body):
        return "too_long"
    return "content_filter" if _FILTERED.search(body) else "bad_request"


def _exceeds_whole_limit(body: str) -> bool:
    if found := _OVER_LIMIT.search(body):
        limit, requested = (int(figure.replace(",", "")) for figure in found.groups())
        return requested > limit
    return "request too large" in body.lower()


def excerpt(body: str, secrets: Iterable[str] = ()) -> str:
    """One short line of what a server said, with no secret in it."""
    with suppress(ValueError, KeyError, TypeError):
        body = str(loads(body)["error"]["message"] or body)
    # Dropping what is unprintable can put a key back together, so it comes before the masking.
    body = "".join(filter(str.isprintable, " ".join(well_formed(body[:_READ]).split())))
    for secret in filter(None, secrets):
        # A key of a letter or two is masked only where it stands alone, so that the rest stays legible.
        pattern = re.escape(secret) if len(secret) > 3 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        body = re.sub(pattern, redaction.MASK, body)
    line = redaction.redact(body)
    return f"{line[:_SHOWN]}..." if len(line) > _SHOWN else line or "(empty body)"
