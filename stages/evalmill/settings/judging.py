from dataclasses import dataclass
from typing import Any

from evalmill.settings.option import Share, option


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """Judging"""

    checks: tuple[Any, ...] = option(
        (),
        "A check by name, or module:attribute. All run, and all must pass.",
        "NAME",
        flag="check",
        code=True,
    )
    extract: str | None = option(None, "Checks see group 1 of its last match in the output.", "REGEX")
    judge_models: tuple[str, ...] = option(
        (), "The LLM judge; by default the model under test.", "PROVIDER/NAME", flag="judge-model"
    )
    rubric: str | None = option(
        None, "What the judge grades by, as text or @file.", "TEXT", text_or_file=True
    )
    threshold: Share = option(0.8, "The judge's score from which an answer passes.", "X")
