import pytest

from evalmill import ToolCall, Trace, judge
from evalmill.records import Call, Usage
from support.grading import grade, outcome


def calling(names):
    return Trace("", tool_calls=[ToolCall(name) for name in names.split()])


@pytest.mark.parametrize(
    ("check", "called", "score"),
    [
        ("tools=a,b", "b x a", 1),
        ("tools=a,b", "a a B", 0.5),
        ("tools:names=a,categories=search,web", "a grep", 2 / 3),
        ("forbidden_tools=delete_user", "Delete-User", 0),
        ("forbidden_tools=delete_user", "get_user", 1),
        ("tool_sequence=a,b", "x a x b", 1),
        ("tool_sequence=a,b", "b a", 0.5),
        ("tool_sequence=a,a", "a", 0.5),
        ("tool_sequence:names=a,b,mode=exact", "a b", 1),
        ("tool_sequence:names=a,b,mode=exact", "a b b", 2 / 3),
        ("tool_sequence:names=a,a,b,mode=unordered", "b a a", 1),
        ("tool_sequence:names=a,a,b,mode=unordered", "b b a", 2 / 3),
        (judge.tool_sequence([], mode="exact"), "", 1),
        (judge.tool_sequence([], mode="exact"), "a", 0),
    ],
)
def test_tools(check, called, score):
    verdict = grade(check, calling(called))
    assert (verdict.score, verdict.status) == (pytest.approx(score), "passed" if score == 1 else "failed")


def test_categories_can_be_defined():
    assert outcome("tools:categories=db", calling("sql"), tool_categories={"db": ["sql"]}) == "passed"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ({"city": "Oslo", "days": 1, "unit": "C"}, "passed"),
        ('{"city": "Oslo", "days": 1.0}', "passed"),
        ({"city": "Oslo", "days": True}, "failed"),
        ({"city": "Oslo"}, "failed"),
        ("{broken", "failed"),
    ],
)
def test_arguments(arguments, status):
    trace = Trace("", tool_calls=[ToolCall("weather", {"days": 1}), ToolCall("weather", arguments)])
    assert outcome('tool_call:tool=weather,arguments={"city": "Oslo", "days": 1}', trace) == status


@pytest.mark.parametrize(
    ("costs", "status"),
    [([0.1, 0.2], "passed"), ([0.31], "failed"), ([0.1, None], "no_evidence"), ([], "no_evidence")],
)
def test_an_unknown_cost_is_not_within_a_limit(costs, status):
    trace = Trace("Done", calls=[Call(usage=Usage(cost_usd=cost)) for cost in costs])
    assert outcome("max_cost=0.3", trace) == status


@pytest.mark.parametrize(("latency_s", "status"), [(2, "passed"), (2.1, "failed"), (None, "no_evidence")])
def test_latency(latency_s, status):
    assert outcome("max_latency=2", Trace("Done", latency_s=latency_s)) == status
