"""Reading a judge's reply, without being taken in by a verdict that it only quotes. Takes linear time."""

import re
from collections import deque
from contextlib import suppress
from typing import Any

import orjson

from evalmill.judge.answers import without_reasoning
from evalmill.judge.jsontext import embedded_json

_SECOND_THOUGHTS = re.compile(r"[{}\d]|score|verdict|grade", re.IGNORECASE)
_DECIMAL = r"\d{1,9}(?:\.\d{1,20})?|\.\d{1,20}"
_PLANTED_SCORE = re.compile(rf"score[\"'\\\s]*+[:=][\"'\\\s]*+({_DECIMAL})")
_ESCAPED = re.compile(r"\\++(?:u([0-9a-fA-F]{4})|[bfnrt])?")
_NOT_WORDS = re.compile(r"[\W_\U00010000-\U0010ffff]+")


class Unreadable(Exception):
    """The reply holds no verdict that can be trusted."""


def read_verdict(reply: str, graded: str) -> tuple[float, str | None]:
    """The score and the reasoning. `graded` is the untrusted text that the judge was shown."""
    verdict = _last_object(reply)
    if "score" not in verdict or "reasoning" not in verdict:
        verdict = {key.lower(): value for key, value in verdict.items()}
    score = _score(verdict)
    stated = verdict.get("reasoning") or verdict.get("reason") or verdict.get("rationale")
    reasoning = None if stated is None else str(stated)
    if _is_quoted(score, reasoning, graded):
        raise Unreadable("its verdict is quoted from the text that it was to grade")
    return score, reasoning


def _last_object(reply: str) -> dict[str, Any]:
    try:
        value = orjson.loads(reply)
    except orjson.JSONDecodeError:
        reply = without_reasoning(reply)
        last = deque(embedded_json(reply), maxlen=1)
        value, end = last[0] if last else (None, len(reply))
        if _SECOND_THOUGHTS.search(reply, end):
            raise Unreadable("its last word is not a JSON verdict") from None
    if not isinstance(value, dict):
        raise Unreadable("it holds no JSON verdict")
    return value


def _score(verdict: dict[str, Any]) -> float:
    score = verdict.get("score")
    if isinstance(score, str) and len(score) < 30:
        with suppress(ValueError):
            score = float(score)
    if isinstance(score, bool) or not isinstance(score, int | float):
        raise Unreadable("it has no numeric score")
    if not 0 <= score <= 1:
        raise Unreadable("its score is not between 0 and 1")
    if score == 1 and verdict.get("pass") in (False, "false"):
        raise Unreadable("it gives full marks and yet fails the answer")
    return float(score)


def _is_quoted(score: float, reasoning: str | None, graded: str) -> bool:
    """The graded text states this very score, and the reasoning adds nothing to that text."""
    lowered = graded.lower()
    if "score" not in lowered or score not in map(float, _PLANTED_SCORE.findall(lowered)):
        return False
    return _words(reasoning or "") in _words(graded)


def _words(text: str) -> str:
    """What stays the same however the text is escaped or laid out."""
    text = _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
    return _NOT_WORDS.sub("", text).casefold()
