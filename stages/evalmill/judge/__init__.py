"""The built-in checks, under the names that `--check` and config files use too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalmill.judge import choices, llm, numbers, privacy, structured, textual, trace_checks

    exact, contains, not_contains, regex = textual.Exact, textual.Contains, textual.NotContains, textual.Regex
    number, choice, json, no_pii = numbers.Number, choices.Choice, structured.Json, privacy.NoPii
    tools, forbidden_tools, tool_sequence = (
        trace_checks.RequiredTools,
        trace_checks.ForbiddenTools,
        trace_checks.ToolSequence,
    )
    tool_call, max_cost, max_latency = trace_checks.ToolCalled, trace_checks.MaxCost, trace_checks.MaxLatency
    judge, quality, behavior = llm.Judge, llm.Quality, llm.Behavior
    grounding, safety = llm.Grounding, llm.Safety

# By name, so that a run compiles the patterns of only the checks that it uses.
BUILT_IN = {
    "exact": "textual.Exact",
    "contains": "textual.Contains",
    "not_contains": "textual.NotContains",
    "regex": "textual.Regex",
    "number": "numbers.Number",
    "choice": "choices.Choice",
    "json": "structured.Json",
    "no_pii": "privacy.NoPii",
    "tools": "trace_checks.RequiredTools",
    "forbidden_tools": "trace_checks.ForbiddenTools",
    "tool_sequence": "trace_checks.ToolSequence",
    "tool_call": "trace_checks.ToolCalled",
    "max_cost": "trace_checks.MaxCost",
    "max_latency": "trace_checks.MaxLatency",
    "judge": "llm.Judge",
    "quality": "llm.Quality",
    "behavior": "llm.Behavior",
    "grounding": "llm.Grounding",
    "safety": "llm.Safety",
}

if not TYPE_CHECKING:  # A type checker is to go on catching a misspelt name.
    __all__ = list(BUILT_IN)

    def __getattr__(name: str) -> Any:
        if name not in BUILT_IN:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, _, kind = BUILT_IN[name].partition(".")
        globals()[name] = getattr(import_module(f"{__name__}.{module}"), kind)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
