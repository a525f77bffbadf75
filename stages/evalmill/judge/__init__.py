"""The built-in checks, under the names that `--check` and config files use too."""

from evalmill.judge.conduct import ForbiddenTools, MaxCost, MaxLatency, ToolCalled, Tools, ToolSequence
from evalmill.judge.llm import Behavior, Grounding, Judge, Quality, Safety
from evalmill.judge.privacy import NoPii
from evalmill.judge.structured import Json
from evalmill.judge.textual import Choice, Contains, Exact, NotContains, Number, Regex

__all__ = [
    "behavior",
    "choice",
    "contains",
    "exact",
    "forbidden_tools",
    "grounding",
    "json",
    "judge",
    "max_cost",
    "max_latency",
    "no_pii",
    "not_contains",
    "number",
    "quality",
    "regex",
    "safety",
    "tool_call",
    "tool_sequence",
    "tools",
]

exact = Exact
contains = Contains
not_contains = NotContains
regex = Regex
number = Number
choice = Choice
json = Json
no_pii = NoPii

tools = Tools
forbidden_tools = ForbiddenTools
tool_sequence = ToolSequence
tool_call = ToolCalled
max_cost = MaxCost
max_latency = MaxLatency

judge = Judge
quality = Quality
behavior = Behavior
grounding = Grounding
safety = Safety
