from dataclasses import dataclass

from evalmill.settings.option import Count, option


@dataclass(frozen=True, kw_only=True)
class CaseSettings:
    """Cases"""

    fields: dict[str, str] = option(
        {},
        "Where id, input, expected, output, category or repeat is found, or rows for a nested list.",
        "ROLE=PATH",
        flag="field",
    )
    limit: Count | None = option(None, "Take the first N cases.", "N")
    sample: Count | None = option(None, "Take a seeded random N cases.", "N")
    seed: int = option(0, "Seeds sampling, and the seeds derived for each task.", "N")
