"""Other tools' files and public data sets, read with no flag. The rows are our own, in their shapes."""

import json
from contextlib import suppress

import msgspec
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval, Task
from evalmill.errors import UsageError
from evalmill.records import Expectation
from evalmill.setup.cases import json_files
from support.cases import read, save, write
from support.hints import suggested

MODEL = {"models": ("openai/m",)}
Q, TWO, LISTED = "Which is a metal?", ["wood", "iron"], "A. wood\nB. iron"
P = "Iron is mined as ore."
LABELLED = [{"label": "A", "text": "wood"}, {"label": "B", "text": "iron"}]

CHOICES = {
    "ARC": {"question": Q, "choices": {"text": TWO, "label": ["A", "B"]}, "answerKey": "B"},
    "ARC, numbered": {"question": Q, "choices": {"text": TWO, "label": ["1", "2"]}, "answerKey": "2"},
    "CommonsenseQA": {
        "question": {"question_concept": "m", "stem": Q, "choices": LABELLED},
        "answerKey": "B",
    },
    "OpenBookQA": {"question_stem": Q, "choices": {"text": TWO, "label": ["A", "B"]}, "answerKey": "B"},
    "HellaSwag": {"ctx_a": "x", "ctx": Q, "endings": TWO, "label": "1", "activity_label": "Mining"},
    "SWAG": {"startphrase": Q, "ending0": "wood", "ending1": "iron", "label": 1},
    "MMLU": {"question": Q, "subject": "s", "choices": TWO, "answer": 1},
    "MMLU, columns": {"input": Q, "A": "wood", "B": "iron", "target": "B"},
    "MMLU, named columns": {
        "Question": Q,
        "Option A": "wood",
        "Option B": "iron",
        "Option C": "",
        "Answer": "b",
    },
    "MMLU-Pro": {"question": Q, "options": TWO, "answer": "B", "answer_index": 1, "cot_content": ""},
    "MedQA": {"question": Q, "options": {"A": "wood", "B": "iron"}, "answer": "iron", "answer_idx": "B"},
    "Inspect": {"input": Q, "choices": TWO, "target": "B"},
    "WinoGrande": {"sentence": Q, "option1": "wood", "option2": "iron", "answer": "2"},
    "PIQA": {"goal": Q, "sol1": "wood", "sol2": "iron", "label": 1},
    "COPA": {"premise": Q, "question": "cause", "choice1": "wood", "choice2": "iron", "label": 1},
    "Social IQa": {"context": P, "question": Q, "answerA": "wood", "answerB": "iron", "label": "2"},
    "Belebele": {
        "flores_passage": P,
        "question": Q,
        "mc_answer1": "wood",
        "mc_answer2": "iron",
        "correct_answer_num": "2",
    },
    "AQuA": {"question": Q, "options": ["A)wood", "B)iron"], "rationale": P, "correct": "B"},
    "AGIEval": {"passage": P, "question": Q, "options": ["(A)wood", "(B)iron"], "label": "B"},
    "RACE": {"article": P, "question": Q, "options": TWO, "answer": "B"},
    "BIG-bench": {"input": Q, "target_scores": {"wood": 0, "iron": 1}},
    "BIG-bench, flat": {"inputs": Q, "targets": ["iron"], "multiple_choice_targets": TWO},
    "other labels": {"question": Q, "options": {"F": "wood", "G": "iron"}, "answer": "G"},
    "numbered columns": {"question": Q, "choice_1": "wood", "choice_2": "iron", "answer": 2},
    "an index with a point": {"question": Q, "choices": TWO, "answer": 1.0},
    "an index": {"question": Q, "options": TWO, "answer_index": 1},
}


def one(row, **options):
    (task,) = read([row], **options)
    return task


def saved(suffix, row):
    if suffix != "csv":
        return write(f"a.{suffix}", [row])
    pd.DataFrame([row]).to_csv("a.csv", index=False)
    return "a.csv"


@pytest.mark.parametrize("suffix", ["jsonl", "json", "yaml", "csv", "parquet"])
@pytest.mark.parametrize("name", CHOICES)
def test_options_are_lettered_and_so_is_the_answer(name, suffix):
    row = CHOICES[name]
    (task,) = read(saved(suffix, row), checks=("choice",), **MODEL)
    assert (task.options, task.expected) in [(("wood", "iron"), "B"), (("wood", "iron"), ["B"])]
    assert task.input.endswith(f"\n{LISTED}")
    assert Q in task.input
    assert (P in task.input) == (P in row.values() and name != "AQuA")


