"""A multiple-choice question's options: finding them, lettering them, and the letter of its answer."""

import re
from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any, NamedTuple

from evalmill.errors import UsageError
from evalmill.setup.cases.names import series_in
from evalmill.setup.cases.values import as_text, parsed_cell

LETTERS = ascii_uppercase

AS_TEXT = -1
"""In place of the first option's number: an answer is an option's own text."""

OPTION_STEMS = ("option", "opt", "op", "choice", "ending", "sol", "mc_answer")
ANSWER_STEMS = ("answer", "ans")
"""Columns that are named so may be options, or several people's answers."""

_LABEL = r"(?:^|(?<=[\s,;|]))\(?([A-Za-z]) ?[.):]\s"
_SAY_FIRST = "Say which number is the first option, with --check choice:first=0 or --check choice:first=1."


class Options(NamedTuple):
    """The options' texts, and the labels that their file gives them, in upper case."""

    texts: list[str]
    labels: list[str]

    def listed(self) -> str:
        if len(self.texts) > len(LETTERS):
            return "\n".join(f"- {text}" for text in self.texts)
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_in(self, question: str, *, lettered: bool) -> bool:
        return all(text in question for text in self.texts) and (
            not lettered or bool(re.search(r"\bA[.):\]]", question) and re.search(r"\bB[.):\]]", question))
        )


def options_of(value: Any) -> Options | None:
    """The options that a field holds, or None if it holds something else, such as settings."""
    value = parsed_cell(value)
    labels: Any = []
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels, value = value.get("label") or [], value["text"]
    elif isinstance(value, dict) and all(len(key) == 1 for key in value):
        given = {key: text for key, text in value.items() if text not in (None, "")}
        labels, value = sorted(given), [given[key] for key in sorted(given)]
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels, value = [item["label"] for item in value if "label" in item], [item["text"] for item in value]
    if not (isinstance(value, list) and isinstance(labels, list) and len(labels) in (0, len(value))):
        return None
    if not value or any(isinstance(item, dict | list | None) for item in value):
        return None
    texts = [as_text(item).strip() for item in value]
    marks = [re.match(r"\(?([A-Za-z]) ?[.):]\s*(?=\S)", text) for text in texts]
    if len(texts) > 1 and LETTERS.startswith("".join(mark[1].upper() if mark else "?" for mark in marks)):
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
    return Options(texts, [as_text(label).strip().upper() for label in labels])


def split_options(text: str, *, labelled: bool) -> list[str]:
    """The options in one text, by their letters or else by a separator. A comma may be a part of an option."""
    marks: list[re.Match[str]] = []
    for mark in re.finditer(_LABEL, text := text.strip()):
        if mark[1].upper() == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
    if len(marks) > 1 and marks[0].start() == 0:
        ends = [mark.start() for mark in marks[1:]] + [len(text)]
        texts = [text[mark.end() : end].strip(" \t\r\n,;|") for mark, end in zip(marks, ends, strict=True)]
        return texts if labelled else []
    separator = next((each for each in "\n|;" if each in text), None)
    texts = [part.strip() for part in text.split(separator)] if separator else []
    return texts if all(texts) else []


def option_columns(keys: Iterable[str]) -> tuple[dict[str, str], str]:
    """By label, the fields that may hold one option each, and what their names start with."""
    series = series_in(keys)
    stem = next((stem for stem in (*OPTION_STEMS, *ANSWER_STEMS, "") if stem in series), "")
    return series.get(stem, {}), stem


def lists_options(question: str) -> bool:
    """Whether a text may have a list, by letters or by numbers."""
    labels = {
        label.upper() for label in re.findall(r"(?<!\w)([AaBb012]) ?(?:[.):\]=]|- )(?!\d+\.?\d)", question)
    }
    return any(labels >= {*pair} for pair in ("AB", "01", "12"))


class Numbering:
    """What a number means as an answer. One reading must fit all the rows of a file."""

    def __init__(self, readings: tuple[int, ...], *, is_usual: bool) -> None:
        """Each reading is the first option's number, or AS_TEXT. Rows are read by the first that fits."""
        self._readings, self._is_usual = readings, is_usual
        self._has_read = False

    def place(self, answer: str, texts: list[str]) -> int | None:
        """The place of the option that a number stands for. None if it is that option's text."""
        fitting = tuple(
            first
            for first in self._readings
            if (answer in texts if first == AS_TEXT else 0 <= int(answer) - first < len(texts))
        )
        if not fitting or (self._has_read and fitting[0] != self._readings[0]):
            how = " as the answers before it do" if self._has_read else ""
            raise UsageError(
                f"the answer {answer} does not stand for one of the {len(texts)} options{how}. {_SAY_FIRST} "
                "If they are the options' own texts, give --check choice:texts=true."
            )
        self._readings, self._has_read = fitting, True
        return None if fitting[0] == AS_TEXT else int(answer) - fitting[0]

    def check_settled(self, source: str) -> None:
        if self._has_read and not self._is_usual and self._readings == (0, 1):
            raise UsageError(f"{source}: the answers could count the options from 0 or from 1. {_SAY_FIRST}")
