"""Numbers and mathematical expressions in a text, as people and models write them. Takes linear time."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Context, Decimal
from functools import cache, reduce
from typing import NamedTuple

MATH = Context(prec=60, traps=[])
"""Nothing traps: what overflows or divides by zero is not finite, and so no number."""

_SYMBOLS = {
    "pi": "π",
    "sqrt": "√",
    "infty": "∞",
    "pm": "±",
    "mp": "∓",
    "cup": "∪",
    "approx": "≈",
    "in": "∈",
    "times": "*",
    "cdot": "*",
    "div": "/",
    "le": "≤",
    "leq": "≤",
    "ge": "≥",
    "geq": "≥",
    "neq": "≠",
    "ne": "≠",
    "lt": "<",
    "gt": ">",
    "dfrac": "\\frac",
    "tfrac": "\\frac",
    "circ": "°",
    "degree": "°",
    "%": "%",
    **dict.fromkeys(("left", "right", "displaystyle", "!", "$", "(", ")", "[", "]"), ""),
    **dict.fromkeys(("quad", "qquad", ",", ";", ":", " "), " "),
    **dict.fromkeys(("Rightarrow", "implies", "rightarrow", "to", "therefore"), " so "),
    **dict.fromkeys(("mu", "Omega", "ldots", "dots", "checkmark"), " "),
}
_SPELLINGS = str.maketrans("−–⁄×·⋅÷٫٬", "--/***/.'", "€£¥₹₩")
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
# What comes before a "minus" that is a sign, and does not subtract.
_NO_OPERAND = r"^|[=≈:(] ?|\b(?:is|it's|was|be|equals|gets?|gives|of|to|at|about|ist|es|est) "
# The patterns here are compiled on first use, since a reply that ends in a whole number needs few of them.
# Each rewrite is tried only on a text that holds one of the characters before it.
_REWRITES: list[tuple[str, str, str | Callable[[re.Match[str]], str]]] = [
    ("<", r"<<[^<>]*+>>|</?(?:b|i|em|strong|(?:final_)?answer)>|</su[bp]>", ""),
    ("<", r"<sub>", "_"),
    ("<", r"<sup>", "^"),
    ("\\{", r"(?<=\d)(?:\{,\}|,\\! ?|\\,(?=\d{3}))", ","),
    ("\\", r"\\(?:text(?:rm|normal)?|mbox|mathrm) ?\{(?![\d.]|[ie]\})([^{}]*+)\}", r" \1"),
    ("\\", r"\\(?:text[a-z]{0,2}|math[a-z]{2}|boxed|operatorname) ?\{([^{}]*+)\}", r"\1"),
    ("\\", r"\\([A-Za-z]++|.)", lambda command: _SYMBOLS.get(command[1], command[0])),
    ("\\", r"\\frac ?(?:(\w)|\{([^{}]*+)\}) ?(\w)", r"\\frac{\1\2}{\3}"),
    ("\\", r"\\frac ?(\w) ?\{", r"\\frac{\1}{"),
    ("^", r"\^(?: ?(°)|\{(°| ?(?:st|nd|rd|th))\})", r"\1\2"),
    ("*", r"(?<=\d)\*\*(?=\d)", "^"),
    ("$*_`", r"(?<=-)\$ |[$`]|\*{2,}+|__|(?<![\w)}])[*_](?=\S)|(?<=\S)[*_](?![\w({\\]| [\d(])", ""),
    ("q", r"\bsqrt", "√"),
    ("p", r"(?<![A-Za-z])pi\b", "π"),
    (">", r"[-=]>", " so "),
    ("<>", r"([<>])=", lambda sign: "≤" if sign[1] == "<" else "≥"),
    (" ", r"  +", " "),
    ("nN", r"(?i)(?<![\w-])(?<!tested )negative (?=\.?\d|\\frac|[√π])", "-"),
    ("mMмМ", rf"(?i)({_NO_OPERAND})(?:minus|menos|moins|минус) (?=\.?\d|\\frac|[√π])", r"\1-"),
    # 12 500 and 150 000 are one number each, but 100 200 may well be two.
    (
        " ",
        r"(?=[1-9]\d{0,2} \d{3})(?<![\d.,])(?<!\d )(?:\d\d?|\d{3}(?=(?: \d{3}){0,5} 0))(?: \d{3}){1,6}(?! ?\d|/)",
        lambda groups: groups[0].replace(" ", "'"),
    ),
]

_POWERS = {
    **dict.fromkeys(("%", "percent", "per cent"), -2),
    **dict.fromkeys(("thousand", "tausend", "mil", "тыс"), 3),
    **dict.fromkeys(("lakh", "lakhs"), 5),
    **dict.fromkeys(
        ("million", "millions", "millionen", "millones", "millón", "milhões", "milioni", "млн"), 6
    ),
    **dict.fromkeys(("crore", "crores"), 7),
    **dict.fromkeys(("billion", "milliard", "milliards", "milliarden", "mil millones", "млрд"), 9),
    "trillion": 12,
}
MYRIADS = {
    character: power
    for characters, power in (("百백", 2), ("千천", 3), ("万萬만", 4), ("亿億억", 8), ("兆", 12))
    for character in characters
}
SCALE = "|".join(sorted(_POWERS, key=len, reverse=True))
_MYRIAD = rf"[{''.join(MYRIADS)}](?![克米瓦卡焦帕赫分字큼])"  # 千克 is a kilogram.

_FUNCTION = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)|log|ln|exp"
_UNIT = r"(?:[mgshl]|[A-Z]|x(?= (?:as|more|the|[a-z]+er)\b))(?![A-Za-z])"
_VARIABLE = r"(?![aAI] (?:-?\w))[A-Za-zα-ω](?![A-Za-zÀ-ɏ]|\d|['’][a-z])"
_BRACKETS = "(?!)"
for _ in range(5):  # Brackets that hold no words, to this depth.
    _BRACKETS = (
        rf"(?:\\?\{{|[(\[])(?:\\(?:begin|end)\{{\w++\}}|\\[A-Za-z]++|\\\\|{_FUNCTION}|[a-z]{{1,2}}(?![A-Za-z])|[A-Z](?![A-Za-z])"
        rf"|[^A-Za-z()\[\]{{}}\\\n\u0400-\u1fff\u3000-\ud7ff]|{_BRACKETS})++(?:\\?\}}|[)\]])"
    )
_DIGITS = rf"""
    (?:\d++\ (?=\d++/\d))?(?:\d++|(?<![\w.)])\.\d++)(?:[.,']\d++)*+(?:[eE][-+]?\d++)?
    (?:\ ?(?:{_MYRIAD})++(?:\ ?\d++(?:{_MYRIAD})++)*+\d*+|\ ?(?i:{SCALE})(?![a-z])|[kKMB]\b|°)?
"""
# An expression is matched a part at a time, which keeps the pattern small.
_PART = rf"""(?x)
    {_DIGITS} | [π∞] | √\ ? | \\begin\{{\w++\}}.*?(?:\\end\{{\w++\}}|$) | \\[A-Za-z]++\ ? | (?:{_FUNCTION})\ ?(?=[\d(_])
    | (?![mgshlA-Z]\^){_VARIABLE} | {_BRACKETS}
"""
_JOINT = (
    rf" ?(?:[-+±∓*^=≈<>≤≥≠∪∈]|/(?!{_UNIT})) ?(?:- ?)?|(?<=\d) ?x ?(?=\d)"
    rf"|[:_](?=[\d{{])|(?:(?<=_\d)|(?<=_\{{\d\}})) (?=\d)| (?=[π√\\])|(?!{_UNIT})"
)
_SIGN = r"(?<![A-Za-z\d)\]}%-])[-+±]|(?<=[=≈] )- "
# A word, with the digits that belong to it as a name or a unit. Those after a currency do not.
_WORD = (
    r"(?:USD|EUR|GBP|INR|CHF|JPY|CNY|RMB|[CA][AU]D|PHP|Php|R[sMp]|kr)(?=\d)"
    r"|[A-Za-zÀ-ɏ](?:[A-Za-zÀ-ɏ\d]|(?<=\d)\.\d|['’][a-z]|\([A-Z]++\)|[_^](?:-?\d++|\{-?\d++\}))*+"
    r"(?: (?!log|ln|sin|cos|tan)[a-z]{2,}+(?= ))*+ ?|(?s:.)"
)

_PLAIN = r"(?:\d{1,3}(?:,\d\d){0,8}(?:[,']\d{3})++|\d++)(?:\.\d++)?|\.\d++"
_NUMBER = rf"""(?xa)
    (?P<sign>[-+]?)\ ?
    (?:
        (?:(?P<units>\d++)\ ?)?\\frac\ ?\{{(?P<over>-?(?:{_PLAIN}))\}}\ ?\{{(?P<under>-?(?:{_PLAIN}))\}}
      | (?P<comma>\d++,(?:\d\d?|\d{{4,}})|0,\d++|\d{{1,3}}(?:[.']\d{{3}})++,\d++|[1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}})
      | (?:(?P<whole>\d++)\ )?(?P<top>{_PLAIN})\ ?/\ ?(?P<bottom>{_PLAIN})
      | (?P<plain>{_PLAIN})
        (?:
            (?:[eE]|\ ?[x*]\ ?10\^[{{(]?)(?P<exponent>[-+]?\d{{1,4}})[)}}]?
          | \^[{{(]?(?P<power>-?\d{{1,4}})[)}}]?
          | \ ?(?P<myriads>{_MYRIAD}(?:{_MYRIAD}|[\d ]){{0,40}})
        )?
    )
    (?:\ ?(?P<scale>(?i:{SCALE}))|(?P<letter>[kKMB])|\ ?°)?
"""


class Numeral(NamedTuple):
    """A number as read from a text."""

    value: Decimal
    scale: int = 0
    """The power of ten that follows it: -2 for a percentage, 6 for "million"."""

    def __str__(self) -> str:
        return f"{self.value:.30g}" + {0: "", -2: "%"}.get(self.scale, f"e{self.scale}")


def simplified(text: str) -> str:
    """The text with no markup or currency signs, and one spelling for each digit and symbol."""
    if not text.isascii():
        text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}", text)
        text = re.sub(r"(?<=\d)[’\u00a0\u2009\u202f](?=\d{3})", "'", text)
        text = re.sub(r"[^\0-\x7f]", _respelt, text)
    characters = set(text)
    for needed, pattern, replacement in _REWRITES:
        if not characters.isdisjoint(needed):
            text = re.sub(pattern, replacement, text)
    return text.strip()


def _respelt(match: re.Match[str]) -> str:
    character = match[0]
    if character.isdecimal():
        return str(int(character))
    if character in "，；：":  # They part clauses, never digits.
        return unicodedata.normalize("NFKC", character) + " "
    spelt = unicodedata.normalize("NFKC", character).translate(_SPELLINGS)
    if "/" in spelt and match.string[match.start() - 1 : match.start()].isdecimal() and len(spelt) > 1:
        return f" {spelt}"
    return f"_{spelt}" if "₀" <= character <= "₉" else spelt


@cache
def _scanners() -> list[Callable[[str, int], re.Match[str] | None]]:
    return [re.compile(pattern).match for pattern in (_SIGN, _PART, _JOINT, _WORD)]


def expressions(text: str) -> list[tuple[int, int]]:
    """Where each expression that holds a number starts and ends, in a simplified text."""
    sign_at, part_at, joint_at, word_at = _scanners()
    spans, position = [], 0
    while position < len(text):
        sign = sign_at(text, position)
        end, part = position, part_at(text, sign.end() if sign else position)
        while part:
            end = part.end()
            part = part_at(text, joint.end()) if (joint := joint_at(text, end)) else None
        if end > position and re.search(r"(?<![a-z]_)\d|[π∞]", text[position:end]):
            spans.append((position, end))
        elif end == position and (word := word_at(text, position)):
            end = word.end()
        position = end
    return spans


def numeral(expression: str) -> Numeral | None:
    """The value of an expression that is one plain number."""
    if expression.isdecimal():
        return Numeral(Decimal(expression))
    bare = re.fullmatch(r"(-?)[({\[]((?:[^(),]|,\d{3})*)[)}\]]", expression)
    if not (match := re.fullmatch(_NUMBER, bare[1] + bare[2].strip() if bare else expression)):
        return None
    value = _magnitude(match)
    if match["letter"] == "k":  # 2k is never 2, whether the k is a thousand or a variable.
        value = MATH.scaleb(value, 3)
    scale = _POWERS.get((match["scale"] or "").lower()) or {"K": 3, "M": 6, "B": 9}.get(match["letter"], 0)
    return (
        Numeral(value.copy_negate() if match["sign"] == "-" else value, scale) if value.is_finite() else None
    )


def _magnitude(match: re.Match[str]) -> Decimal:
    if plain := match["plain"]:
        if match["myriads"]:
            return _in_myriads(f"{_decimal(plain):f}{match['myriads']}")
        if match["power"]:
            return MATH.power(MATH.plus(_decimal(plain)), int(match["power"]))
        return _decimal(f"{plain}e{match['exponent']}" if match["exponent"] else plain)
    if match["comma"]:
        return _decimal(match["comma"].replace(".", "").replace(",", "."))
    whole = Decimal(match["whole"] or match["units"] or 0)
    divisor = MATH.plus(_decimal(match["bottom"] or match["under"]))
    return MATH.divide(MATH.fma(MATH.plus(whole), divisor, _decimal(match["top"] or match["over"])), divisor)


def _in_myriads(text: str) -> Decimal:
    """The value of a number such as 1億2千万, where a multiplier applies to all smaller ones before it."""
    terms: list[tuple[Decimal, int]] = []
    for digits, character in re.findall(r"(?=\S)([\d.]*)(\S?)", text):
        # A lone last digit counts in the next lower place: 1万5 is 15,000.
        power = MYRIADS.get(character, terms[-1][1] - 1 if terms and len(digits) == 1 else 0)
        value = Decimal(digits or 0)
        while terms and terms[-1][1] < power:
            value = MATH.add(value, terms.pop()[0])
        terms.append((MATH.scaleb(value, power), power))
    return reduce(MATH.add, [value for value, _ in terms])


def _decimal(digits: str) -> Decimal:
    return Decimal(digits.replace(",", "").replace("'", ""))


def spelling(expression: str) -> str:
    """An expression in a form that is the same however it is spaced, and whether or not it is LaTeX."""
    text = re.sub(r"(?<!\d) | (?!\d)|°|\\(?=[a-z]{2})(?!frac)|(?<![\d.,:])0+(?=\d)", "", expression)
    text = re.sub(r"(?<=[√^_])[({](-?[\d.]++|\w)[)}](?!\d)", r"\1", text)
    text = re.sub(r"(?<!\d)\\frac\{([^{}]*+)\}\{([^{}]*+)\}", _slashed, text)
    return re.sub(r"\*(?![\d.-])", "", re.sub(r"(?<=[√^])\{([^{}]*+)\}", r"(\1)", text))


def _slashed(fraction: re.Match[str]) -> str:
    top, bottom = fraction.groups()
    top = top if re.fullmatch(r"-?[\w.√^]+", top) else f"({top})"
    bottom = bottom if re.fullmatch(r"√?(?:[\d.]+|\w)", bottom) else f"({bottom})"
    is_followed = re.compile(r"[\w√(]").match(fraction.string, fraction.end())
    return f"({top}/{bottom})" if is_followed else f"{top}/{bottom}"
