"""Checks that cases and turns state, and what recorded rows hold beside their output."""

import pandas as pd
import pytest

from evalmill import Eval
from evalmill.errors import UsageError
from evalmill.records import Expectation
from support.cases import read, save, write

RECORDED = {"agent": "recorded", "recorded": True}


def statuses(cases, **options):
    Eval(cases, **{"agent": "recorded"} | options).run("run")
    return pd.read_parquet("run/results").sort_values("task_id").status.tolist()


@pytest.mark.parametrize("key", ["checks", "check", "assert", "Assertions"])
@pytest.mark.parametrize(
    "stated",
    [
        "contains=hola",
        "contains: hola",
        {"contains": "hola"},
        [{"regex": "."}, "contains=hola"],
        [{"type": "icontains", "value": "HOLA"}],
    ],
)
def test_a_case_is_held_to_its_own_checks(key, stated):
    rows = [
        {"id": n, "input": "Greet.", key: stated, "output": said}
        for n, said in enumerate(["hola", "Bonjour"])
    ]
    assert statuses(rows) == ["passed", "failed"]


def test_a_text_to_look_for_keeps_its_spelling():
    text = "- {id: a, input: q, output: '1.10 007', checks: [contains: [1.10, 007], not_contains: no]}\n"
    assert statuses(
        save("a.yaml", text + "- {id: b, input: q, output: '1.1 7', check: {contains: 007}}")
    ) == ["passed", "failed"]


def test_rubrics_and_turns():
    turns = [
        {"input": "a", "expected": 1, "rubric": "Is kind."},
        {"input": "b", "checks": "json", "expected": "2"},
    ]
    (task,) = read([{"turns": turns, "rubric": ["Is short.", "Is true."]}])
    assert task.expected == "2"
    assert task.expectations == (
        Expectation("rubric", {"rubric": "Is short.\nIs true."}),
        Expectation("rubric", {"rubric": "Is kind."}, 0),
        Expectation("spec", {"spec": "json"}, 1),
        Expectation("expected", {"expected": "1"}, 0),
    )


def test_a_field_can_be_kept_from_its_role():
    (task,) = read([{"input": "a", "rubric": "x", "check": "ok"}], fields={"metadata": "rubric, check"})
    assert (task.expectations, task.metadata) == ((), {"rubric": "x", "check": "ok"})


@pytest.mark.parametrize(
    ("assertion", "right", "wrong"),
    [
        ("30", "30", "300"),
        ("Note: 30", "Note: 30", "30"),
        ("http://a.test", "http://a.test", "a"),
        ("equals: 30", "30", "x 30"),
        ("contains: Hola", "¡Hola!", "hola"),
        ("icontains: hola", "¡Hola!", "Bonjour"),
        ("not-icontains:sorry", "Yes", "Sorry"),
        ("contains-all: a, b", "b a", "a"),
        ("icontains-any: x+, y", "X+", "xx"),
        ("starts-with: Hi", "Hi you", "Oh Hi"),
        (r"regex: ^\d+$", "12", "a1"),
        ("is-json", "[1]", "one"),
        ("contains-json", 'So {"a": 1}', "none"),
    ],
)
def test_promptfoos_assertions(assertion, right, wrong):
    rows = [
        {"id": n, "text": "q", "__expected1": "", "__expected2": assertion, "output": it}
        for n, it in enumerate([right, wrong])
    ]
    assert statuses(write("a.csv", rows)) == ["passed", "failed"]


@pytest.mark.parametrize(
    "assertion",
    ["similar(0.8):hi", "javascript: true", "file://a.py", "is-sql", "contains: {{name}}", "cost" + ": x"],
)
def test_an_assertion_with_no_check_is_refused(assertion):
    with pytest.raises(UsageError, match=r"a\.csv, line 2: .*assertion"):
        read(write("a.csv", [{"question": "q", "__expected": assertion}]))


def test_an_assertion_is_not_taken_for_an_expected_value():
    with pytest.raises(UsageError, match="one of promptfoo's assertions"):
        read(
            write("a.csv", [{"question": "q", "__expected": "equals: 1"}]), fields={"expected": "__expected"}
        )


def test_each_of_promptfoos_variables_is_part_of_the_prompt():
    rows = [
        {
            "vars": {"language": "French", "input": "Hello"},
            "assert": [{"type": "llm-rubric", "value": "Is French."}],
        }
    ]
    with pytest.raises(UsageError, match="'language' would not be sent"):
        read(rows, models=("openai/m",))
    (task,) = read(rows, models=("openai/m",), template="In {{language}}: {{input}}")
    assert (task.input, task.expectations) == (
        "In French: Hello",
        (Expectation("rubric", {"rubric": "Is French."}),),
    )