@pytest.mark.parametrize("agent", [lambda input: input, lambda task: task.input, "http://localhost:1"])
def test_every_agent_gets_the_options(agent):
    task = one(CHOICES["MMLU"], agent=agent)
    assert (task.input, task.expected, task.metadata["choices"]) == (f"{Q}\n\n{LISTED}", "B", TWO)


def test_mmlus_own_files_have_no_header():
    (task,) = read(save("a.csv", f"{Q},wood,iron,input,clay,B\n"), **MODEL)
    assert (task.input, task.expected) == (f"{Q}\n\n{LISTED}\nC. input\nD. clay", "B")


@pytest.mark.parametrize(
    "shape",
    [
        {"mc1_targets": {"choices": ["right", "x", "y"], "labels": [1, 0, 0]}},
        {"mc1_targets": {"right": 1, "x": 0, "y": 0}, "mc2_targets": {"z": 1, "x": 0}},
        {"Correct Answer": "right", "Incorrect Answer 1": "x", "Incorrect Answer 2": "y"},
        {"correct_answer": "right", "distractor1": "x", "distractor2": "y", "support": P},
    ],
)
def test_an_answer_that_is_always_listed_first_is_moved(shape):
    tasks = read([{"question": f"Q{n}"} | shape for n in range(20)], checks=("choice",), **MODEL)
    assert {task.expected for task in tasks} == {"A", "B", "C"}
    assert all(f"{task.expected}. right" in task.input for task in tasks)


def test_an_answer_in_words_stays_so_for_checks_that_read_words():
    row = {"question": Q, "choices": TWO, "answer": "iron"}
    assert one(row, checks=("contains",), **MODEL).expected == "iron"
    assert one(row, checks=("exact",), **MODEL).expected == ["iron", "B", "B. iron"]
    assert one(row, template="{input} {choices}", **MODEL).input == f'{Q} ["wood","iron"]'


def test_options_are_not_listed_twice():
    for row in (
        {"input": f"{Q} (A) wood (B) iron", "target": "B"},
        {"input": "wood or iron?", "target": "iron"},
    ):
        assert one(row | {"choices": TWO}, **MODEL).input == row["input"]
    assert one({"input": "wood or iron?", "choices": TWO, "target": "B"}, **MODEL).input.endswith(LISTED)


def test_options_join_the_last_user_message():
    said = [{"role": "system", "content": "Pick."}, {"role": "user", "content": Q}]
    task = one({"input": said, "choices": TWO, "target": "B"}, **MODEL)
    assert [message["content"] for message in task.input] == ["Pick.", f"{Q}\n\n{LISTED}"]
    assert read([Task(Q, "B", options=("wood", "iron"))], **MODEL)[0].input == f"{Q}\n\n{LISTED}"


@pytest.mark.parametrize(
    "row", [{"a": 1, "b": 2, "expected": 1}, {"options": ["-v", "-x"], "expected": "ok"}]
)
def test_an_agents_own_data_is_not_taken_for_options(row):
    task = one({"input": "Go."} | row, agent=lambda task: "")
    assert (task.input, task.expected, task.options) == ("Go.", str(row["expected"]), ())


@pytest.mark.parametrize(
    ("template", "name", "text", "expected"),
    [
        ("{input} {choices}", "MMLU", f"{Q} \n{LISTED}", "B"),
        ("{input}\n{options}\nPick.", "CommonsenseQA", f"{Q}\n{LISTED}\nPick.", "B"),
        ("{input}\n{options}", "MMLU, columns", f"{Q}\n{LISTED}", "B"),
        ("{input} 0) {choices.0} 1) {choices.1}", "MMLU", f"{Q} 0) wood 1) iron", "1"),
        ("{input}", "RACE", Q, "B"),
    ],
)
def test_a_template_wins(template, name, text, expected):
    task = one(CHOICES[name], template=template, **MODEL)
    assert (task.input, task.expected, task.options) == (text, expected, ("wood", "iron"))


def numbered(key, *answers, options=TWO):
    return [{"question": f"Q{n}", key: options, "answer": answer} for n, answer in enumerate(answers)]


