from dataclasses import dataclass

from evalmill.settings.option import Share, option


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """Gates and reports"""

    min_pass_rate: Share = option(1.0, "The pass rate below which the exit code is 1.", "X")
