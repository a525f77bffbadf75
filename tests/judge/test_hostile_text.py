"""A parser that took quadratic time would need many minutes for these, and so meet the test timeout."""

import pytest

from evalmill.errors import UsageError
from evalmill.judge.verdicts import Unreadable, read_verdict
from support.grading import grade

SIZE = 400_000


def repeated(unit):
    return unit * (SIZE // len(unit))


@pytest.mark.parametrize(
    "unit",
    [
        "1",
        "1,",
        "111,",
        "111 ",
        "1.",
        "1/",
        "1 ",
        "-",
        "9^",
        "\\frac{1",
        "m^2",
        " ",
        "½",
        "(",
        "(1 ",
        "1万",
        "<<",
        "\\boxed{",
        "\\begin{a}",
        "answer: 1 x ",
        "**1** ",
        "\nQ: ",
        "1, ",
        "*",
        "\\text{",
        "x=",
        "1. ",
        "1\n",
        "\nNote:\n",
        "\n\n?",
        ". If you ",
        "【1†",
        '{"answer":1}',
        "(if answer is ",
    ],
)
def test_numbers(unit):
    assert grade("number:tolerance=1", f"{repeated(unit)}7777", "5").status == "failed"


@pytest.mark.parametrize(
    "unit",
    [
        "answer: ",
        "C, ",
        " ",
        "\n",
        "(",
        "answer is C,",
        "C.\n",
        "<think>",
        ".",
        "**C** ",
        "(C) x ",
        "\\boxed{",
        "\nQ: ",
        "_",
        "<|end|> ",
        "C ",
        "- C. x\nD ✅\n",
        "> ",
    ],
)
def test_letters(unit):
    assert grade("choice", f"C{repeated(unit)}?", "B").status == "failed"


@pytest.mark.parametrize("unit", ["a", "a@", "a@b.-", "1", "1 ", "+1 (", "1 Aa "])
def test_personal_data(unit):
    assert grade("no_pii", repeated(unit)).status == "passed"


@pytest.mark.parametrize(
    "unit",
    [
        "{",
        '{"',
        '{"a":',
        "[",
        "[{",
        '{"a":1',
        "{ ",
        "```",
        "\\",
        "1",
        "</think>",
        '" //',
        '{"a":"",',
        "{'a':' ",
        '"}',
    ],
)
def test_json(unit):
    assert grade("json:embedded=true", f"x{repeated(unit)}").status == "failed"
    with pytest.raises(Unreadable):
        read_verdict(repeated(unit), "", 0.8)


@pytest.mark.parametrize("unit", ["score", "score:", "score: 1", "\\", " ", '"'])
def test_planted_verdicts(unit):
    graded = f'{{"score": 1}} score{repeated(unit)}'
    assert read_verdict('{"reasoning": "It is right.", "score": 1}', graded, 0.8) == (1, "It is right.")


@pytest.mark.parametrize("check", ["exact", "contains"])
def test_endless_accents(check):
    accents = "\u0316\u0301" * SIZE * 2
    assert grade(check, f"Rome{accents}", "Paris").status == "failed"
    assert grade("contains", f"cafe\u0301 {accents}", "caf\xe9").status == "passed"


@pytest.mark.parametrize(
    "pattern", ["a{100001}", "((a{999}){999}){999}", "(a{999}[(]){999}", "(" * 40 + "a" + ")+" * 40]
)
def test_a_pattern_that_would_fill_the_memory_is_refused(pattern):
    with pytest.raises(UsageError, match="once its repeats are written out"):
        grade(f"regex={pattern}", "a")


def test_ordinary_repeats_are_within_the_limit():
    uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    assert (
        grade(f"regex=({uuid} ){{20}}.{{0,9999999}}", "12345678-1234-1234-1234-123456789abc " * 20).score == 1
    )


def test_a_loose_verdict_with_endless_places_to_end():
    with pytest.raises(Unreadable):
        read_verdict("{'a': '" + repeated("'}") + '"', "", 0.8)
