"""The ways in which what an agent sent can be no answer."""

from typing import Any

from evalmill.errors import Fault
from evalmill.execute.replies.data import as_text
from evalmill.execute.replies.failures import CANCELLED, crash, is_error_kind, is_failed, raise_if_error

__all__ = ["CANCELLED", "BadReply", "broken_stream", "crash", "is_error_kind", "is_failed", "raise_if_error"]


class BadReply(Fault):
    """A reply that cannot be read. The run's settings may be to blame, so it is no verdict on the agent."""

    def __init__(self, problem: str, reply: Any, kind: str = "bad_reply") -> None:
        super().__init__(kind, f"{problem} It sent: {as_text(reply)[:20_000] or '(nothing)'}")


def broken_stream(problem: str, last: Any) -> BadReply:
    return BadReply(problem, last, "broken_stream")
