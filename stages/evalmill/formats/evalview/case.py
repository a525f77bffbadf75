"""An EvalView case as a task."""

from typing import Any

from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError
from evalmill.formats.evalview.block import Block
from evalmill.formats.evalview.config import agent_options
from evalmill.formats.evalview.expected import EXPECTED, expectations_of, limits_of
from evalmill.records import Task, Turn

CASE_KEYS = frozenset({"name", "thresholds"})
"""A row that has none of these keys is not an EvalView case."""

_DECISIVE = ("turns", "expected", "thresholds", "checks", "adapter", "endpoint", "adapter_config")
_READ = (*_DECISIVE, "name", "tags", "input", "headers", "tools", "meta")
_DESCRIPTIVE = ("description", "suite_type", "difficulty", "gate", "generated", "model", "mocks", "category")
_THRESHOLDS = ("min_score", "max_cost", "max_latency", "weights", "variance")
# Put one level too high, these would state an expectation that nothing reads.
_BELONG_UNDER = (
    dict.fromkeys(set(EXPECTED) - {"tools", "output"}, "expected")
    | dict.fromkeys(_THRESHOLDS, "thresholds")
    | dict.fromkeys(("contains", "not_contains", "regex_patterns", "json_schema"), "expected.output")
)
_NO_CHECKS = Block(None, "checks", ())


def is_skill_test(document: dict[str, Any]) -> bool:
    return "skill" in document and "tests" in document


def is_case(row: dict[str, Any]) -> bool:
    """Whether a row is in EvalView's form."""
    given, turns = row.get("input"), row.get("turns")
    parts = [part for part in (turns if isinstance(turns, list) else [given]) if isinstance(part, dict)]
    marks = (
        any("query" in part for part in parts),
        any(isinstance(part.get("expected"), dict) for part in (row, *parts)),
        isinstance(row.get("thresholds"), dict),
    )
    return sum(marks) >= 2  # So that a case is still known, and told what is wrong, if one is misspelt.


def to_task(row: dict[str, Any]) -> Task:
    case = Block(row, "", None)
    metadata = _metadata(case)
    thresholds = case.block("thresholds", _THRESHOLDS)
    thresholds.refuse("variance", "Remove it, and use --repeats and --min-pass-rate.")
    mode = case.block("adapter_config", None).choice(
        "sequence_mode", ("subsequence", "exact", "unordered"), "subsequence"
    )
    checks = case.block("checks", ("hallucination", "safety", "pii"))
    expectations = expectations_of(case.block("expected", EXPECTED), checks, mode)
    blocks = _turn_blocks(case)
    for turn, block in enumerate(blocks):
        expectations += expectations_of(block.block("expected", EXPECTED), _NO_CHECKS, mode, turn)
    turns = [_turn(block, case) for block in blocks or [case.block("input", ("query", "context"))]]
    return Task(
        turns[0].input,
        id=(case.text("name") or "").strip(),
        category=case.text("category") or case.text("suite_type"),
        metadata=metadata,
        tags=tuple(tag.strip().lower() for tag in case.texts("tags")),
        context=turns[0].context,
        turns=tuple(turns) if len(turns) > 1 else (),
        route=_route(case),
        expectations=(*expectations, *limits_of(thresholds)),
        scoring={"min_score": thresholds.number("min_score", 100), "weights": thresholds.weights()},
    )


def _turn_blocks(case: Block) -> list[Block]:
    turns = case.values.get("turns", [])
    if not isinstance(turns, list):
        raise case.wrong("turns", "a list, each item with a `query`")
    known = ("query", "context", "expected")
    return [Block(turn, f"turns[{number}]", known) for number, turn in enumerate(turns, 1)]


def _turn(block: Block, case: Block) -> Turn:
    query = block.text("query")
    if not query or query.isspace():
        raise block.wrong("query", "what the user says")
    tools = case.values.get("tools", [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise case.wrong(
            "tools", "a list of tool definitions; the tools to be called go under expected.tools"
        )
    return Turn(query, ({"tools": unspelt(tools)} if tools else {}) | block.data("context"))


def _metadata(case: Block) -> dict[str, Any]:
    """Return the case's keys of the user's own, and refuse one that looks like a typo."""
    others = {key: value for key, value in case.values.items() if key not in _READ}
    for key in others.keys() - {*_DESCRIPTIVE, "metadata", "output"}:
        _refuse_typo(str(key))
    if isinstance(others.get("output"), dict):
        raise UsageError("`output` belongs under `expected`. Indent it.")
    others.pop("output", None)  # A recorded answer.
    return {key: unspelt(value) for key, value in others.items()} | case.data("meta")


def _refuse_typo(key: str) -> None:
    from difflib import get_close_matches

    if key in _BELONG_UNDER:
        raise UsageError(f"`{key}` belongs under `{_BELONG_UNDER[key]}`. Indent it.")
    states = key.lower().startswith(("expect", "assert"))
    if meant := ["expected"] if states else get_close_matches(key.lower(), _DECISIVE, n=1, cutoff=0.75):
        raise UsageError(
            f"there is no `{key}`. Did you mean {meant[0]!r}? Put data of your own under `meta`."
        )


def _route(case: Block) -> dict[str, Any]:
    keys = case.data("adapter_config")
    keys.pop("sequence_mode", None)
    keys |= {key: case.values[key] for key in ("adapter", "endpoint", "headers") if key in case}
    return agent_options(Block(keys, "", None), endpoint_key="endpoint")