def test_numbers_are_read_one_way_in_a_file():
    assert [task.expected for task in read(numbered("options", 1, 0), **MODEL)] == ["B", "A"]
    assert [task.expected for task in read(numbered("options", 2, 1), **MODEL)] == ["B", "A"]
    assert [task.expected for task in read(numbered("choices", 1, options=["1", "0"]), **MODEL)] == ["B"]
    assert [task.expected for task in read(numbered("choices", "1", options=["1", "0"]), **MODEL)] == ["1"]
    assert one(*numbered("choices", 29, options=[f"o{n}" for n in range(30)]), **MODEL).expected == "o29"


@pytest.mark.parametrize("rows", [numbered("options", 1, 1), numbered("choices", 1, 2)])
def test_an_unclear_numbering_is_refused(rows, provider):
    with pytest.raises(UsageError) as raised:
        read(rows, **MODEL)
    provider(script=lambda request: "Answer: A")
    check = suggested(str(raised.value), "--check")[1][1]
    summary = Eval(rows, model="openai/m", checks=check).run().summary["variants"][0]
    assert summary["passed"] == sum(row["answer"] == 1 for row in rows)


def test_numbers_that_are_the_options_own_texts(provider):
    rows = numbered("choices", 1, 2, options=[2, 1])
    with pytest.raises(UsageError) as raised:
        read(rows, **MODEL)
    provider(script=lambda request: "Answer: B" if "Q0" in request.prompt else "Answer: A")
    check = suggested(str(raised.value), "--check")[2][1]
    assert Eval(rows, model="openai/m", checks=check).run().summary["variants"][0]["passed"] == 2


@given(
    st.lists(
        st.text("abc xyz", min_size=2).map(str.strip).filter(lambda it: len(it) > 1),
        min_size=2,
        max_size=26,
        unique=True,
    ),
    st.data(),
)
def test_the_letter_stands_beside_the_right_option(options, data):
    place = data.draw(st.integers(0, len(options) - 1))
    answer = data.draw(st.sampled_from([place, options[place], chr(65 + place)]))
    task = one({"question": "Q?", "choices": options, "answer": answer}, checks=("choice",), **MODEL)
    assert f"{task.expected}. {options[place]}" in task.input.splitlines()


