"""The checks that a case or a turn states: as in a config, as a rubric, or as promptfoo's assertions."""

import re
from typing import Any

from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError
from evalmill.records import Expectation
from evalmill.setup.cases.values import as_list, as_text, parsed_cell

_ASSERTION = r"(?s)((?:not-)?[a-z][a-z0-9-]*)(?:\(([\d.]+)\))?(?::(?!//)(.*))?"
_LISTS = ("contains-all", "icontains-all", "contains-any", "icontains-any")
_TEXTUAL = ("equals", "contains", "icontains", "starts-with", "regex", *_LISTS)
_OTHERS = ("is-json", "contains-json", "llm-rubric", "grade", "cost", "latency")


STATING_KEYS = ("checks", "check", "assert", "rubric")


def stated_in(turn: dict[str, Any], number: int) -> list[Expectation]:
    """What a turn states."""
    read = (checks_of, checks_of, checks_of, rubric_of)
    return [each for key, of in zip(STATING_KEYS, read, strict=True) for each in of(turn.get(key), number)]


def checks_of(value: Any, turn: int | None = None) -> list[Expectation]:
    """A `checks` field. A truth value or a number there is someone's tick, and no check."""
    found = []
    for spec in as_list(parsed_cell(value)):
        if isinstance(spec, dict):
            spec = {key: item for key, item in spec.items() if item is not None} or spec  # Arrow's nulls
        if isinstance(spec, dict) and "type" in spec:
            found.append(_assertion(spec, turn))
        elif isinstance(spec, dict):
            found += [_spec({name: _argument(given)}, turn) for name, given in spec.items()]
        elif isinstance(spec, list) or (type(spec) is str and spec.strip()):
            found.append(
                _written(spec.strip(), turn) if isinstance(spec, str) else _spec(unspelt(spec), turn)
            )
    return found


def rubric_of(value: Any, turn: int | None = None) -> list[Expectation]:
    items = [as_text(item).strip() for item in as_list(parsed_cell(value)) if item is not None]
    text = "\n".join(filter(None, items))
    return [Expectation("rubric", {"rubric": text}, turn)] if text else []


def is_assertion(cell: str) -> bool:
    """Whether an `__expected` cell is more than the text to expect."""
    written = re.fullmatch(_ASSERTION, cell.strip())
    is_bare = cell.strip().removeprefix("not-").startswith(("is-", "contains-"))
    return cell.startswith("file://") or bool(written and (written[2] or written[3] is not None or is_bare))


def assertion_in_cell(value: Any) -> list[Expectation]:
    """One of promptfoo's `__expected` cells."""
    cell = "" if value is None else as_text(value).strip()
    if not (is_assertion(cell) and (written := re.fullmatch(_ASSERTION, cell))):
        return [_assertion({"type": "equals", "value": cell}, None)] if cell else []
    kind, threshold, text = written[1], written[2], (written[3] or "").strip()
    values = [part.strip() for part in text.split(",")] if kind.endswith(_LISTS) else text
    return [_assertion({"type": kind, "value": values or None, "threshold": threshold}, None)]


def tools_of(value: Any) -> list[Expectation]:
    """An `expected_tools` field: names, or DeepEval's objects."""
    value = parsed_cell(value)
    items = re.split("[,;|]", value) if isinstance(value, str) else as_list(value or [])
    names = [as_text(item.get("name") if isinstance(item, dict) else item).strip() for item in items]
    return [Expectation("tools", {"names": [*filter(None, names)]})] if any(names) else []


def tool_call(name: Any, arguments: Any) -> Expectation:
    return Expectation("tool_call", {"tool": name, "arguments": unspelt(parsed_cell(arguments)) or {}})


def _written(text: str, turn: int | None) -> Expectation:
    """A check as on the command line or, since a cell cannot hold YAML, as `name: value`."""
    if not (pair := re.fullmatch(r"(?s)([\w-]+): (.*)", text)):
        return _spec(text, turn)
    return _spec({pair[1]: pair[2].strip()}, turn)


def _spec(spec: Any, turn: int | None) -> Expectation:
    return Expectation("spec", {"spec": spec}, turn)


def _argument(given: Any) -> Any:
    """A check's arguments, in which a text to look for keeps its spelling, as 007 and 1.10 do."""
    if isinstance(given, dict):
        return {key: _argument(item) if key == "value" else unspelt(item) for key, item in given.items()}
    if isinstance(given, list):
        return [unspelt(item) if isinstance(item, dict | list | None) else as_text(item) for item in given]
    return None if given is None else as_text(given)


def _assertion(given: dict[str, Any], turn: int | None) -> Expectation:
    written, value = as_text(given["type"]), given.get("value")
    kind = written.removeprefix("not-")
    if kind not in (*_TEXTUAL, *_OTHERS):
        raise UsageError(
            f"there is no check for the assertion {written!r}. Rewrite it as one of "
            f"{', '.join((*_TEXTUAL, *_OTHERS))}, or remove it."
        )
    texts = [as_text(item) for item in as_list(value) if item is not None]
    if given.get("transform") or any(
        text.startswith("file://") or re.search(r"\{\{ *\w", text) for text in texts
    ):
        raise UsageError(
            f"the assertion {written!r} uses a transform, a file or a variable. Write its value out."
        )
    if kind in ("llm-rubric", "grade") and kind == written and not given.get("threshold"):
        return Expectation("rubric", {"rubric": "\n".join(texts)}, turn)
    check, arguments = _check_for(kind, texts, value, given.get("threshold"))
    return Expectation(check, arguments | ({} if kind == written else {"negate": True}), turn)


def _check_for(kind: str, texts: list[str], value: Any, threshold: Any) -> tuple[str, dict[str, Any]]:
    if kind in ("llm-rubric", "grade"):
        return "quality", {"rubric": "\n".join(texts), "threshold": unspelt(threshold)}
    if kind.endswith("json"):
        return "json", {"schema": unspelt(parsed_cell(value)) or {}, "embedded": kind == "contains-json"}
    if kind in ("cost", "latency"):
        if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", limit := as_text(threshold)):
            raise UsageError(f"the assertion {kind!r} needs a number as its threshold, as in {kind}(100).")
        return (
            ("max_cost", {"usd": float(limit)})
            if kind == "cost"
            else ("max_latency", {"seconds": float(limit) / 1000})
        )
    if not texts or isinstance(value, dict):
        raise UsageError(f"the assertion {kind!r} needs text as its value.")
    if kind == "starts-with":
        return "regex", {"value": rf"\A{re.escape(texts[0])}"}
    if kind.endswith("-any"):
        return "regex", {"value": ("(?i)" if kind[0] == "i" else "") + "|".join(map(re.escape, texts))}
    if kind in ("equals", "regex"):
        return kind.replace("equals", "exact"), {"value": as_text(value)}
    return "contains", {"value": texts, "ignore_case": kind[0] == "i"}
