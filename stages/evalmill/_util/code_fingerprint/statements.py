"""A module's top-level statements, by the names that they make or may alter."""

import ast
import functools
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom


class Statements:
    def __init__(self, source: bytes) -> None:
        self.tree = ast.parse(source)
        self._all = list(_outside_main_guard(self.tree.body))
        self._functions = {each.name: each for each in self._all if isinstance(each, Definition)}

    def making(self, name: str) -> list[ast.stmt]:
        return [each for each in self._all if name in _bound_by(each)]

    def altering(self, name: str) -> list[ast.stmt]:
        """Those that may fill in an object on import: `setup()`, `TOOLS.append(x)`, a function under `@register`."""
        return [each for each in self._all if name in self._touched_by(each)]

    def star_imports(self) -> list[ast.ImportFrom]:
        return [each for each in self._all if isinstance(each, ast.ImportFrom) and each.names[0].name == "*"]

    @functools.cache  # noqa: B019, since instances are themselves cached
    def _touched_by(self, statement: ast.stmt) -> set[str]:
        """The names in it, and in the module's own functions that it calls."""
        is_definition = isinstance(statement, Definition)
        pending: list[ast.AST] = (
            [*statement.decorator_list] if isinstance(statement, Definition) else [statement]
        )
        called = {name for node in pending for name in names_in(node)} if is_definition else set()
        touched: set[str] = set()
        followed: set[str] = set()
        while pending:
            node = pending.pop()
            touched.update(names_in(node))
            calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
            called.update(callee.id for callee in calls if isinstance(callee, ast.Name))
            pending += [self._functions[name] for name in (called & self._functions.keys()) - followed]
            followed |= called
        # What starts an eval only reads: a new rubric there is no change to the agent.
        return set() if "Eval" in touched else touched


@functools.lru_cache(maxsize=256)
def statements_of(source: bytes) -> Statements:
    return Statements(source)


def names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def reads_a_file(statement: ast.stmt) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr in ("read", "read_text") for n in ast.walk(statement))


def _outside_main_guard(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in names_in(statement.test):
            yield from statement.body
        else:
            yield statement


def _bound_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from names_in(node.value)
        case ast.comprehension() | ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child)
