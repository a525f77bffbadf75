"""Common units of measure, so that 5 km does not pass for 5 m."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

# By what they measure, each unit's spellings and size.
_UNITS = {
    "length": {
        "mm|millimet(er|re)s?": "0.001",
        "cm|centimet(er|re)s?": "0.01",
        "m|met(er|re)s?": "1",
        "km|kilomet(er|re)s?": "1000",
        "inch(es)?": "0.0254",
        "ft|feet|foot": "0.3048",
        "yds?|yards?": "0.9144",
        "mi|miles?": "1609.344",
    },
    "mass": {
        "mg|milligrams?": "0.001",
        "g|grams?": "1",
        "kg|kilo(gram)?s?": "1000",
        "oz|ounces?": "28.349523125",
        "lbs?": "453.59237",
    },
    "time": {
        "ms|milliseconds?": "0.001",
        "s|secs?|seconds?": "1",
        "mins?|minutes?": "60",
        "h|hrs?|hours?": "3600",
        "days?": "86400",
        "weeks?": "604800",
    },
    "months": {"months?": "1", "yrs?|years?": "12"},
    "volume": {"m[lL]|millilit(er|re)s?": "0.001", "[lL]|lit(er|re)s?": "1"},
    "money": {"cents?": "0.01", "dollars?": "1"},
    "Celsius": {"° ?C": "1"},
    "Fahrenheit": {"° ?F": "1"},
}


class Unit(NamedTuple):
    measures: str
    size: Decimal


def unit_after(number: str, text: str) -> Unit | None:
    """The unit that follows the last mention of a number. A rate or a power, as in km/h and m^2, is not known."""
    _, found, rest = text.rpartition(number)
    word = re.match(r"[ *$}]{0,3}(° ?[CF]|[A-Za-z]{1,12})(?![\w/^²³]| per )", rest) if found else None
    return _unit(word[1]) if word else None


@lru_cache(256)
def _unit(word: str) -> Unit | None:
    spelt = word.lower() if len(word) > 3 else word
    for measures, units in _UNITS.items():
        for spellings, size in units.items():
            if re.fullmatch(spellings, spelt):
                return Unit(measures, Decimal(size))
    return None
