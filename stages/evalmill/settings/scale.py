from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ScaleSettings:
    """Past one process"""