SAID = [{"role": "user", "content": Q}]
SPANS = {"text": ["iron", "iron", "ore"], "answer_start": [0, 0, 17]}
OPEN = {
    "Alpaca": ({"instruction": "Add.", "input": "4, 6", "output": "10"}, "Add.\n\n4, 6", "10"),
    "Alpaca, empty": ({"instruction": Q, "input": "", "output": "iron"}, Q, "iron"),
    "Dolly": ({"instruction": Q, "context": P, "response": "iron"}, f"{P}\n\n{Q}", "iron"),
    "SVAMP": ({"ID": "s", "Body": P, "Question": Q, "Equation": "1", "Answer": 5}, f"{P}\n\n{Q}", "5"),
    "BoolQ": ({"question": "is it", "passage": P, "answer": True}, f"{P}\n\nis it", ["yes", "true"]),
    "SQuAD": ({"title": "t", "context": P, "question": Q, "answers": SPANS}, f"{P}\n\n{Q}", ["iron", "ore"]),
    "Ragas 0.0": (
        {"question": Q, "answer": "wood", "contexts": [P], "ground_truths": ["iron"]},
        f"{P}\n\n{Q}",
        ["iron"],
    ),
    "Ragas 0.1": (
        {"question": Q, "answer": "wood", "contexts": [P], "ground_truth": "iron"},
        f"{P}\n\n{Q}",
        "iron",
    ),
    "Ragas": (
        {"user_input": Q, "response": "wood", "retrieved_contexts": [P], "reference": "iron"},
        f"{P}\n\n{Q}",
        "iron",
    ),
    "DeepEval": (
        {
            "input": Q,
            "actual_output": "wood",
            "expected_output": "iron",
            "context": None,
            "retrieval_context": [P],
        },
        f"{P}\n\n{Q}",
        "iron",
    ),
    "LangSmith": (
        {"inputs": {"question": Q, "context": P}, "outputs": {"answer": "iron"}},
        f"{P}\n\n{Q}",
        "iron",
    ),
    "LangSmith, own names": ({"inputs": {"ask": Q}, "outputs": {"metal": "iron"}}, Q, "iron"),
    "MLflow": (
        {"inputs": {"query": Q}, "outputs": "wood", "expectations": {"expected_response": "iron"}},
        Q,
        "iron",
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": "iron"}]},
        SAID,
        "iron",
    ),
    "MASEval": ({"question": Q, "text": P, "short_answer": "iron"}, f"{P}\n\n{Q}", "iron"),
    "a system prompt": (
        {"input": Q, "system": "Be brief.", "ideal": "iron"},
        [{"role": "system", "content": "Be brief."}, *SAID],
        "iron",
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("name", OPEN)
def test_the_model_gets_the_whole_question_and_not_its_answer(name, suffix):
    row, given, expected = OPEN[name]
    (task,) = read(saved(suffix, row), **MODEL)
    assert (task.input, task.expected) == (given, expected)


@pytest.mark.parametrize("name", ["Ragas 0.0", "Ragas 0.1", "Ragas", "DeepEval"])
def test_a_retrieval_is_kept_from_an_agent_that_makes_its_own(name):
    for options in (
        {"agent": lambda input: ""},
        {"tools": (len,), **MODEL},
        {"agent": "recorded", "recorded": True},
    ):
        task = one(OPEN[name][0], **options)
        assert (task.input, task.contexts) == (Q, (P,))
    assert (task.output, task.expected) in [("wood", "iron"), ("wood", ["iron"])]


def test_a_recorded_output_is_never_its_own_expected_value():
    for row, fields in (
        (OPEN["Alpaca"][0], {}),
        ({"question": Q, "answer": "wood", "contexts": [P]}, {}),
        (OPEN["LangSmith"][0], {"output": "outputs.answer"}),
    ):
        task = one(row, agent="recorded", recorded=True, fields=fields)
        assert (task.expected, bool(task.output)) == (None, True)


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        (CHOICES["CommonsenseQA"], {"input": "question.stem", "expected": "answerKey"}),
        (CHOICES["BIG-bench"], {"expected": "target_scores"}),
        (OPEN["Alpaca"][0], {"input": "instruction", "expected": "output"}),
        (OPEN["LangSmith"][0], {"input": "inputs.question"}),
        (OPEN["ShareGPT"][0], {"input": "conversations"}),
    ],
)
def test_naming_a_layouts_own_field_loses_nothing(row, fields):
    named, plain = one(row, fields=fields, **MODEL), one(row, **MODEL)
    assert (named.input, named.expected) == (plain.input, plain.expected)


@pytest.mark.parametrize("fields", [{}, {"input": "paragraphs"}])
def test_nested_squad(fields):
    qas = [
        {"id": "a", "question": Q, "answers": [{"text": "Iron"}]},
        {"id": "b", "question": "Who?", "answers": []},
    ]
    path = save("a.json", json.dumps({"data": [{"title": "t", "paragraphs": [{"context": P, "qas": qas}]}]}))
    first, second = read(path, fields=fields, **MODEL)
    assert (first.id, first.input, first.expected, first.contexts) == ("a", f"{P}\n\n{Q}", ["Iron"], (P,))
    assert "unanswerable" in second.expected


