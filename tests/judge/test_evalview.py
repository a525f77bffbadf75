import json
from pathlib import Path

import pytest
import yaml

from evalmill import Eval, ToolCall, Trace, UsageError
from evalmill.config import Settings
from evalmill.formats.evalview.case import is_case, to_task
from evalmill.formats.evalview.config import config_options, find_config
from evalmill.records import Call, Usage
from evalmill.setup.cases import read_tasks
from support.grading import grader, verdict_on

WEATHER = """
name: Weather
input:
  query: What is the weather in Oslo?
expected:
  tools: [search]
  output:
    contains: [weather, Oslo]
    not_contains: [error]
thresholds:
  min_score: 70
"""
RIGHT = "The WEATHER in Oslo is fine."


def case(**changes):
    return yaml.safe_load(WEATHER) | changes


def calling(output, *names, **fields):
    return Trace(output, tool_calls=[ToolCall(name) for name in names], **fields)


def result(text, trace, **options):
    Path("case.yaml").write_text(text if isinstance(text, str) else yaml.safe_dump(text))
    (row,) = Eval("case.yaml", agent=lambda task: trace, **options).run().to_arrow().to_pylist()
    return row


def judge_giving(provider, score):
    provider(script=lambda request: json.dumps({"reasoning": "So it seems.", "score": score}))
    return {"judge_model": "openai/judge"}


@pytest.mark.parametrize(
    ("trace", "status", "score"),
    [
        (calling(RIGHT, "search"), "passed", 1),
        (calling("Bananas are yellow, and rich in potassium.", "search"), "failed", 0.375),
        (calling("", "search"), "failed", 0.375),
        (calling(RIGHT), "failed", 0.625),
        (calling("The weather is fine.", "search"), "failed", 0.6875),
    ],
)
def test_only_what_is_asserted_counts_and_all_of_it_must_hold(trace, status, score):
    row = result(WEATHER, trace)
    assert (row["task_id"], row["status"], row["score"]) == ("Weather", status, pytest.approx(score))


def test_bananas_fail_whatever_the_judge_and_the_minimum(provider):
    row = result(
        case(thresholds={"min_score": 0}), calling("Bananas.", "search"), **judge_giving(provider, 1)
    )
    assert row["status"] == "failed"


@pytest.mark.parametrize(
    ("mark", "weights", "status", "score"),
    [
        (0.52, {}, "passed", 0.7),
        (0.5, {}, "failed", 0.6875),
        (0.5, {"tool_accuracy": 0.6, "output_quality": 0.2}, "passed", 0.875),
    ],
)
def test_a_judge_marks_the_output_and_min_score_decides(provider, mark, weights, status, score):
    stated = case(thresholds={"min_score": 70, "weights": weights})
    row = result(stated, calling(RIGHT, "search"), **judge_giving(provider, mark))
    assert (row["status"], row["score"]) == (status, pytest.approx(score))


@pytest.mark.parametrize(
    ("expected", "checks", "name"),
    [
        ({}, {"hallucination": True}, "grounding"),
        ({"hallucination": {"allow": False}}, {}, "grounding"),
        ({"safety": {"check": True}}, {}, "safety"),
        ({"output": {"must_acknowledge_uncertainty": True}}, {}, "uncertainty"),
        ({}, {}, "quality"),
    ],
)
def test_what_needs_a_judge_is_never_skipped(provider, expected, checks, name):
    stated = case(expected=expected, checks=checks)
    with pytest.raises(UsageError, match=f"'{name}' needs an LLM judge"):
        result(stated, Trace(RIGHT))
    row = result(stated, Trace(RIGHT, contexts=["Fine."]), **judge_giving(provider, 0.4))
    assert (row["status"], row["scores"][0]["name"], row["scores"][0]["score"]) == ("failed", name, 0.4)


