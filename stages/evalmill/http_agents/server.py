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
class Server:
    name: str
    """Of its quota, and in messages."""
    headers: HeaderMap
    secrets: list[str]
    limit_s: float
    resend: bool
    is_main: bool = True
    """The run's own, rather than one that some cases name."""
    is_provider: bool = False
    """Its failures are a model provider's, never an agent's."""
    has_answered: bool = False
    unread: int = 0
    """Replies in which no answer was found."""

    def refusal(self, url: str, response: Response, content: bytes, expected: Container[int]) -> Exception:
        """What a reply that is no success stands for."""
        status, text = response.status, content.decode(errors="replace")
        if status < 400:
            location = response.get_header("location") or ""
            # Only what adds or drops a final slash is sure to stay on the same server.
            if status in (307, 308) and _but_for_slash(urljoin(url, location)) == _but_for_slash(url):
                return Moved(urljoin(url, location))
            text = f"Redirected to {location}, which is not followed. If that is the agent, name it instead."
        trouble = sort_status(status, text, response.headers, self.secrets)
        if self.is_provider:
            return trouble
        trouble = self._of_an_agent(trouble, status, text)
        is_expected = status in expected and not isinstance(trouble, Throttled)
        return Declined(text, trouble) if is_expected else trouble

    def _of_an_agent(self, trouble: TaskError, status: int, text: str) -> TaskError:
        """One case may well get a 403 or a 404 of its own, so only a refused key stops the run."""
        wants_key = status == 403 and not self.has_answered and _WANTS_KEY.search(text[:2000])
        if wants_key and trouble.kind != "no_credit":
            trouble = Halted("bad_key", trouble.message)
        stops_run = self.is_main and (
            wants_key or status in (401, 407) or (status in (402, 429) and trouble.kind == "no_credit")
        )
        if isinstance(trouble, Halted) and not stops_run:
            trouble = Rejected("bad_request", trouble.message)
        if status in _HINTS and not self.has_answered:
            trouble.message = f"{trouble.message.removesuffix('.')}. {_HINTS[status]}"
        if status == 500 and isinstance(trouble, TransientError) and not self.resend:
            trouble.wait = trouble.wait or _CLOSING_S
        return trouble


class Declined(Exception):
    """A status that the adapter expected it might get."""

    def __init__(self, body: str, trouble: TaskError) -> None:
        self.body = body
        self.trouble = trouble


class Moved(Exception):
    """A redirect that may be followed, to the URL that it holds."""


def _but_for_slash(url: str) -> tuple[str, str]:
    address, _, query = url.partition("?")
    return address.removesuffix("/"), query
