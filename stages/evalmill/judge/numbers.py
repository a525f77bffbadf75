"""The `number` check: the last number in a text, as people and models write numbers. Takes linear time."""

import re
import unicodedata
from decimal import Context, Decimal
from typing import Annotated, NamedTuple

from msgspec import Meta

from evalmill.errors import UsageError
from evalmill.judge.base import MET, Finding, NoAnswer, Rule, expected_of, listed, quoted
from evalmill.judge.textual import differs
from evalmill.records import Task, Trace

Margin = Annotated[float, Meta(ge=0, le=1e300)]

# Nothing traps: what overflows or divides by zero is not finite, and so no number.
_MATH = Context(prec=60, traps=[])

_VULGAR = "¼-¾⅐-⅞"
# The 2 of m^2, m^{2} or \text{m}^2 belongs to the unit.
_LAST_DIGIT = re.compile(
    rf".*[\d{_VULGAR}](?<![a-zA-Z]\^.)(?<![a-zA-Z]\^[{{-].)(?<![a-zA-Z]\}}\^.)(?<![a-zA-Z]\}}\^\{{.)",
    re.DOTALL,
)
_CURRENCY = "$€£¥₹"
_IN_A_NUMBER = f"0123456789 .,'/^{{}}()\\!*+-×·{_CURRENCY}Exfracdotimes"
_JOINED_BY_SPACE = frozenset(f"0123456789/-c{_CURRENCY}")  # The c of \frac 12
_RESPELT = re.compile(
    r"[^\0-\x7f](?:(?P<gap>(?<=\d[’\u00a0\u2009\u202f])(?=\d{3}))"
    rf"|(?<=[\d{_VULGAR}−–－⁄．\u00a0\u2009\u202f]))"
)
_SPELLINGS = str.maketrans("−–⁄", "--/")
# 12 500 and 150 000 are one number each, but 100 200 may well be two.
_SPACED = re.compile(r"(?<![\d.,])(?<!\d )(?!0)(?:\d\d?|\d{3}(?=(?: \d{3}){0,5} 0))(?: \d{3}){1,6}(?! ?\d|/)")
_LATEX_COMMA = re.compile(r"\{,\}|,\\!|\\,(?=\d{3})")
_EMPHASIS = r"[*_`]{1,3}|<(?:b|i|em|strong)>|\\(?:boxed|text[a-z]{0,2}|math[a-z]{2})\{|\\\(|\{"
_SIGN_APART = re.compile(
    rf"(?:(?<=\d)[*_`]{{1,3}}(?=-[*_`]))?-(?:\$?(?:{_EMPHASIS})){{1,4}}(?=\\?[{_CURRENCY}]|\.?\d|\\[dt]?frac)"
)
# Digits that belong to a name or a unit. Those after a currency, a LaTeX command or the x of 3 x5 do not.
_NAME = re.compile(
    r"""
    (?:(?<![A-Za-z\d\\])|(?<=\d)(?=[A-DF-WYZ]|[kcm]?m[23]\b))
    (?!(?:USD|EUR|GBP|INR|CHF|JPY|CNY|RMB|[CA][AU]D|PHP|Php|R[sMp]|kr)\d|(?<=\d\ )[xX]\d)
    [A-Za-z]++\d[A-Za-z\d]*+(?:\.\d++)*+
    | (?<=[A-Za-z})$])_(?:\d++(?!_)|\{\d++\}) | <sub>\d++ | (?<=[A-Z]\))\d++
    """,
    re.VERBOSE,
)

