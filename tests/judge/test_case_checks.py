"""A case's or a turn's own checks, rubric and expected value."""

import json
from pathlib import Path

import pytest

from evalmill import Eval, Task, UsageError
from evalmill.records import Expectation, Turn

TURNS = (Turn("8000 and then 4000?"), Turn("Half of 4000?"))


def stating(kind, value, turn=None):
    return Expectation(kind, {kind: value}, turn)


def row_of(expectations, answers=("Bonjour",), expected=None, **options):
    turns = TURNS if len(answers) > 1 else ()
    task = Task(TURNS[0].input, expected, turns=turns, expectations=tuple(expectations))
    (row,) = Eval([task], agent=lambda ctx: answers[ctx.turn], **options).run().to_arrow().to_pylist()
    return row


def scores_of(*args, **options):
    return {score["name"]: score["passed"] for score in row_of(*args, **options)["scores"]}


@pytest.fixture
def asked(provider):
    prompts = []
    provider(script=lambda request: prompts.append(request.prompt) or '{"reasoning": "Mine.", "score": 0}')
    return prompts


@pytest.mark.parametrize(
    ("spec", "scores"),
    [
        ({"contains": "biblioteca"}, {"contains": False}),
        ("contains=bonjour", {"contains": True}),
        ("regex:value=^B,name=starts", {"starts": True}),
        ({"json": {"schema": json.dumps({"type": "object"})}}, {"json": False}),
        ("no_pii", {"no_pii": True}),
    ],
)
def test_a_case_states_checks_as_a_config_does_and_they_join_the_runs(spec, scores):
    assert scores_of([stating("spec", spec)]) == scores
    assert scores_of([stating("spec", spec)], check="not_contains=Hola") == {"not_contains": True} | scores


def test_the_default_judge_compares_only_what_a_cases_own_checks_do_not(asked):
    assert scores_of([stating("spec", "exact")], expected="Hola") == {"exact": False}
    scores = scores_of([stating("spec", "no_pii")], expected="Hola", judge_model="openai/j")
    assert (scores, len(asked)) == ({"no_pii": True, "judge": False}, 1)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("planted:check", "cannot name code"),
        ("planted.py:check", "cannot name code"),
        ({"planted:check": None}, "no check"),
        (["exact"], "no built-in check"),
        (None, "no built-in check"),
        ("judge=@secret.txt", "cannot read the file"),
        ({"behavior": {"description": "@secret.txt"}}, "cannot read the file"),
        ({"json": "@secret.txt"}, "cannot read the file"),
        ({"judge": {"model": {"model": "openai/x", "api_key_env": "HOME"}}}, "only name its judge"),
        ({"judge": {"model": [{"model": "openai/x"}]}}, "only name its judge"),
        ('judge:model={"model":"openai/x"}', "only name its judge"),
        ("exact", "needs an expected value"),
    ],
)
def test_a_case_is_data(spec, words):
    Path("planted.py").write_text("open('ran', 'w')\ndef check(output): return True")
    Path("secret.txt").write_text("{}")
    with pytest.raises(UsageError, match=words):
        row_of([stating("spec", spec)], judge_model="openai/j")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["judge"]),
        ({"rubric": "The run's."}, ["judge"]),
        ({"check": "quality", "rubric": "The run's."}, ["quality"]),
        ({"check": "exact"}, ["exact", "judge"]),
        ({"check": "quality=Its own."}, ["quality", "judge"]),
    ],
)
def test_a_cases_rubric_always_reaches_a_judge(asked, options, names):
    scores = scores_of([stating("rubric", "@Spanish")], expected="Bonjour", judge_model="openai/j", **options)
    assert [*scores] == names
    assert sum("@Spanish" in prompt for prompt in asked) == 1 and "The run's." not in str(asked)


def test_a_turns_rubric_is_put_to_that_turns_answer(asked):
    scores = scores_of([stating("rubric", "Adds up.", 0)], ["First", "Second"], judge_model="openai/j")
    (prompt,) = asked
    assert scores == {"turn1.judge": False}
    assert "Adds up." in prompt and "First" in prompt and "Second" not in prompt


def same(output, expected):
    return output == expected


@pytest.mark.parametrize(("check", "name"), [("number", "number"), ("contains", "contains"), (same, "same")])
def test_the_runs_checks_compare_each_turn_with_its_own_expected_value(check, name):
    stated = [stating("expected", "12000", 0), stating("expected", "2000", 1)]
    scores = scores_of(stated, ["12000", "12000"], checks=[check, "no_pii"])
    assert scores == {"no_pii": True, f"turn1.{name}": True, f"turn2.{name}": False}


def test_the_default_judge_compares_a_turn_unless_it_matches_exactly(asked):
    stated = [stating("expected", ["12k", "12000"], 0), stating("expected", "two thousand", 1)]
    scores = scores_of(stated, ["12000", "9"], judge_model="openai/j")
    (prompt,) = asked
    assert scores == {"turn1.judge": True, "turn2.judge": False}
    assert "two thousand" in prompt and "12k" not in prompt


def test_a_compared_turn_goes_through_the_extract_pattern():
    scores = scores_of(
        [stating("expected", "7", 0)], ["So: 7", "So: 9"], "9", check="exact", extract=r": (\d)"
    )
    assert scores == {"exact": True, "turn1.exact": True}


def test_an_earlier_turn_is_never_compared_with_the_last_turns_expected_value():
    with pytest.raises(UsageError, match="needs an expected value"):
        row_of([stating("spec", "exact", 0)], ["9", "9"], "9", check="exact")
