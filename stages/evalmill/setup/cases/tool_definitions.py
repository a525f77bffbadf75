"""A case's own tools, as `Task.tools` holds them."""

import re
from typing import Any

from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError
from evalmill.setup.cases.values import as_list, as_text, parsed_cell
from evalmill.tools.tool import NAME


def tools_in(value: Any) -> tuple[dict[str, Any], ...]:
    """The definitions in a field, in OpenAI's, Anthropic's or EvalView's form. Empty if it holds others."""
    items = [
        it.get("function", it) if isinstance(it, dict) else it for it in as_list(unspelt(parsed_cell(value)))
    ]
    if not all(isinstance(item, dict) and "name" in item for item in items):
        return ()
    return tuple(map(_definition, items))


def _definition(given: dict[str, Any]) -> dict[str, Any]:
    schema = parsed_cell(given.get("parameters") or given.get("input_schema")) or {
        "type": "object",
        "properties": {},
    }
    name = as_text(given["name"])
    if not (
        re.fullmatch(NAME, name) and isinstance(schema, dict) and schema.get("type", "object") == "object"
    ):
        raise UsageError(
            f"providers would not take the tool {name!r}. Give it a name of letters, digits, _ and -, and as its "
            'parameters a JSON Schema with "type": "object".'
        )
    kept = {
        key: given[key] for key in ("description", "strict", "mock_response") if given.get(key) is not None
    }
    return {"name": name, "parameters": schema, **kept}
