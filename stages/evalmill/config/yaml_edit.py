"""Changes a few keys of a YAML file, and leaves every other byte of it as it was.

A round trip through ruamel.yaml would not: it changes indentation, line ends and the spelling of values.
"""

from collections.abc import Collection
from typing import Any

import yaml


def edited(text: str, changes: dict[str, Any], retired: Collection[str] = ()) -> str:
    """Return the text with `changes` made and the `retired` keys turned into comments.

    A mapping among the changes is merged into the file's. Raises ValueError for a layout that it cannot keep.
    """
    try:
        wanted = {key: value for key, value in _loaded(text).items() if key not in retired}
        for key in retired:
            text = _commented_out(text, key)
        for key, value in changes.items():
            wanted[key] = (wanted.get(key) or {}) | value if isinstance(value, dict) else value
            for name, item in value.items() if isinstance(value, dict) else [(None, value)]:
                text = _with(text, _root(text), key, name, item)
        if _loaded(text) != wanted:
            raise ValueError("its layout is unusual")
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(str(error)) from error
    return text


def _loaded(text: str) -> dict[Any, Any]:
    document = yaml.safe_load(text) or {}
    if not isinstance(document, dict):
        raise ValueError("it is not a mapping of options")
    return document


def _root(text: str) -> list[tuple[yaml.Node, yaml.Node]]:
    root = yaml.compose(text, yaml.SafeLoader)
    return list(root.value) if isinstance(root, yaml.MappingNode) else []


def _with(
    text: str, entries: list[tuple[yaml.Node, yaml.Node]], key: str, name: str | None, value: Any
) -> str:
    """Sets `key`, or else `name` in the mapping under it."""
    newline = "\r\n" if "\r\n" in text else "\n"
    old = next((node for known, node in entries if known.value == key), None)
    if old is None:
        line = f"{key}: {_inline(value)}" if name is None else f"{key}:{newline}  {name}: {_inline(value)}"
        if entries and (indent := entries[0][0].start_mark.column):
            at = entries[0][0].start_mark.index
            return f"{text[:at]}{line}{newline}{' ' * indent}{text[at:]}"
        return f"{text}{newline * (bool(text) and not text.endswith(chr(10)))}{line}{newline}"
    if name is not None and isinstance(old, yaml.MappingNode) and not old.flow_style:
        return _with(text, old.value, name, None, value)
    start, end = old.start_mark.index, old.end_mark.index
    if name is not None:
        value = (yaml.safe_load(text[start:end]) or {}) | {name: value}
    return f"{text[:start]}{' ' * (start == end)}{_inline(value)}{text[end:]}"


def _commented_out(text: str, key: str) -> str:
    lines, entries = text.splitlines(keepends=True), _root(text)
    starts = [*(known.start_mark.line for known, _ in entries), len(lines)]
    for place in (place for place, (known, _) in enumerate(entries) if known.value == key):
        for number in range(starts[place], starts[place + 1]):
            if lines[number].strip() and not lines[number].lstrip().startswith("#"):
                lines[number] = f"# {lines[number]}"
    return "".join(lines)


def _inline(value: Any) -> str:
    flow = isinstance(value, dict)
    return (
        yaml.safe_dump(value, default_flow_style=flow, width=1 << 20, allow_unicode=True)
        .removesuffix("...\n")
        .strip()
    )
