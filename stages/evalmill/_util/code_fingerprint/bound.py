"""The settings bound into a callable, such as a prompt in a closure, as against its working state."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_REBINDS = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR"}
_ALTERS = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR"}
_ALTERING_METHODS = {"append", "extend", "insert", "update", "setdefault", "pop", "remove", "clear", "add"}


def functions_of(definition: Any) -> list[Any]:
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    return list(filter(inspect.isfunction, members))


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from code_objects(constant)


def working_state(functions: Iterable[Any]) -> set[str]:
    """The variables and attributes that these functions assign or alter."""
    state: set[str] = set()
    for code in (inner for function in functions for inner in code_objects(function.__code__)):
        steps = [(step, _start_of(step)) for step in dis.get_instructions(code)]
        # In `self.calls.append(x)`, the loads of `self`, `calls` and `append` all start at one place.
        altered = {start for step, start in steps if step.opname in _ALTERS or _is_altering_method(step)}
        state.update(
            step.argval
            for step, start in steps
            if isinstance(step.argval, str) and (step.opname in _REBINDS or start in altered)
        )
    return state


def bound_values(code: Any) -> list[Any]:
    if isinstance(code, functools.partial):
        return [code.func, *code.args, *code.keywords.values()]
    if inspect.isfunction(code):
        state, closure = working_state([code]), inspect.getclosurevars(code).nonlocals
        return [*(value for name, value in closure.items() if name not in state), *(code.__defaults__ or ())]
    owner = getattr(code, "__self__", code)
    methods = [function for base in type(owner).__mro__ for function in functions_of(base)]
    makers = [method for method in methods if method.__name__.endswith("init__")]
    state = working_state(method for method in methods if method not in makers)
    # A private attribute is a setting only if it was passed in: others are ids, clients and clocks.
    passed = {f"_{name}" for maker in makers for name in inspect.signature(maker).parameters}
    attributes = {} if inspect.isclass(owner) else getattr(owner, "__dict__", {})
    return [
        value
        for name, value in attributes.items()
        if name not in state and (name in passed or not name.startswith("_"))
    ]


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _is_altering_method(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _ALTERING_METHODS
