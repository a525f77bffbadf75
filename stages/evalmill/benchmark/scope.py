"""What belongs to the repetition under way. Components find it here, so tasks that share one share nothing else."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

from evalmill.benchmark.history import now
from evalmill.context import Context
from evalmill.errors import Halted
from evalmill.records import Role

Hooks = Mapping[str, Callable[[dict[str, Any]], Any]]
"""A benchmark's hooks by name. Each picks its arguments from a dict."""

SINGLE = ("environment", "user")
"""The categories whose one component is not listed by name."""


class Scope:
    phase = "setup"
    last_remembered = is_abandoned = False

    def __init__(self, ctx: Context, hooks: Hooks, endpoint: Any) -> None:
        self.ctx, self.hooks, self.endpoint = ctx, hooks, endpoint
        self.registered: dict[tuple[str, str], Any] = {}
        """By category and name."""
        self.ledgers: dict[int, tuple[Any, list[Any], list[Any]]] = {}
        """By a model adapter's id: that adapter, its logs and its usages."""
        self.made: dict[int, Any] = {}
        """The model adapters that it made, by id."""
        self.provider_errors: list[BaseException] = []

    def check_in(self) -> None:
        """A thread that timed out cannot be stopped, but it can be kept from spending."""
        if self.is_abandoned:
            raise Halted("abandoned", "This task has ended.")

    def collect(self, method: str) -> dict[str, Any]:
        """What each registered component gives for `gather_traces`, `gather_config` or `gather_usage`."""
        about: dict[str, Any] = {"timestamp": now(), "total_components": 0}
        found: dict[str, Any] = {
            "metadata": about,
            "agents": {},
            "models": {},
            "tools": {},
            "simulators": {},
            "callbacks": {},
            "other": {},
            "environment": None,
            "user": None,
        }
        is_usage = method == "gather_usage"
        components = self._spenders() if is_usage and self.ledgers else self.registered.copy()
        for (category, name), component in components.items():
            if gather := getattr(component, method, None):
                about["total_components"] += 1
                try:
                    data = gather()
                    if is_usage:
                        data = data.to_dict() | {"category": category, "component_name": name}
                    elif "name" not in data:
                        data["name"] = name
                except Exception as error:
                    data = {"error": str(error), "error_type": type(error).__name__}
                    data["component_type"] = type(component).__name__
                if category in SINGLE:
                    found[category] = data
                else:
                    found.setdefault(category, {})[name] = data
        return found

    def _spenders(self) -> dict[tuple[str, str], Any]:
        """Registered or not, a model's calls cost money."""
        components = self.registered.copy()
        known = set(map(id, components.values()))
        for number, (model, _, _) in enumerate(list(self.ledgers.values())):
            if id(model) not in known:
                is_taken = ("models", model.model_id) in components
                components["models", f"{model.model_id}#{number}" if is_taken else model.model_id] = model
        return components


current: ContextVar[Scope | None] = ContextVar("scope", default=None)
caller: ContextVar[tuple[Role, str | None]] = ContextVar("caller", default=("agent", None))
"""On whose behalf models are being called: a role, and the agent's name."""

live: dict[Context, Scope] = {}
"""The repetitions under way. A thread that a hook starts has no `current`, and looks for its own here."""


def suspects(model: Any) -> list[Scope]:
    """The repetitions that may be calling this model adapter."""
    if scope := current.get():
        return [scope]
    scopes = list(live.values())
    return [scope for scope in scopes if id(model) in scope.made] or scopes


class ActingAs:
    """An agent that a simulator or an evaluator uses is not under test."""

    def __init__(self, role: Role, agent: str | None = None) -> None:
        self._caller = role, agent

    def __enter__(self) -> None:
        outer = caller.get()
        self._token = caller.set(self._caller if outer[0] == "agent" else outer)

    def __exit__(self, *_: object) -> None:
        caller.reset(self._token)


def settled(value: Any) -> Any:
    """The result of a hook that may be async. Within a task, it runs on the run's event loop."""
    if not hasattr(value, "__await__") or not hasattr(type(value), "__await__"):  # The first is quicker.
        return value
    if scope := current.get():
        return scope.ctx.wait_for(lambda: _awaited(value))
    from evalmill.run.interrupts import run_blocking

    return run_blocking(lambda: _awaited(value))


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value
