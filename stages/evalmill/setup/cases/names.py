"""Fields' names and dotted paths."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from evalmill._util.texts import composed

ABSENT: Any = object()


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """A field's name without regard to letter case or to how its words are joined."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", composed(name).strip("\ufeff\u200b \t\n\xa0"))
    return re.sub(r"[\s_-]+", "_", spaced).casefold()


def key_for(name: str, keys: Collection[str]) -> str | None:
    if name in keys:
        return name
    wanted = normal_name(name)
    return next((key for key in keys if normal_name(key) == wanted), None)


def split_path(path: str, keys: Collection[str]) -> tuple[str | None, str]:
    """The key that a dotted path starts with, which may hold dots itself, and the rest of the path."""
    head = path
    while head:
        if (key := key_for(head, keys)) is not None:
            return key, path[len(head) + 1 :]
        head = head.rpartition(".")[0]
    return None, path


def follow(value: Any, path: str) -> Any:
    """What a dotted path leads to, or ABSENT. A number in it indexes a list."""
    while path:
        if isinstance(value, dict):
            key, path = split_path(path, value)
            if key is None:
                return ABSENT
            value = value[key]
        elif isinstance(value, list):
            index, _, path = path.partition(".")
            if not re.fullmatch(r"-?[0-9]{1,9}", index) or not -len(value) <= int(index) < len(value):
                return ABSENT
            value = value[int(index)]
        else:
            return ABSENT
    return value


def series_in(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """The fields that are numbered or lettered in a row, as `ans0` and `ans1` are: by their stem, then by label."""
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        name = re.fullmatch(r"(.*?)_?(\d\d?|[a-z])", normal_name(key)[:80])
        if name and not name[0].isdecimal():
            found.setdefault(name[1], {})[name[2].upper()] = key
    series = {}
    for stem, columns in found.items():
        count = len(columns)
        for labels in (
            [*ascii_uppercase[:count]],
            [*map(str, range(count))],
            [*map(str, range(1, count + 1))],
        ):
            if count > 1 and columns.keys() == {*labels}:
                series[stem] = {label: columns[label] for label in labels}
    return series


def quote_names(names: Iterable[str]) -> str:
    """Quote the first few names for a message. Long ones, such as a headerless file's cells, are cut."""
    shown = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "none"
