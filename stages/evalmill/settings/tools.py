from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """Tools, environments and users"""
