"""Run large eval batches against a model or an agent, and get the results as Parquet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evalmill._version import __version__

if TYPE_CHECKING:
    from evalmill import judge
    from evalmill.aggregate.run import Run, load
    from evalmill.context import Context
    from evalmill.errors import Fault, UsageError
    from evalmill.eval import Eval, rejudge, resume
    from evalmill.execute.simulators import SimulatedTool, SimulatedUser
    from evalmill.records import Score, Task, ToolCall, Trace, Usage
    from evalmill.tools.tool import Tool

__all__ = [
    "Context",
    "Eval",
    "Fault",
    "Run",
    "Score",
    "SimulatedTool",
    "SimulatedUser",
    "Task",
    "Tool",
    "ToolCall",
    "Trace",
    "Usage",
    "UsageError",
    "__version__",
    "judge",
    "load",
    "rejudge",
    "resume",
]

# Resolved on first use, so that `evalmill --help` loads neither Arrow nor an event loop.
_HOMES = {
    "Context": "context",
    "Eval": "eval",
    "Fault": "errors",
    "Run": "aggregate.run",
    "Score": "records",
    "SimulatedTool": "execute.simulators",
    "SimulatedUser": "execute.simulators",
    "Task": "records",
    "Tool": "tools.tool",
    "ToolCall": "records",
    "Trace": "records",
    "Usage": "records",
    "UsageError": "errors",
    "load": "aggregate.run",
    "rejudge": "eval",
    "resume": "eval",
}


def __getattr__(name: str) -> Any:
    if name == "judge":
        return import_module("evalmill.judge")
    if name in _HOMES:
        return getattr(import_module(f"evalmill.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'evalmill' has no attribute {name!r}")
