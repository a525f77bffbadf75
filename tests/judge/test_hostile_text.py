"""A parser that took quadratic time would need many minutes for these, and so meet the test timeout."""

import pytest

from evalmill.judge.verdicts import Unreadable, read_verdict
from support.grading import grade

SIZE = 400_000


def repeated(unit):
    return unit * (SIZE // len(unit))


@pytest.mark.parametrize(
    "unit", ["1", "1,", "111,", "111 ", "1.", "1/", "1 ", "-", "9^", "\\frac{1", "m^2", " ", "½"]
)
def test_numbers(unit):
    assert grade("number:tolerance=1", f"{repeated(unit)}7777", "5").status == "failed"


@pytest.mark.parametrize("unit", ["answer: ", "C, ", " ", "\n", "(", "answer is C,", "C.\n", "<think>", "."])
def test_letters(unit):
    assert grade("choice", f"C{repeated(unit)}?", "B").status == "failed"


@pytest.mark.parametrize("unit", ["a", "a@", "a@b.-", "1", "1 ", "+1 (", "1 Aa "])
def test_personal_data(unit):
    assert grade("no_pii", repeated(unit)).status == "passed"


@pytest.mark.parametrize(
    "unit", ["{", '{"', '{"a":', "[", "[{", '{"a":1', "{ ", "```", "\\", "1", "</think>"]
)
def test_json(unit):
    assert grade("json:embedded=true", f"x{repeated(unit)}").status == "failed"
    with pytest.raises(Unreadable):
        read_verdict(repeated(unit), "", 0.8)


@pytest.mark.parametrize("unit", ["score", "score:", "score: 1", "\\", " ", '"'])
def test_planted_verdicts(unit):
    graded = f'{{"score": 1}} score{repeated(unit)}'
    assert read_verdict('{"reasoning": "It is right.", "score": 1}', graded, 0.8) == (1, "It is right.")
