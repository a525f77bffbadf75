"""Every setting, declared once; config files, their layering, and their secrets."""

from evalmill.config.settings import CHANGEABLE, GROUPS, Settings

__all__ = ["CHANGEABLE", "GROUPS", "Settings"]
