"""Users' regular expressions, which get a limited time."""

from collections import deque
from functools import lru_cache
from typing import TYPE_CHECKING

from evalmill.errors import Fault, UsageError
from evalmill.judge.base import quoted

if TYPE_CHECKING:
    from regex import Match, Pattern

TIME_LIMIT_S = 1.0


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "Pattern[str]":
    import regex

    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise UsageError(
            f"{quoted(pattern)} is not a regular expression: {error}. "
            "Put a backslash before a character that is meant literally."
        ) from error


def occurs(pattern: str, text: str) -> bool:
    try:
        return compiled(pattern).search(text, timeout=TIME_LIMIT_S) is not None
    except TimeoutError:
        raise _too_slow(pattern) from None


def last_match(pattern: str, text: str) -> "Match[str] | None":
    try:
        matches = deque(compiled(pattern).finditer(text, timeout=TIME_LIMIT_S), maxlen=1)
    except TimeoutError:
        raise _too_slow(pattern) from None
    return matches[0] if matches else None


def _too_slow(pattern: str) -> Fault:
    return Fault(
        "regex_timeout",
        f"The pattern {quoted(pattern)} took over {TIME_LIMIT_S:g} s on this output. Make it backtrack less.",
    )