CALL = {"id": "c", "type": "function", "function": {"name": "delete_db", "arguments": "{}"}}
TRANSCRIPT = [
    {"role": "user", "content": "Tidy up."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "ok"},
    {"role": "assistant", "content": "Done."},
]


@pytest.mark.parametrize("extra", [{}, {"output": "Done."}, {"input": "Tidy up."}])
def test_a_transcript_is_recorded_whole(extra):
    for source in ([{"messages": TRANSCRIPT} | extra], write("a.csv", [{"messages": TRANSCRIPT} | extra])):
        (task,) = read(source, **RECORDED)
        assert (task.messages, task.output, task.expected) == (TRANSCRIPT[:1], "Done.", None)
        assert task.recorded == {"messages": TRANSCRIPT}


def test_a_question_alone_is_no_transcript():
    assert read([{"messages": TRANSCRIPT[:1], "output": "a"}], **RECORDED)[0].recorded == {}
    with pytest.raises(UsageError, match="no output among"):
        read([{"messages": TRANSCRIPT[:1]}], **RECORDED)


@pytest.mark.parametrize(
    ("row", "recorded"),
    [
        ({"tool_calls": [CALL]}, {"tool_calls": [CALL]}),
        ({"tool_calls": None}, {"tool_calls": []}),
        ({"tool_calls": 3}, {}),
        ({"tools_called": "a, b"}, {"tool_calls": [{"name": "a"}, {"name": "b"}]}),
        ({"tools_called": None}, {}),
        ({"usage": {"prompt_tokens": 3}, "cost": "$0.25"}, {"usage": {"prompt_tokens": 3}, "cost_usd": 0.25}),
        ({"input_tokens": 3, "cost_usd": 1e-05}, {"usage": {"input_tokens": 3}, "cost_usd": 1e-05}),
        ({"cost": "3 eur", "latency": 1200}, {}),
        ({"Latency MS": 1500}, {"latency_s": 1.5}),
        ({"latency_s": 2}, {"latency_s": 2}),
        ({"latency": "250 ms"}, {"latency_s": 0.25}),
    ],
)
def test_what_is_recorded_beside_the_output(row, recorded):
    rows = [{"input": "q", "output": "a"} | row]
    for source in (rows, write("a.csv", rows)):
        (task,) = read(source, **RECORDED)
        assert (task.recorded, task.metadata.keys()) == (recorded, row.keys())


def test_a_named_latency_is_in_seconds():
    (task,) = read([{"input": "q", "output": "a", "took": 2}], fields={"latency_s": "took"}, **RECORDED)
    assert task.recorded == {"latency_s": 2}


def test_an_object_is_the_whole_reply_unless_a_part_is_named():
    rows = [{"input": "q", "output": {"answer": "a", "contexts": ["c"]}}]
    assert read(rows, **RECORDED)[0].recorded == {"reply": rows[0]["output"]}
    (task,) = read(rows, fields={"output": "output.answer"}, **RECORDED)
    assert (task.output, task.recorded) == ("a", {})


def test_the_part_of_an_agents_reply_is_no_field_of_the_row():
    (task,) = read([{"question": "q", "answer": "a"}], fields={"output": "answer"}, agent=len)
    assert task.expected == "a"


@pytest.mark.parametrize("key", ["contexts", "retrieved_contexts", "retrieval_context", "context", "found"])
@pytest.mark.parametrize("value", ["Lima", ["Lima"], [{"page_content": "Lima", "score": 1}]])
def test_contexts(key, value):
    rows = [{"input": "q", "output": "a", key: value}]
    for source in (rows, write("a.csv", rows)):
        (task,) = read(source, fields={"contexts": key} if key == "found" else {}, **RECORDED)
        assert (task.input, task.contexts, key in task.metadata) == ("q", ("Lima",), True)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TRANSCRIPT},
        {"messages": TRANSCRIPT, "tool_calls": None},
        {"input": "q", "output": TRANSCRIPT},
        {"input": "q", "output": "a", "tool_calls": [CALL]},
        {"input": "q", "output": {"answer": "a", "tool_calls": [CALL]}},
        {"input": "q", "actual_output": "a", "tools_called": [{"name": "delete_db", "input_parameters": {}}]},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recorded_call_of_a_forbidden_tool_fails(row, suffix):
    assert statuses(write(f"a.{suffix}", [row]), checks="forbidden_tools=delete_db") == ["failed"]
