"""An agent's server, and what its refusals mean."""

import re
from collections.abc import Container
from dataclasses import dataclass
from urllib.parse import urljoin

from pyreqwest.http import HeaderMap
from pyreqwest.response import Response

from evalmill.errors import Halted, Rejected, TaskError
from evalmill.models.faults import Throttled, TransientError, sort_status

_WANTS_KEY = re.compile(
    r"authenticat|credential|unauthori[sz]ed|authori[sz]ation header|api[ _-]?key|bearer"
    r"|(invalid|missing|expired|bad|no) (\w+ )?token|token (\w+ )?(invalid|missing|expired|required)",
    re.I,
)
Statuses = Container[int]
"""The statuses for which an adapter wants Declined raised, since it has another way to try."""

OTHER_BODY = (
    """If it takes another body, describe that: --adapter-option 'request={"question": "{{query}}"}'"""
)
_HINTS = {
    **dict.fromkeys((400, 422), OTHER_BODY),
    **dict.fromkeys((404, 405), "Check the URL's path, or let `evalmill connect URL` look for it."),
}
_CLOSING_S = 0.1
"""After a crash, uvicorn closes the connection unannounced. A request sent on it meanwhile would be lost."""


@dataclass
class AgentServer:
    """How to reach an agent's server, and what it has answered so far."""

    name: str
    """The name of its quota, which messages use too."""
    headers: HeaderMap
    secrets: list[str]
    limit_s: float
    resend: bool
    is_main: bool = True
    """Whether it is the run's own, rather than one that some cases name."""
    is_provider: bool = False
    """Whether its failures are a model provider's, and so never an agent's."""
    has_answered: bool = False
    unread: int = 0
    """The number of replies in which no answer was found."""

    def refusal(self, url: str, response: Response, content: bytes, expected: Statuses) -> Exception:
        """Return the exception that an unsuccessful reply stands for."""
        status, text = response.status, content.decode(errors="replace")
        if status < 400:
            location = response.get_header("location") or ""
            # Only what adds or drops a final slash is sure to stay on the same server.
            if status in (307, 308) and _but_for_slash(urljoin(url, location)) == _but_for_slash(url):
                return Moved(urljoin(url, location))
            text = f"Redirected to {location}, which is not followed. If that is the agent, name it instead."
        error = sort_status(status, text, response.headers, self.secrets)
        if self.is_provider:
            return error
        error = self._of_an_agent(error, status, text)
        is_expected = status in expected and not isinstance(error, Throttled)
        return Declined(text, error) if is_expected else error

    def _of_an_agent(self, error: TaskError, status: int, text: str) -> TaskError:
        """Adapt a provider's error to an agent, where only a refused key stops the run: one case may get a 403."""
        wants_key = status == 403 and not self.has_answered and _WANTS_KEY.search(text[:2000])
        if wants_key and error.kind != "no_credit":
            error = Halted("bad_key", error.message)
        stops_run = self.is_main and (
            wants_key or status in (401, 407) or (status in (402, 429) and error.kind == "no_credit")
        )
        if isinstance(error, Halted) and not stops_run:
            error = Rejected("bad_request", error.message)
        if status in _HINTS and not self.has_answered:
            error.message = f"{error.message.removesuffix('.')}. {_HINTS[status]}"
        if status == 500 and isinstance(error, TransientError) and not self.resend:
            error.wait = error.wait or _CLOSING_S
        return error


class Declined(Exception):
    """A status that the adapter expected it might get."""

    def __init__(self, body: str, error: TaskError) -> None:
        self.body = body
        self.error = error


class Moved(Exception):
    """A redirect that may be followed, to the URL that it holds."""


def _but_for_slash(url: str) -> tuple[str, str]:
    address, _, query = url.partition("?")
    return address.removesuffix("/"), query