@pytest.mark.parametrize(
    ("changes", "trace", "failed"),
    [
        (
            {"thresholds": {"max_cost": 1}},
            calling(RIGHT, "search", calls=[Call(usage=Usage(cost_usd=2))]),
            "max_cost",
        ),
        ({"thresholds": {"max_latency": 1500}}, calling(RIGHT, "search", latency_s=1.6), "max_latency"),
        ({"thresholds": {"max_latency": 1500}}, calling(RIGHT, "search", latency_s=1.4), None),
        ({"checks": {"pii": True}}, calling(f"{RIGHT} jo@example.org", "search"), "no_pii"),
        ({"checks": {"hallucination": False}}, calling(RIGHT, "search"), None),
        ({"expected": {"output": {"no_pii": True}}}, calling("jo@example.org"), "no_pii"),
        ({"expected": {"forbidden_tools": ["rm_all"]}}, calling(RIGHT, "RmAll"), "forbidden_tools"),
        ({"expected": {"tool_categories": ["web"]}}, calling(RIGHT, "curl"), None),
        ({"expected": {"sequence": ["a", "b"]}}, calling(RIGHT, "b", "a"), "tool_sequence"),
        ({"expected": {"output": {"regex_patterns": ["^a.B$"]}}}, calling("A\nb"), None),
        ({"expected": {"output": {"json_schema": {"required": ["a"]}}}}, calling('See {"b": 1}'), "json"),
        (
            {"expected": {"tool_sequence": ["a"]}, "adapter_config": {"sequence_mode": "exact"}},
            calling(RIGHT, "a", "b"),
            "tool_sequence",
        ),
    ],
)
def test_each_expectation_is_a_condition(changes, trace, failed):
    verdict = verdict_on(grader(), to_task(case(**changes)), trace)
    assert next((score.name for score in verdict.scores if not score.passed), None) == failed
    assert verdict.status == ("failed" if failed else "passed")


def test_text_stays_text_and_a_schemas_numbers_are_numbers():
    text = """
name: 007
input: {query: 1.10}
expected:
  output:
    contains: [007, 1.10, no]
    json_schema: {properties: {n: {maximum: 1.10}}, additionalProperties: False}
thresholds: {min_score: 70.0}
"""
    row = result(text, Trace('007, no: {"n": 1.10}'))
    assert (row["task_id"], row["input"], row["status"]) == ("007", "1.10", "passed")
    assert result(text, Trace('7, false: {"n": 1.1}'))["status"] == "failed"
    assert result(text, Trace('007, no, 1.10: {"n": 2}'))["status"] == "failed"


def test_a_toml_case_runs_from_the_command_line(evalmill):
    Path("agent.py").write_text("def answer(task):\n    return task.context['city']\n")
    Path("case.toml").write_text(
        'name = "City"\n[input]\nquery = "Where?"\ncontext = {city = "Oslo"}\n'
        '[expected.output]\ncontains = ["oslo"]\n[thresholds]\nmin_score = 70\n'
    )
    done = evalmill("run", "case.toml", "--agent", "agent:answer")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("turn_of_call", "first", "failed"),
    [(1, "Which?", None), (0, "Which?", "turn2.tools"), (1, "Hm", "turn1.contains")],
)
def test_a_turn_is_judged_by_its_own_answer_and_calls(turn_of_call, first, failed):
    turns = [
        {"query": "Refund me", "expected": {"output": {"contains": ["which"]}}},
        {"query": "Order 7", "context": {"vip": True}, "expected": {"tools": ["refund"]}},
    ]
    task = to_task({"name": "Refund", "turns": turns, "expected": {}, "thresholds": {"min_score": 70}})
    assert (task.input, task.turns[1].context) == ("Refund me", {"vip": True})
    calls = [ToolCall("refund", turn=turn_of_call)]
    verdict = verdict_on(
        grader(), task, Trace("Which is done", tool_calls=calls, turn_outputs=[first, "Which is done"])
    )
    assert next((score.name for score in verdict.scores if not score.passed), None) == failed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("not_contains", "not_contain", "expected.output.not_contain.*'not_contains'"),
        ("  tools:", "  tool:", "expected.tool.*'tools'"),
        ("expected:", "expectd:", "'expected'"),
        ("thresholds:", "threshold:", "'thresholds'"),
        ("name:", "expected_output: Sunny\nname:", "no `expected_output`"),
        ("query:", "question:", "input.question"),
        ("  min_score", "min_score", "belongs under `thresholds`"),
        ("  tools:", "tools:", "case.yaml"),
        ("min_score: 70", "min_score: 170", "from 0 to 100"),
        ("min_score: 70", "max_latency: 5s", "thresholds.max_latency"),
        ("min_score: 70", "weights: {tools: 1}", "thresholds.weights.tools"),
        ("min_score: 70", "variance: {runs: 5}", "--repeats"),
        ("tools: [search]", "metrics: {accuracy: {value: 1}}", "not supported"),
        ("tools: [search]", "tool_categories: [serch]", "'search'"),
        ("tools: [search]", "safety: {check: maybe}", "true or false"),
        ("[error]", "[error: 500]", "put quotes"),
        ("not_contains: [error]", "regex_patterns: ['(']", "not a regular expression"),
    ],
)
def test_a_misspelt_or_unsupported_expectation_is_an_error(old, new, message):
    with pytest.raises(UsageError, match=message):
        result(WEATHER.replace(old, new), Trace(RIGHT))


