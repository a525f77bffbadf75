"""Calling a hook with the arguments that it takes, whichever version of MASEval it was written for."""

import inspect
from collections.abc import Callable
from typing import Any

from evalmill._util.hooks import definition_of
from evalmill.benchmark.scope import Hooks, resolved
from evalmill.errors import UsageError, did_you_mean

_ARGUMENTS = {
    "setup_environment": ("agent_data", "task", "seed_generator"),
    "setup_user": ("agent_data", "environment", "task", "seed_generator"),
    "setup_agents": ("agent_data", "environment", "task", "user", "seed_generator"),
    "setup_evaluators": ("environment", "task", "agents", "user", "seed_generator"),
    "execution_loop": ("agents", "task", "environment", "user"),
    "run_agents": ("agents", "task", "environment", "query"),
    "evaluate": ("evaluators", "agents", "final_answer", "traces"),
}


def hooks_of(benchmark: Any) -> Hooks:
    return {hook: _caller(getattr(benchmark, hook), hook) for hook in _ARGUMENTS}


def wants_endpoint(benchmark: Any) -> bool:
    return any("endpoint" in inspect.signature(getattr(benchmark, hook)).parameters for hook in _ARGUMENTS)


def _caller(method: Callable[..., Any], hook: str) -> Callable[[dict[str, Any]], Any]:
    by_place, by_name = _wanted(method, hook)

    def call(offered: dict[str, Any]) -> Any:
        named = {name: offered[name] for name in by_name} if by_name else {}
        return resolved(method(*map(offered.__getitem__, by_place), **named))

    return call


def _wanted(method: Callable[..., Any], hook: str) -> tuple[list[str], list[str]]:
    """The arguments to pass by place and by name.

    A parameter gets the argument of its name, or else the one that MASEval passes in its place, which
    `Hook` does only for the first.
    """
    usual, known = _ARGUMENTS[hook], (*_ARGUMENTS[hook], "ctx", "endpoint")
    parameters = inspect.signature(method).parameters.values()
    unnamed = [name for name in usual if name not in {parameter.name for parameter in parameters}]
    by_place, by_name = list[str](), list[str]()
    for place, parameter in enumerate(parameters):
        left = [name for name in unnamed if name not in by_place]
        if parameter.kind is parameter.VAR_POSITIONAL:
            by_place += [name for name in left if name != "seed_generator"]
        elif parameter.kind is parameter.VAR_KEYWORD:
            by_name += left
        elif parameter.name in known:
            has_place = parameter.kind is not parameter.KEYWORD_ONLY and place == len(by_place)
            (by_place if has_place else by_name).append(parameter.name)
        elif parameter.default is not parameter.empty:
            continue
        elif parameter.kind is not parameter.KEYWORD_ONLY and place < len(usual) and usual[place] in left:
            by_place.append(usual[place])
        else:
            raise UsageError(
                f"{definition_of(method).__qualname__} asks for {parameter.name!r}, which evalmill does not pass. "
                f"{did_you_mean(parameter.name, known)}"
            )
    return by_place, by_name
