"""Whether users' code has changed, judged by the source that it can reach within their own project.

An edit to another function in the same file, such as a check beside an agent, is no change. Installed
packages, data files and servers are out of sight, which is why a finished run needs a declared version.
"""

import ast
import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from evalmill.hooks import definition_of, module_name_of
from evalmill.jsonio import fingerprint


def source_fingerprint(code: Any) -> int:
    reach = _Reach()
    reach.add(code)
    return fingerprint(reach.found)


class _Reach:
    def __init__(self) -> None:
        self.found: list[Any] = []
        self._seen: set[object] = set()

    def add(self, code: Any) -> None:
        if not self._is_new(id(code)):
            return
        definition = definition_of(code)
        module = sys.modules.get(module_name_of(definition))
        self.found.append(definition.__qualname__)
        if module and _file_of(module):
            self._add_definition(module, definition)
            # An object is also made by a statement, such as `agent = Agent(prompt=...)`.
            for name in [name for name, value in vars(module).items() if value is code]:
                self._add_name(module, name)
        else:
            self._add_compiled(definition)
        for value in _bound_values(code):
            self._add_value(value)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_value(self, value: Any) -> None:
        if isinstance(value, str | int | float):
            self.found.append(value)
        elif isinstance(value, tuple):
            for item in value:
                self._add_value(item)
        elif (inspect.isroutine(value) or inspect.isclass(value)) and _is_users(inspect.getmodule(value)):
            self.add(value)

    def _add_definition(self, module: ModuleType, definition: Any) -> None:
        if "<" not in definition.__qualname__:
            self._add_name(module, definition.__qualname__.partition(".")[0])
        else:  # A lambda's or a nested function's statement holds much that is not part of it.
            self._add_compiled(definition)

    def _add_name(self, module: ModuleType, name: str) -> None:
        """The top-level statements that make or alter this name, and all that they use in turn."""
        file = _file_of(module)
        if file is None or not self._is_new((file, name)):
            return
        for statement in _statements(file.read_bytes()).get(name, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_imported(vars(module).get(name), statement, name, module)
                return
            self.found.append(ast.unparse(statement))
            for node in ast.walk(statement) if _is_users(module) else ():
                if isinstance(node, ast.Name) and node.id in vars(module):
                    self._add_name(module, node.id)
        # Read from the environment or a file, say, so that the statement alone does not show it.
        if isinstance(value := vars(module).get(name), str) and name not in _rebound_globals(
            file.read_bytes()
        ):
            self.found.append(value)

    def _add_imported(self, value: Any, statement: ast.stmt, name: str, importer: ModuleType) -> None:
        if isinstance(value, ModuleType):
            inside = [
                m for key, m in sorted(sys.modules.items()) if f"{key}.".startswith(f"{value.__name__}.")
            ]
            for module in filter(_is_users, inside):
                for member in [member for member in vars(module) if not member.startswith("__")]:
                    self._add_name(module, member)
        elif isinstance(statement, ast.ImportFrom):
            origin = resolve_name("." * statement.level + (statement.module or ""), importer.__package__)
            if _is_users(sys.modules.get(origin)):
                original = next(alias.name for alias in statement.names if name in (alias.asname, alias.name))
                self._add_name(sys.modules[origin], original)

    def _add_compiled(self, definition: Any) -> None:
        """For code with no statement of its own in a file, as in a notebook."""
        for function in _functions(definition):
            module = sys.modules.get(function.__module__)
            for code in _code_objects(function.__code__):
                constants = [repr(c) for c in code.co_consts if not isinstance(c, CodeType | frozenset)]
                self.found.append([code.co_code, code.co_names, constants])
                state = _stored_names(code, "STORE_GLOBAL")
                for name in [n for n in code.co_names if n in function.__globals__ and n not in state]:
                    if module and _file_of(module):
                        self._add_name(module, name)
                    else:
                        self._add_value(function.__globals__[name])


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


def _is_users(module: ModuleType | None) -> bool:
    if module is None or module.__name__.partition(".")[0] in ("evalmill", *sys.builtin_module_names):
        return False
    file = getattr(module, "__file__", None) or ""
    return "-packages" not in file and not file.startswith(sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=256)
def _statements(source: bytes) -> dict[str, list[ast.stmt]]:
    by_name: dict[str, list[ast.stmt]] = {}
    for statement in _top_level(ast.parse(source).body):
        for name in _names_made_by(statement):
            by_name.setdefault(name, []).append(statement)
    return by_name


@functools.lru_cache(maxsize=256)
def _rebound_globals(source: bytes) -> set[str]:
    return {
        name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Global) for name in node.names
    }


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If | ast.Try | ast.With | ast.For):
            for block in (statement, *getattr(statement, "handlers", ())):
                for part in ("body", "orelse", "finalbody"):
                    yield from _top_level(getattr(block, part, []))
        else:
            yield statement


def _names_made_by(statement: ast.stmt) -> list[str]:
    """`TOOLS.append(x)` and `CONFIG["a"] = 1` count as making `TOOLS` and `CONFIG`."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            # `@app.tool` alters `app`.
            nodes = [node for decorator in statement.decorator_list for node in ast.walk(decorator)]
            altered = [node.value for node in nodes if isinstance(node, ast.Attribute)]
            return [statement.name, *(node.id for node in altered if isinstance(node, ast.Name))]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign(targets=targets):
            return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
            return [name]
    return []


def _functions(definition: Any) -> list[Any]:
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    return list(filter(inspect.isfunction, members))


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _code_objects(constant)


def _stored_names(code: CodeType, operation: str) -> set[str]:
    steps = (step for inner in _code_objects(code) for step in dis.get_instructions(inner))
    return {step.argval for step in steps if step.opname == operation}


def _bound_values(code: Any) -> list[Any]:
    """Settings such as a prompt in a closure. What the code itself assigns is working state, and left out."""
    if isinstance(code, functools.partial):
        return [code.func, *code.args, *code.keywords.values()]
    if inspect.isfunction(code):
        state = _stored_names(code.__code__, "STORE_DEREF")
        closure = inspect.getclosurevars(code).nonlocals
        return [*(value for name, value in closure.items() if name not in state), *(code.__defaults__ or ())]
    owner = getattr(code, "__self__", code)
    methods = [f for base in type(owner).__mro__ for f in _functions(base) if "init__" not in f.__name__]
    state = {name for method in methods for name in _stored_names(method.__code__, "STORE_ATTR")}
    attributes = {} if inspect.isclass(owner) else getattr(owner, "__dict__", {})
    return [value for name, value in attributes.items() if name not in state and not name.startswith("_")]
