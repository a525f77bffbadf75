"""A repetition's report: gathering it, storing it as the task's state, and reading it back."""

import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from evalmill.benchmark.callbacks import Report
from evalmill.benchmark.errors import MASEvalError, TaskTimeoutError
from evalmill.benchmark.history import now
from evalmill.benchmark.scope import Scope
from evalmill.benchmark.tasks import Task

_SINGLE = ("environment", "user")
_GROUPS = ("agents", "models", "tools", "simulators", "callbacks", "other")


def collect(scope: Scope | None, method: str) -> dict[str, Any]:
    """What each registered component gives for `gather_traces`, `gather_config` or `gather_usage`."""
    found: dict[str, Any] = {"metadata": None, **{group: {} for group in _GROUPS}, **dict.fromkeys(_SINGLE)}
    components, total = dict(scope.registered) if scope else {}, 0
    if scope and scope.ledgers and method == "gather_usage":  # Registered or not, a model's calls cost money.
        known = set(map(id, components.values()))
        for number, (model, _, _) in enumerate(list(scope.ledgers.values())):
            if id(model) not in known:
                is_taken = ("models", model.model_id) in components
                components["models", f"{model.model_id}#{number}" if is_taken else model.model_id] = model
    for (category, name), component in components.items():
        if gather := getattr(component, method, None):
            total += 1
            try:
                data = gather()
                if method == "gather_usage":
                    data = data.to_dict() | {"category": category, "component_name": name}
                elif "name" not in data:
                    data["name"] = name
            except Exception as error:
                data = {"error": str(error), "error_type": type(error).__name__}
                data["component_type"] = type(component).__name__
            if category in _SINGLE:
                found[category] = data
            else:
                found.setdefault(category, {})[name] = data
    found["metadata"] = {"timestamp": now(), "total_components": total}
    return found


def error_of(error: BaseException) -> dict[str, Any]:
    about: dict[str, Any] = {"error_type": type(error).__name__, "error_message": str(error)}
    about["traceback"] = "".join(traceback.format_exception(error))
    if isinstance(error, MASEvalError):
        about |= {"component": error.component, "details": error.details}
    if isinstance(error, TaskTimeoutError):
        about |= {"elapsed": error.elapsed, "timeout": error.timeout}
    return about


def with_task(stored: Mapping[str, Any], task: Task, repeat: int) -> Report:
    """What the task itself says is not stored with each report."""
    about = {"query": task.query, "metadata": task.metadata, "protocol": task.protocol.to_dict()}
    return {"task_id": task.id, "repeat_idx": repeat, **stored, "task": about}


def stored_reports(folder: Path, tasks: Mapping[str, Task]) -> Iterator[Report]:
    from evalmill.aggregate.parts import list_parts, read_batches

    for batch in read_batches(list_parts(folder, "traces"), ["kind", "task_id", "repeat", "content"]):
        columns = (batch[name].to_pylist() for name in ("kind", "task_id", "repeat", "content"))
        for kind, task_id, repeat, content in zip(*columns, strict=True):
            if kind == "state" and (task := tasks.get(task_id)):
                yield with_task(msgspec.json.decode(content)["report"], task, repeat)
