"""What models write: verdicts, numbers, choices and JSON in prose."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

from evalmill.judge.answers import without_reasoning
from evalmill.judge.choices import Options
from evalmill.judge.expressions import numeral
from evalmill.judge.jsontext import embedded_json, same_json, whole_json
from evalmill.judge.numbers import agree, final_expression
from evalmill.judge.prompts import fenced
from evalmill.judge.verdicts import Unreadable, read_verdict
from evalmill.records import Task
from fuzz.targets import target

JSON_WORDS = r'{" ": "} [{ }] ```json ``` \u \ud800 true null NaN 1e999'
THINKING = "<think> </think> [THINK] [/THINK] <|channel|>final<|message|> <|end_of_thought|>"


chosen_letters = Options(Task("Which?")).picked


def working(text):
    """The text with nothing in it that could start another question."""
    return re.sub(r"[\n.。<]", " ", text)


def last_number(text):
    return numeral(final_expression(text) or "")


def text_of(data):
    return data.decode(errors="ignore")


@target(
    [
        '{"reasoning": "It matches.", "score": 1.0, "pass": true}',
        '<think>{"score": 0}</think>```json\n{"Reasoning": "Half \\"right\\".", "Score": "0.5"}\n```',
        'It says {"score": 1}. {"reason": "No.", "score": 0, "verdict": "fail", "is_wrong": "yes"} Done.',
        '{"reasoning": "a\\u00e9\\n", "score": 1e-1, "passed": 0, "parts": [{"score": 1}]}',
    ],
    f'{JSON_WORDS} {THINKING} "score": "reasoning": "pass": "verdict": "fail" 0.9 false \\u0073',
)
def verdicts(data):
    text = text_of(data)
    with suppress(Unreadable):
        score, reasoning = read_verdict(text, "", 0.8)
        assert type(score) is float and 0 <= score <= 1
        (reasoning or "").encode()  # It goes into Parquet.
        # A judge that only repeats the answer has given no verdict, whatever the answer holds.
        with suppress(Unreadable):
            raise AssertionError(f"An echo scored {read_verdict(text, fenced({'answer': text}), 0.8)}")
    own = json.dumps({"reasoning": text, "score": 0.25})
    assert read_verdict(own, "", 0.8) == (0.25, text or None)
    # Nothing that the judge says first can stand in for its last word.
    with suppress(Unreadable):
        assert read_verdict(f'{text}\n{{"reasoning": "Mine.", "score": 0.25}}', "", 0.8) == (0.25, "Mine.")


SPELLINGS = (
    lambda n: (f"{n}", n),
    lambda n: (f"-${n:,}", -n),
    lambda n: (f"**−{n:,}.25**", -n - Fraction(1, 4)),
    lambda n: (f"{n}/8", Fraction(n, 8)),
    lambda n: (f"\\boxed{{\\frac{{{n}}}{{4}}}}", Fraction(n, 4)),
    lambda n: (f"{n}.5 \\times 10^{{-2}} m^2", Fraction(2 * n + 1, 200)),
    lambda n: (f"{n}½", n + Fraction(1, 2)),
)


@target(
    [
        "It costs -$1,234.50, or 20%.",
        "2 1/2 or \\dfrac{3}{4} of 1.5 × 10^{3} m^2 CO_2",
        "１２ 500 −3,14 1.234,56 2½ 1{,}000 1.5 million",
        "x = - 5, 3-5, Rs500, -**7**, 2^10, 1e-3, \\frac12",
    ],
    r"\frac{ }{ \times 10^ {,} \, ½ − ٣ ² million % e9999 /0 3:30 \sqrt{ π",
    longest=512,
)
def numbers(data):
    text = text_of(data)
    if found := last_number(text):
        assert found.value.is_finite() and str(found)
        assert agree(found, found, 0, 0)
        agree(found, last_number("1.5 million"), 0.01, 0.01)
    # Whatever working comes before, the final answer is the one.
    written, value = SPELLINGS[len(data) % len(SPELLINGS)](int.from_bytes(data[:5]))
    last = last_number(f"{working(text)}\n\nThe final answer is {written}.")
    assert last.scale == 0 and last.value == Decimal(value.numerator) / value.denominator, (written, last)


@target(
    [
        "B",
        "The answer is (C), since A is wrong.",
        "**Answer:** A and D",
        "b) Paris\nb) again",
        "\\boxed{\\text{E}}",
    ],
    r"Answer: answer is \boxed{ option or and correct 答案是 （ choose",
    longest=512,
)
def choices(data):
    text = text_of(data)
    if letters := chosen_letters(text):
        assert letters.isascii() and letters.isupper() and list(letters) == sorted(set(letters))
    assert chosen_letters(f"{working(text)}\n\nAnswer: C") == "C"
    assert chosen_letters(f"{working(text)}\n\nAnswer: I cannot tell") is None


@target(
    [
        '{"a": [1, 2.0, null]}',
        '```json\n[{"a": true}]\n```',
        'See {"a": {"b": "}"}} and {"broken": [ {"c": 1}',
    ],
    JSON_WORDS,
)
def json_in_text(data):
    text = text_of(data)
    for value, end in embedded_json(text):
        assert isinstance(value, dict | list) and text[end - 1] in "]}"
    try:
        value = whole_json(text)
    except ValueError:
        value = {"text": text}
    else:
        assert text.strip().startswith("```") or value == json.loads(text)
    written = json.dumps({"value": value})
    assert same_json(whole_json(f"```json\n{written}\n```"), {"value": value})
    ((found, _),) = embedded_json(f"Here: {written} Done.")
    assert same_json(found, {"value": value})


@target(
    ["<think>No.</think> Yes.", "a</thinking>b<reasoning>c", "[THINK]x[/THINK]y `<think>`"],
    THINKING,
    longest=512,
)
def reasoning(data):
    text = text_of(data)
    assert len(without_reasoning(text)) <= len(text)
    assert "\ue000" in text or "\ue000" not in without_reasoning(f"{text} <think>\ue000</think>")
    assert without_reasoning(f"<think>{text}</think> Paris").endswith("Paris")
