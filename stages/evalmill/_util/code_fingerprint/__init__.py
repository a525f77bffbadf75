"""Whether users' code has changed, judged by the source that it can reach within their own project.

An edit to another function in the same file, such as a check beside an agent, is no change. Installed
packages, data files and servers are out of sight, which is why a finished run needs a declared version.
"""

import ast
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from evalmill._util.code_fingerprint.bound import bound_values, code_objects, functions_of, working_state
from evalmill._util.code_fingerprint.statements import Import, names_in, reads_a_file, statements_of
from evalmill._util.hooks import definition_of, is_in_project, module_name_of
from evalmill._util.jsonio import fingerprint


def source_fingerprint(code: Any, bound: Iterable[Any] | None = None) -> int:
    """A digest of the code's source and of the values bound into it, which `bound` gives for a wrapper."""
    reach = _Reach()
    reach.add(code, bound)
    return fingerprint(reach.found)


class _Reach:
    def __init__(self) -> None:
        self.found: list[Any] = []
        self._seen: set[object] = set()

    def add(self, code: Any, bound: Iterable[Any] | None = None) -> None:
        if not self._is_new(id(code)):
            return
        definition = definition_of(code)
        module = sys.modules.get(module_name_of(definition))
        self.found.append(definition.__qualname__)
        # A lambda's or a nested function's statement holds much that is not part of it.
        if module and _file_of(module) and "<" not in definition.__qualname__:
            self._add_name(module, definition.__qualname__.partition(".")[0])
        else:
            self._add_compiled(definition)
        if module:  # An object is also made by a statement, such as `agent = Agent(prompt=...)`.
            for name in [name for name, value in vars(module).items() if value is code]:
                self._add_name(module, name)
        for value in bound_values(code) if bound is None else bound:
            self._add_value(value)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_value(self, value: Any, scalars: Any = str | int | float) -> None:
        if isinstance(value, scalars):
            self.found.append(value)
        elif isinstance(value, tuple):
            for item in value:
                self._add_value(item, scalars)
        elif isinstance(value, dict | list) and self._is_new(id(value)):
            # Prompts and sampling options. Whole numbers and flags in such a place are mostly working state.
            for item in value.values() if isinstance(value, dict) else value:
                self._add_value(item, str | float if isinstance(value, dict) else ())
        elif _is_code(value) and _is_users(inspect.getmodule(value)):
            self.add(value)

    def _add_name(self, module: ModuleType, name: str) -> None:
        """The top-level statements that make or alter this name, and all that they use in turn."""
        file = _file_of(module)
        if file is None or name not in vars(module) or not self._is_new((file, name)):
            return
        statements, value = statements_of(file.read_bytes()), vars(module)[name]
        making = statements.making(name) or statements.star_imports()
        is_alterable = not (
            isinstance(value, str | int | float | tuple | ModuleType | None) or _is_code(value)
        )
        for statement in [*making, *(statements.altering(name) if is_alterable else ())]:
            if isinstance(statement, Import):
                self._add_imported(module, statement, name)
            elif self._is_new(statement):
                self.found.append(ast.unparse(statement))
                if _is_users(module):
                    self._add_used(module, statement)
        if isinstance(value, str) and any(map(reads_a_file, making)):
            self.found.append(value)

    def _add_used(self, module: ModuleType, statement: ast.stmt) -> None:
        for name in names_in(statement):
            self._add_name(module, name)
        self._add_imports_within(statement, module.__package__)

    def _add_imported(self, importer: ModuleType, statement: Import, name: str) -> None:
        value = vars(importer)[name]
        if isinstance(value, ModuleType):
            paths = [alias.name for alias in statement.names if alias.name.partition(".")[0] == name]
            for module in filter(_is_users, [value, *(sys.modules.get(path, value) for path in paths)]):
                for member in [member for member in vars(module) if not member.startswith("__")]:
                    self._add_name(module, member)
        elif isinstance(statement, ast.ImportFrom):
            origin = sys.modules.get(_origin_of(statement, importer.__package__))
            if origin and _is_users(origin):
                self._add_name(origin, next((a.name for a in statement.names if a.asname == name), name))

    def _add_imports_within(self, node: ast.AST, package: str | None) -> None:
        for each in ast.walk(node):
            if isinstance(each, ast.Import):
                for alias in each.names:
                    self._add_whole_file(alias.name)
            elif isinstance(each, ast.ImportFrom):
                origin = _origin_of(each, package)
                for name in (origin, *(f"{origin}.{alias.name}" for alias in each.names)):
                    self._add_whole_file(name)

    def _add_whole_file(self, module_name: str) -> None:
        """A module that is imported inside a function, and so may not have been loaded yet."""
        spec, folders = None, None
        for part in module_name.split("."):
            if not (spec := PathFinder.find_spec(part, folders)):
                return
            folders = list(spec.submodule_search_locations or ())
        file = spec.origin if spec else None
        if file and file.endswith(".py") and is_in_project(module_name, file) and self._is_new(file):
            with suppress(SyntaxError):  # The agent will meet that itself.
                tree = statements_of(Path(file).read_bytes()).tree
                self.found.append(ast.unparse(tree))
                self._add_imports_within(tree, module_name if folders else module_name.rpartition(".")[0])

    def _add_compiled(self, definition: Any) -> None:
        """For code with no statement of its own in a file, as in a notebook."""
        for function in functions_of(definition):
            module, state = sys.modules.get(function.__module__), working_state([function])
            for code in code_objects(function.__code__):
                constants = [repr(c) for c in code.co_consts if not isinstance(c, CodeType | frozenset)]
                self.found.append([code.co_code, code.co_names, constants])
                for name in [n for n in code.co_names if n in function.__globals__ and n not in state]:
                    if module and _file_of(module):
                        self._add_name(module, name)
                    else:
                        self._add_value(function.__globals__[name])


def _origin_of(statement: ast.ImportFrom, package: str | None) -> str:
    with suppress(ImportError):
        return resolve_name("." * statement.level + (statement.module or ""), package)
    return ""


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value)


def _file_of(module: ModuleType) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


def _is_users(module: ModuleType | None) -> bool:
    return module is not None and is_in_project(module.__name__, getattr(module, "__file__", None) or "")