@pytest.mark.parametrize("chunk", [64, 2**20])
def test_big_benchs_instruction_goes_with_each_case(chunk, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    path = save(
        "a.json", json.dumps({"task_prefix": "Reverse.", "examples": [{"input": "ab", "target": "ba"}] * 9})
    )
    assert {task.input for task in read(path, **MODEL)} == {"Reverse.\n\nab"}


@pytest.mark.parametrize("options", [{}, {"fields": {"expected": "reference"}}])
@pytest.mark.parametrize(
    ("references", "passed"), [(["12", "2"], 0), (["2", "12"], 0), (["12", ""], 1), (["", "12"], 1)]
)
def test_each_turn_is_held_to_its_own_reference(references, passed, options):
    rows = [{"question_id": 1, "turns": ["8 + 4?", "Half of 4?"], "reference": references}]
    summary = Eval(rows, agent=lambda input: "12", checks="number", **options).run().summary["variants"][0]
    assert (summary["passed"], summary["failed"]) == (passed, 1 - passed)


def test_a_tool_call_for_fine_tuning_is_expected_and_not_sent():
    call = {"id": "c", "type": "function", "function": {"name": "lift", "arguments": '{"m": 3}'}}
    shared = [
        {"from": "human", "value": Q},
        {"from": "function_call", "value": '{"name": "lift", "arguments": {"m": 3}}'},
    ]
    for row in (
        {"messages": [*SAID, {"role": "assistant", "tool_calls": [call]}]},
        {"conversations": shared},
    ):
        task = one(row, **MODEL)
        assert (task.input, task.expectations) == (
            SAID,
            (Expectation("tool_call", {"tool": "lift", "arguments": {"m": 3}}),),
        )


def test_an_evalview_cases_context_reaches_a_model():
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    context = {"system_prompt": "Be brief.", "conversation_history": history, "policy": P, "user": 7}
    case = {"name": "n", "input": {"query": Q, "context": context}, "expected": {}}
    assert [message["content"] for message in one(case, **MODEL).input] == [
        "Be brief.",
        "Hi",
        "Hello",
        f"policy: {P}\n\n{Q}",
    ]
    assert one(case, agent="http://localhost:1").input == Q
    case = {"name": "n", "input": {"query": Q}, "expected": {}, "adapter_config": {"system_prompt": "Hush."}}
    assert one(case, **MODEL).input == [{"role": "system", "content": "Hush."}, *SAID]


@pytest.mark.parametrize("extra", [{"mock_response": "r"}, {"mocks": {"seed": 1}}])
def test_an_evalview_cases_tools_are_not_dropped(extra):
    case = {"name": "n", "input": {"query": Q}, "expected": {}} | extra
    with pytest.raises(UsageError, match="would not reach the model") as raised:
        one(case, **MODEL)
    role, _, name = suggested(str(raised.value), "--field")[0][1].partition("=")
    assert one(case, fields={role: name}, **MODEL).input == Q


KEYS = sorted({key for row in [*CHOICES.values(), *(row for row, *_ in OPEN.values())] for key in row})
KEYS += ["turns", "messages", "checks", "rubric", "tools", "vars", "__expected", "tool_calls", "cost", "qas"]
INNER = st.sampled_from(
    ["text", "label", "labels", "choices", "role", "content", "type", "from", "value", "A", "input"]
)
LEAVES = st.sampled_from(
    [None, "", "B", "1", 0, 2, 1.5, True, P, "user", "assistant", "contains", "[", "[[1]]"]
)
VALUES = st.recursive(
    LEAVES, lambda it: st.lists(it, max_size=3) | st.dictionaries(INNER, it, max_size=3), max_leaves=6
)


@given(
    st.sampled_from([*CHOICES.values(), *(row for row, *_ in OPEN.values())]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
    st.data(),
)
def test_a_damaged_row_is_read_or_refused(row, extra, data):
    row = row | extra | {data.draw(st.sampled_from([*row])): data.draw(VALUES)}
    for options in (MODEL, {"agent": "recorded", "recorded": True}):
        with suppress(UsageError):
            for task in read([row], **options):
                assert msgspec.json.decode(msgspec.json.encode(task), type=Task).input == task.input


@pytest.mark.parametrize(("arguments", "passed"), [({"m": 3}, 1), ({"m": 4}, 0)])
def test_a_rows_tools_are_offered_and_the_call_is_checked(provider, arguments, passed):
    server = provider(script=lambda request: {"tool_calls": [{"name": "lift", "arguments": arguments}]})
    call = {"id": "c", "type": "function", "function": {"name": "lift", "arguments": '{"m": 3}'}}
    tools = [{"type": "function", "function": {"name": "lift", "parameters": {"type": "object"}}}]
    rows = [{"messages": [*SAID, {"role": "assistant", "tool_calls": [call]}], "tools": tools}]
    summary = Eval(rows, model="openai/m").run().summary["variants"][0]
    assert (summary["passed"], summary["failed"]) == (passed, 1 - passed)
    assert [(request["messages"], request["tools"]) for request in server.requests] == [(SAID, tools)]


def test_an_evalview_cases_tool_gives_its_mock_response(provider):
    def script(request):
        last = request.body["messages"][-1]
        return (
            last["content"]
            if last["role"] == "tool"
            else {"tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
        )

    provider(script=script)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"name": "weather", "description": "d", "input_schema": schema, "mock_response": "Sleet"}]
    case = {
        "name": "n",
        "input": {"query": Q},
        "tools": tools,
        "expected": {"tools": ["weather"], "output": {"contains": ["Sleet"]}},
    }
    assert Eval([case], model="openai/m").run().summary["variants"][0]["passed"] == 1