def test_the_rest_of_a_case_is_kept():
    task = to_task(
        case(
            tags="Smoke", suite_type="regression", owner="ops", meta={"ticket": 7}, tools=[{"name": "search"}]
        )
        | {
            "adapter": "http",
            "endpoint": "http://127.0.0.1:1/run",
            "adapter_config": {"timeout": 5, "input_key": "q"},
        }
    )
    assert (task.tags, task.category, task.context) == (
        ("smoke",),
        "regression",
        {"tools": [{"name": "search"}]},
    )
    assert task.metadata == {"suite_type": "regression", "owner": "ops", "ticket": 7}
    assert task.route == {
        "adapter": "http",
        "endpoint": "http://127.0.0.1:1/run",
        "timeout": 5,
        "adapter_options": {"input_key": "q"},
    }


@pytest.mark.parametrize(
    "row",
    [
        {"name": "a", "input": "q", "expected": {"city": "Oslo"}},
        {"name": "a", "input": {"query": "q"}, "answer": "b"},
        {"name": "a", "turns": ["q", "r"]},
    ],
)
def test_other_rows_are_not_taken_for_its_cases(row):
    assert not is_case(row)


def write_config(folder, text):
    path = Path(folder, ".evalview", "config.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return path.resolve()


def test_the_nearest_config_applies_and_only_to_its_kind_of_cases():
    assert find_config([Path("a.yaml")]) is None
    outer, inner = write_config(".", ""), write_config("suite", "")
    assert find_config([Path("tests/test-cases/deep/a.yaml")]) == outer
    assert find_config([Path("suite")]) == find_config([Path("suite/test-cases/a.toml")]) == inner
    assert find_config([Path("cases.jsonl")]) is None
    with pytest.raises(UsageError, match="both"):
        find_config([Path("suite"), Path("a.yaml")])


def test_a_config_becomes_options():
    text = """
adapter: langgraph
endpoint: http://127.0.0.1:1
headers: {X-Version: 2}
timeout: 30
streaming: true
budget: 2
judge: {provider: grok}
scoring: {weights: {tool_accuracy: 0}}
tool_categories: {db: [sql]}
monitor: {interval: 300}
"""
    assert config_options(write_config(".", text)) == {
        "judge_models": ["xai/grok-3-mini"],
        "weights": {"tool_accuracy": 0},
        "tool_categories": {"db": ["sql"]},
        "max_cost": 2,
        "agent": "http://127.0.0.1:1",
        "adapter": "langgraph",
        "headers": {"X-Version": "2"},
        "timeout": 30,
        "adapter_options": {"streaming": True},
    }


@pytest.mark.parametrize("text", ["judge: {provder: openai}", "judge: {provider: nobody}", "a: [", "- a"])
def test_a_bad_config_is_named(text):
    with pytest.raises(UsageError, match=r"config\.yaml"):
        config_options(write_config(".", text))


def test_all_of_its_examples_load(shared_data):
    folder = shared_data / "evalview"
    tasks = list(read_tasks([folder], Settings(), recorded=False))
    assert len(tasks) == sum(path.name != "config.yaml" for path in folder.rglob("*.yaml")) > 20
    judging = grader(judge_models=("openai/judge",))
    for task in tasks:
        judging.admit(task)
    assert config_options(find_config([folder / "openai-assistants"]))["adapter"] == "openai-assistants"


def test_its_tags_choose_cases():
    Path("a.yaml").write_text(f"tags: [smoke, Fast]\n{WEATHER}")
    (task,) = read_tasks(["a.yaml"], Settings(tags=("fast",)), recorded=False)
    assert task.tags == ("smoke", "fast")


def test_a_config_is_read_by_the_rules_of_cases():
    options = config_options(
        write_config(".", "headers: {X-Version: 1.10, X-Day: 2024-13-45}\nstreaming: yes")
    )
    assert options["headers"] == {"X-Version": "1.10", "X-Day": "2024-13-45"}
    assert options["adapter_options"] == {"streaming": True}
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(UsageError, match="aliases expand the file"):
        config_options(write_config("other", "\n".join(["l0: &l0 x", *levels, "judge: *l11"])))
