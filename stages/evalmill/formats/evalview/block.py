"""One mapping of an EvalView file, whose values are read as the types that they are meant to have."""

import math
from collections.abc import Collection
from typing import Any

from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError, did_you_mean

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Block:
    """A mapping with typed getters, whose errors name the key. Unless `known` is None, it lists all keys."""

    def __init__(self, value: Any, place: str, known: Collection[str] | None) -> None:
        if value is not None and not isinstance(value, dict):
            raise UsageError(
                f"`{place or 'the file'}` should be a mapping of keys to values, not {str(value)[:60]!r}."
            )
        self.values: dict[str, Any] = {key: item for key, item in (value or {}).items() if item is not None}
        self._prefix = f"{place}." if place else ""
        for key in value or ():
            if known is not None and key not in known:
                raise UsageError(f"there is no `{self._prefix}{key}`. {did_you_mean(str(key), known)}")

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def wrong(self, key: str, wanted: str) -> UsageError:
        found = f"is {str(self.values[key])[:60]!r}" if key in self else "is missing"
        return UsageError(f"`{self._prefix}{key}` {found}. It should be {wanted}.")

    def refuse(self, key: str, instead: str) -> None:
        if self.values.get(key):
            raise UsageError(f"`{self._prefix}{key}` is not supported. {instead}")

    def block(self, key: str, known: Collection[str] | None) -> "Block":
        return Block(self.values.get(key), self._prefix + key, known)

    def data(self, key: str) -> dict[str, Any]:
        """Return a mapping whose keys and values are the user's own."""
        self.block(key, None)
        return dict(unspelt(self.values.get(key, {})))

    def text(self, key: str) -> str | None:
        return self._text(self.values[key], key) if key in self else None

    def texts(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        return [self._text(item, key) for item in (value if isinstance(value, list) else [value])]

    def _text(self, value: Any, key: str) -> str:
        if value is None or isinstance(value, dict | list):
            raise self.wrong(key, "text; put quotes around any that holds a colon, a bracket or a #")
        return str(value).lower() if isinstance(value, bool) else str(value)

    def flag(self, key: str, default: bool = False) -> bool:
        flag = _FLAGS.get(str(self.values.get(key, default)).lower())
        if flag is None:
            raise self.wrong(key, "true or false")
        return flag

    def number(self, key: str, maximum: float = math.inf) -> float | None:
        if key not in self:
            return None
        try:
            number = float(str(self.values[key]))
        except ValueError:
            number = math.nan
        if not (0 <= number <= maximum and math.isfinite(number)):
            raise self.wrong(key, "a number from 0" + (f" to {maximum:g}" if maximum < math.inf else " up"))
        return number

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        chosen = (self.text(key) or default).lower()
        if chosen not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}")
        return chosen

    def weights(self) -> dict[str, float]:
        weights = self.block("weights", ("tool_accuracy", "output_quality", "sequence_correctness"))
        return {name: weights.number(name, 1) or 0.0 for name in weights.values}
