"""Reading YAML: text stays text, equal keys are refused, and size, nesting and aliases are limited."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from evalmill._util.input_files import open_text, quote_line
from evalmill._util.input_limits import MAX_CASE_SIZE, MAX_FILE_DEPTH, MB, TOO_DEEP
from evalmill._util.jsonio import well_formed
from evalmill._util.spelt import Spelt, read_float
from evalmill.errors import UsageError

MAX_DOCUMENT_SIZE = MAX_CASE_SIZE
MAX_ALIASED = 10 * MB
"""Aliases may stand for this much, and beyond it for MAX_ALIAS_FACTOR times what has been read."""
MAX_ALIAS_FACTOR = 200

DOCUMENT_TOO_LARGE = (
    f"is larger than {MAX_DOCUMENT_SIZE // MB} MB, and cannot be read in parts. Use JSON Lines."
)
_VALUE_SIZE = 32  # what a value counts for, besides its text
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)([eE][-+][0-9]{1,3})?")
_WORDS = {"true": True, "false": False, "null": None, "Null": None, "NULL": None, "~": None, "": None}
_WORDS |= {".nan": None, ".NaN": None}
_SPELT_WORDS = {"True": True, "TRUE": True, "False": False, "FALSE": False}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "map", "seq", "timestamp")}
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


def load_yaml(path: Path) -> Any:
    """Return the one document in a UTF-8 file, such as a config, read by the same rules as cases."""
    with open_yaml(path, "utf-8") as reader:
        documents = list(islice(reader.documents(split_lists=False), 2))
    for line, _, _ in documents[1:]:
        raise UsageError(f"{path}, line {line}: a second document starts here. Remove the --- above it.")
    return documents[0][1] if documents else None


@contextmanager
def open_yaml(path: Path, encoding: str) -> Iterator["YamlReader"]:
    """Open a YAML file, and turn the parser's errors into ones that name the line and the fix."""
    with open_text(path, encoding) as file:
        try:
            yield YamlReader(yaml.parse(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), path)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            if "nesting depth" in str(error.problem):
                raise UsageError(f"{path}, line {line}: {TOO_DEEP}") from None
            raise UsageError(
                f"{path}, line {line}: invalid YAML ({error.problem}) in "
                f"{quote_line(path, encoding, line)}. Indent with plain spaces, and put "
                "quotes around text that holds ': ' or starts with a symbol."
            ) from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: invalid YAML ({' '.join(str(error).split())}). Remove that.") from None


class YamlReader:
    """Builds values from the parser's events.

    PyYAML's loaders would retype text, hold the whole file, take the last of two equal keys, and need
    three times as long.
    """

    def __init__(self, events: Iterator[Any], path: Path) -> None:
        self._events, self._path = events, path
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._lines: dict[int, int] = {}
        self._read = self._aliased = self._start = 0

    def documents(self, *, split_lists: bool) -> Iterator[tuple[int, Any, bool]]:
        """Yield each document that is not null as (line, value, False).

        With `split_lists`, a document that is a list is yielded an item at a time, as (line, item, True).
        """
        for event in self._events:
            line = event.start_mark.line + 1
            if isinstance(event, yaml.SequenceStartEvent) and split_lists:
                for item in self._until(yaml.SequenceEndEvent):
                    value = self._whole(item)
                    if type(value) is str and not getattr(item, "style", "") and re.match(r"\w+:\xa0", value):
                        raise self._error(
                            item, "a key's colon needs a plain space after it, not a no-break one."
                        )
                    if value is not None:
                        yield item.start_mark.line + 1, value, True
            elif isinstance(event, yaml.NodeEvent) and (document := self._whole(event)) is not None:
                yield line, document, False

    def line_of(self, value: Any) -> int | None:
        """The line on which a mapping in the latest document starts."""
        return self._lines.get(id(value))

    def _whole(self, event: Any) -> Any:
        self._lines.clear()
        self._start = event.start_mark.index
        return self._value(event, 0)

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        self._check(event, depth)
        before = self._read + self._aliased
        self._read += _VALUE_SIZE
        if isinstance(event, yaml.ScalarEvent):
            self._read += len(event.value)
            is_text = event.tag in _TEXT_TAGS or (event.style and not event.tag)
            value = well_formed(event.value) if is_text else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
            self._lines[id(value)] = event.start_mark.line + 1
        if event.anchor:
            self._anchors[event.anchor] = value, self._read + self._aliased - before
        return value

    def _check(self, event: Any, depth: int) -> None:
        if depth > MAX_FILE_DEPTH:
            raise self._error(event, TOO_DEEP)
        if event.end_mark.index - self._start > MAX_DOCUMENT_SIZE:
            raise self._error(event, f"this document {DOCUMENT_TOO_LARGE}")
        if event.tag and event.tag not in _TAGS and event.tag not in _TEXT_TAGS:
            raise self._error(event, f"{event.tag} is not a tag that cases can use. If it is text, quote it.")

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if isinstance(key, dict | list):
                raise self._error(event, "a key is not text. Put quotes around text that starts with {.")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            if key in own:
                raise self._error(
                    event, f"the key {key!r} appears twice. Keep one, or start each case with '- '."
                )
            bases = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(base, dict) for base in bases):
                for base in reversed(bases):  # The first to have a key decides.
                    merged |= base
            else:
                own[key] = value
        return merged | own

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(event, f"*{event.anchor} names no finished anchor. If it is text, quote it.")
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED + MAX_ALIAS_FACTOR * self._read:
            raise self._error(event, f"aliases expand the file over {MAX_ALIAS_FACTOR} times. Use fewer.")
        return value

    def _error(self, event: Any, message: str) -> UsageError:
        return UsageError(f"{self._path}, line {event.start_mark.line + 1}: {message}")


def _scalar(text: str) -> Any:
    """Type an unquoted value: plain numbers, true, false and null. 007, no, 12:30 and dates stay text."""
    if text in _WORDS:
        return _WORDS[text]
    if text in _SPELT_WORDS:
        return Spelt.of(text, _SPELT_WORDS[text])
    if _INTEGER.fullmatch(text):
        return int(text) if str(int(text)) == text else Spelt.of(text, int(text))
    return read_float(text) if _FLOAT.fullmatch(text) else text
