"""Users' regular expressions, which get a limited size and time."""

import re
from collections import deque
from functools import lru_cache
from typing import TYPE_CHECKING

from evalmill.errors import Fault, UsageError

if TYPE_CHECKING:
    from regex import Pattern

TIME_LIMIT_S = 1.0
MAX_SIZE = 100_000

_TOKEN = r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\{\s*+([0-9]++)[\s,0-9]*+\}|."


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "Pattern[str]":
    """Compile a pattern. Raises UsageError if it is invalid or too large."""
    import regex

    try:
        if len(pattern) <= MAX_SIZE and _written_out(pattern) <= MAX_SIZE:
            return regex.compile(pattern, cache_pattern=False)
    except Exception as error:  # Its parser lets through all sorts, besides its own error.
        raise UsageError(
            f"{pattern[:80]!r} is not a regular expression: {error}. "
            "Put a backslash before a character that is meant literally."
        ) from error
    raise UsageError(
        f"The pattern {pattern[:80]!r} has over {MAX_SIZE:,} parts once its repeats are written out. "
        "Lower their counts, or nest fewer of them."
    )


def _written_out(pattern: str) -> int:
    """Count a pattern's parts with its repeats written out, as `regex` does when it compiles them.

    `((a{99}){99}){99}` alone takes it over 200 MB, and no time limit covers compiling.
    """
    sizes, last = [0], 0
    for token in re.finditer(_TOKEN, pattern):
        if token[0] == "(":
            sizes.append(0)
        elif token[1] or token[0] == "+":
            added = last * (int(token[1]) - ("," not in token[0]) if token[1] else 1)
            sizes[-1], last = min(sizes[-1] + max(added, 0), MAX_SIZE + 1), 0
        else:
            last = sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def occurs(pattern: str, text: str) -> bool:
    try:
        return compiled(pattern).search(text, timeout=TIME_LIMIT_S) is not None
    except (TimeoutError, MemoryError):
        raise _too_slow(pattern) from None


def extract(pattern: str, text: str) -> str | None:
    """Return group 1 of the last match, or all of that match if the pattern has no group."""
    try:
        last = deque(compiled(pattern).finditer(text, timeout=TIME_LIMIT_S), maxlen=1)
    except (TimeoutError, MemoryError):
        raise _too_slow(pattern) from None
    return last[0][min(last[0].re.groups, 1)] if last else None


def _too_slow(pattern: str) -> Fault:
    return Fault(
        "regex_timeout",
        f"The pattern {pattern[:80]!r} took over {TIME_LIMIT_S:g} s on this text. Make it backtrack less.",
    )