_PLAIN = r"(?:\d{1,3}(?:,\d\d){0,8}(?:[,']\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)\]}}%-])-(?:\\?[{_CURRENCY}]\ ?)?|(?<=[={{(])\ ?-\ )?
    (?:
        (?:(?P<units>\d++)\ ?)?\\[dt]?frac\ ?
            (?:\{{(?P<over>-?(?:{_PLAIN}))\}}\{{(?P<under>-?(?:{_PLAIN}))|(?P<up>\d)(?P<down>\d))
      | (?<![\d,])(?P<comma>(?:\d{{1,3}}(?:\.\d{{3}}){{1,8}}|\d++),\d\d?|0,\d++)(?!\d|[,.]\d)
      | (?<![\d/])(?:(?P<whole>\d++)\ (?=\d++/))?(?P<top>{_PLAIN})(?:/|\ /\ )(?P<bottom>{_PLAIN})(?!/\d)
      | (?P<plain>{_PLAIN})
        (?:
            (?:[eE]|\ ?(?:[x×*·]|\\times|\\cdot)\ ?10\^[{{(]?)(?P<exponent>[-+]?\d{{1,4}})(?!\d)
          | \^[{{(]?(?P<power>-?\d{{1,4}})(?!\d)
        )?
    )
    """,
    re.VERBOSE | re.ASCII,
)
_SCALE = re.compile(
    r"[}*_`]{0,3}\s?\\?(%|％|(?:per ?cent|thousand|million|billion|trillion)\b)", re.IGNORECASE
)
_COMPOSITE = re.compile(r"\d++(?:(?:[:-]\d++)++|(?:[./]\d++){2,}+|π)|\d*+(?:\\sqrt\{?|√)\d++")
_SIGNS = {".": r"\.", "-": "[-–]", "√": r"(?:√|\\sqrt)", "π": r"(?:π|\\pi)"}
_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}


class Numeral(NamedTuple):
    """A number as read from a text."""

    value: Decimal
    scale: int = 0
    """The power of ten that follows it: -2 for a percentage, 6 for "million"."""

    def __str__(self) -> str:
        return f"{self.value:.30g}" + {0: "", -2: "%"}.get(self.scale, f"e{self.scale}")


class Number(Rule, frozen=True, kw_only=True):
    """Checks that the answer's last number is the expected text's last number."""

    kind = "number"
    tolerance: Margin = 0.0
    relative: Margin = 0.0

    def admit(self, task: Task) -> None:
        for text in expected_of(task, self):
            if text.isdecimal() or last_number(text):
                return
        raise UsageError(
            f"The check 'number' finds no number in the expected value {quoted(text)}. "
            "Correct it, or choose another check."
        )

    def find(self, answer: str, task: Task, trace: Trace) -> Finding:
        found = last_number(answer)
        if found is None:
            raise NoAnswer("The answer holds no number.")
        missed = []
        for text in listed(task.expected):
            if wanted := last_number(text):
                whole = _composite(text)
                if agree(found, wanted, self.tolerance, self.relative) and (
                    not whole or _contains(answer, whole)
                ):
                    return MET
                missed.append(quoted(whole) if whole else str(wanted))
        return differs(str(found), missed)


def _composite(expected: str) -> str | None:
    """The time, date, range or root of which the last number is only a part. 4:30 must not pass for 3:30."""
    if expected.isdecimal():
        return None
    head = _through_last_digit(expected)
    word = "".join(head.rsplit(None, 1)[-1:]).rpartition("=")[2].lstrip("$*_`#([\"'")
    if expected.startswith(("π", "\\pi"), len(head)):
        word += "π"
    return word if _COMPOSITE.fullmatch(word) else None


def _contains(answer: str, composite: str) -> bool:
    parts = re.findall(r"\d+|[^{]", composite.replace("\\sqrt", "√"))
    spelt = [f"0*{part.lstrip('0') or 0}" if part.isdecimal() else _SIGNS.get(part, part) for part in parts]
    return re.search(r"(?<!\d)" + r"[ {]*+".join(spelt) + r"(?!\d)", answer) is not None


def last_number(text: str) -> Numeral | None:
    if text.isdecimal():
        return Numeral(Decimal(text))
    if not text.isascii():
        text = _RESPELT.sub(_respell, text)
    if "-" in text:
        text = _SIGN_APART.sub("-", text)
    head = _through_last_digit(text)
    if (before := head.rstrip("0123456789.")[-1:]).isalpha() or before in ("_", "{", ">", ")"):
        text = _NAME.sub("?", text)
        head = _through_last_digit(text)
    if not head:
        return None
    value = _last_value(head)
    if not value.is_finite():
        return None
    scale = _SCALE.match(text, len(head))
    return Numeral(value, _POWERS.get(scale[1].lower(), -2) if scale else 0)


def _through_last_digit(text: str) -> str:
    return match[0] if (match := _LAST_DIGIT.match(text)) else ""


def _respell(match: re.Match[str]) -> str:
    character = match[0]
    if match["gap"] is not None:
        return "'"
    if character.isdecimal():
        return str(int(character))
    spelt = unicodedata.normalize("NFKC", character).translate(_SPELLINGS)
    is_mixed = character.isnumeric() and match.string[match.start() - 1 : match.start()].isdecimal()
    return f" {spelt}" if is_mixed else spelt


def _last_value(head: str) -> Decimal:
    """The number that this text ends with."""
    before, _, word = head.rpartition(" ")
    if word.isdecimal() and before[-1:] not in _JOINED_BY_SPACE:
        return Decimal(word)
    # One more character than the number could span, for the sign to look behind at.
    tail = head[max(len(head.rstrip(_IN_A_NUMBER)) - 1, 0) :]
    tail = _SPACED.sub(lambda groups: groups[0].replace(" ", ","), _LATEX_COMMA.sub(",", tail))
    for match in _NUMBER.finditer(tail):
        last = match
    value = _magnitude(last)
    return value.copy_negate() if last["minus"] else value


def _magnitude(match: re.Match[str]) -> Decimal:
    if plain := match["plain"]:
        if match["power"]:
            return _MATH.power(_MATH.plus(_decimal(plain)), int(match["power"]))
        return _decimal(f"{plain}e{match['exponent']}" if match["exponent"] else plain)
    if match["comma"]:
        return Decimal(match["comma"].replace(".", "").replace(",", "."))
    top, bottom = (
        match["top"] or match["over"] or match["up"],
        match["bottom"] or match["under"] or match["down"],
    )
    whole, divisor = Decimal(match["whole"] or match["units"] or 0), _MATH.plus(_decimal(bottom))
    return _MATH.divide(_MATH.fma(_MATH.plus(whole), divisor, _decimal(top)), divisor)


def _decimal(digits: str) -> Decimal:
    return Decimal(digits.replace(",", "").replace("'", ""))


def agree(found: Numeral, wanted: Numeral, tolerance: float, relative: float) -> bool:
    """Whether two numbers agree. 20% agrees with 20 and with 0.2, and 2 million with 2 and with 2,000,000."""
    if found == wanted:
        return True
    alike = found.scale == wanted.scale
    if (alike or not (found.scale and wanted.scale)) and _near(
        found.value, wanted.value, tolerance, relative
    ):
        return True
    bare = wanted if found.scale else found
    if alike or (min(found.scale, wanted.scale) < 0 and bare.value.as_tuple().exponent == 0):
        return False  # A whole number is a count, not a share: 200% is not 2.
    return _near(_MATH.scaleb(found.value, found.scale - wanted.scale), wanted.value, tolerance, relative)


def _near(found: Decimal, wanted: Decimal, tolerance: float, relative: float) -> bool:
    if not (tolerance or relative):
        return found == wanted
    allowed = _MATH.max(Decimal(str(tolerance)), _MATH.multiply(Decimal(str(relative)), wanted.copy_abs()))
    return _MATH.subtract(found, wanted).copy_abs() <= allowed
