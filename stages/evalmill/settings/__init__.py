"""Every setting, declared once in its group."""

from dataclasses import dataclass

from evalmill.settings.agent import AgentSettings
from evalmill.settings.cases import CaseSettings
from evalmill.settings.folder import DisplaySettings, FolderSettings
from evalmill.settings.gates import GateSettings
from evalmill.settings.judging import JudgeSettings
from evalmill.settings.limits import LimitSettings
from evalmill.settings.remote import RemoteSettings
from evalmill.settings.scale import ScaleSettings
from evalmill.settings.tools import ToolSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    CaseSettings,
    AgentSettings,
    RemoteSettings,
    ToolSettings,
    JudgeSettings,
    LimitSettings,
    ScaleSettings,
    GateSettings,
    FolderSettings,
    DisplaySettings,
):
    pass


GROUPS = Settings.__bases__

CHANGEABLE = {
    "resume": (RemoteSettings, LimitSettings, ScaleSettings, GateSettings, DisplaySettings),
    "rejudge": (JudgeSettings, LimitSettings, ScaleSettings, GateSettings, DisplaySettings),
}
"""What each command that continues a run may change about it."""
