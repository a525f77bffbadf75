"""A tool's JSON Schema from its function's signature, and checking the arguments that a model gives."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from evalmill._util.hooks import definition_of, describe, is_async, name_of
from evalmill._util.jsonio import encode, loads_exact
from evalmill.errors import UsageError

Checker = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a model's arguments into the function's. Raises ValueError."""

_MAX_KNOWN = 1024
_TEXT = re.compile(r"(<class '|typing\.)?(str\b|Literal\[|<enum)")


class ToolSignature(NamedTuple):
    """What a model is told of a function, and how the function is called."""

    description: str
    parameters: dict[str, Any]
    check: Checker
    injected: Collection[str] = ()
    positional: Sequence[str] = ()
    is_async: bool = False


# Both are caches, since an environment makes its tools anew for each task.
_of_methods: WeakKeyDictionary[Any, ToolSignature] = WeakKeyDictionary()
_known: dict[Any, ToolSignature] = {}


def signature_of(function: Callable[..., Any], schema: dict[str, Any] | None, name: str) -> ToolSignature:
    """Read a tool's function. A `schema` takes the place of its annotations."""
    is_method = schema is None and inspect.ismethod(function) and inspect.isfunction(function.__func__)
    method = getattr(function, "__func__", None)
    if is_method and method in _of_methods:
        return _of_methods[method]
    every = inspect.signature(function).parameters.values()
    injected = [each.name for each in every if _is_injected(each, (schema or {}).get("properties", {}))]
    if schema is None:
        hidden = {*injected, *(function.keywords if isinstance(function, functools.partial) else ())}
        told = _described(function, [each for each in every if each.name not in hidden])
    else:
        description = inspect.getdoc(definition_of(function)) or ""
        told = ToolSignature(description, schema, _schema_checker(encode(schema), name))
    positional = [each.name for each in every if each.kind is each.POSITIONAL_ONLY]
    signature = told._replace(injected=injected, positional=positional, is_async=is_async(function))
    if is_method:
        _of_methods[method] = signature
    return signature


def _is_injected(parameter: inspect.Parameter, declared: Collection[str]) -> bool:
    """Whether evalmill fills a parameter in. In `deploy(environment: str)` it is the model that does."""
    is_ours = parameter.name in ("ctx", "environment") and parameter.name not in declared
    return is_ours and not _TEXT.match(str(parameter.annotation))


def _described(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> ToolSignature:
    definition = definition_of(function)
    key = (getattr(definition, "__code__", definition), definition.__doc__, repr(parameters))
    if key not in _known:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        try:
            _known[key] = _from_annotations(definition, parameters)
        except Exception as error:
            raise UsageError(
                f"The tool {name_of(function)} has parameters with no JSON Schema: {describe(error)}. "
                "Annotate them with JSON types, or give Tool(function, parameters=SCHEMA)."
            ) from error
    return _known[key]


def _from_annotations(definition: Any, parameters: list[inspect.Parameter]) -> ToolSignature:
    import docstring_parser
    import pydantic

    doc = docstring_parser.parse(inspect.getdoc(definition) or "")
    notes = {entry.arg_name: entry.description for entry in doc.params if entry.description}
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    written = {each.name: each.annotation for each in named if each.annotation is not each.empty}
    namespace = vars(module) if (module := inspect.getmodule(definition)) else {}
    types = typing.get_type_hints(SimpleNamespace(__annotations__=written), namespace, include_extras=True)
    # Under aliases, since pydantic reserves some names that a parameter may have.
    fields: dict[str, Any] = {
        f"field_{each.name}": (
            typing.Annotated[types.get(each.name, Any), pydantic.Field(alias=each.name)],
            ... if each.default is each.empty else each.default,
        )
        for each in named
    }
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
    config = pydantic.ConfigDict(extra="allow" if takes_more else "forbid")
    model = pydantic.create_model("Arguments", __config__=config, **fields)
    schema = model.model_json_schema()
    del schema["title"]
    for name, field in schema["properties"].items():
        field.pop("title", None)
        if name in notes:
            field.setdefault("description", notes[name])

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            valid = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ValueError("; ".join(faults)) from None
        return {each.name: getattr(valid, f"field_{each.name}") for each in named} | (valid.model_extra or {})

    return ToolSignature((doc.description or "").strip(), schema, check)


@functools.lru_cache(_MAX_KNOWN)
def _schema_checker(written: bytes, tool: str) -> Checker:
    import jsonschema
    from referencing import Registry

    schema = loads_exact(written)
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(
            f"The parameters of the tool {tool!r} are no JSON Schema: {error.message}."
        ) from error
    if schema.get("type") != "object":
        raise UsageError(
            f'The parameters of the tool {tool!r} must be a JSON Schema: {{"type": "object", "properties": ...}}.'
        )
    validator = kind(schema, registry=Registry())  # Empty, so that no $ref is fetched.

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        if fault := jsonschema.exceptions.best_match(validator.iter_errors(arguments)):
            raise ValueError(f"{fault.json_path}: {fault.message}")
        return arguments

    return check
