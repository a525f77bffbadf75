"""Files that would run, and give a wrong score, if all that has no role were passed over."""

import json

import pytest

from evalmill import Task
from evalmill.errors import UsageError
from support.cases import read, save, workbook, write
from support.hints import suggested

MODEL = {"models": ("openai/m",)}
PASSAGE = "Lima lies on the coast."
ASKED = {"question": "Which city?", "answer": "Lima"}


def refusal(source, **options):
    with pytest.raises(UsageError) as raised:
        read(source, **options)
    return str(raised.value)


def followed(source, place=0, **options):
    """The tasks, once one of the fields that the refusal suggests has been named."""
    role, _, path = suggested(refusal(source, **options), "--field")[place][1].partition("=")
    return read(source, **options | {"fields": options.get("fields", {}) | {role: path}})


@pytest.mark.parametrize("name", ["Correct Answer(s)", "Right answer", "label", "output", "solution"])
@pytest.mark.parametrize("checks", [(), ("judge",)])
def test_a_column_of_answers_is_not_passed_over(name, checks):
    path = save("a.csv", f"question,{name}\nHello,\nCapital of Peru?,Lima")
    assert f"line 3: the field {name!r}" in refusal(path, checks=checks)
    assert followed(path, checks=checks)[1].expected == "Lima"
    assert followed(path, 1, checks=checks)[1].metadata == {name: "Lima"}
    for options in ({"checks": ("quality",)}, {"rubric": "Is kind."}, {"template": "{input}", "rubric": "x"}):
        assert read(path, **options)[1].metadata[name] == "Lima"


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "Cusco", "correct_answer": "Lima"},
        {"answer": "Cusco", "expected": "Lima"},
        {"outputs": {"answer": "Lima"}},
        {"answer": {"rank": 1, "text": "Lima"}},
        {"answers": [{"start": 1, "text": "Lima"}]},
        {"references": ["Lima"]},
        {"wrong_answer": "Cusco", "right_answer": "Lima"},
        {"outputs": {"run": "r1", "answer": "Lima"}},
    ],
)
def test_the_advice_leads_to_the_right_answer(row):
    assert followed([{"input": "a", "ideal": "b"}, {"input": "Which city?"} | row])[1].expected in (
        "Lima",
        ["Lima"],
    )


def test_the_advice_leads_to_the_recorded_answer():
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "prediction": "4"}
    (task,) = followed([row], recorded=True)
    assert (task.input, task.expected, task.output) == ("Add.\n\n1, 2", "3", "4")
    assert followed([{"input": "a", "output": ["b"]}], recorded=True)[0].output == "b"


def test_the_advice_leads_to_the_whole_input():
    assert followed([{"input": {"topic": "t", "stem": "Why?"}}])[0].input == "Why?"
    rows = [{"prompt": "Name the city.", "question": "Which is on the coast?"}]
    ((_, template),) = suggested(refusal(rows, **MODEL), "--template")
    assert read(rows, template=template, **MODEL)[0].input == "Name the city. Which is on the coast?"
    assert (
        followed(rows, fields={"input": "question"}, **MODEL)[0].input
        == "Name the city.\n\nWhich is on the coast?"
    )


@pytest.mark.parametrize(
    ("row", "sent"),
    [
        ({"Story": PASSAGE}, PASSAGE),
        ({"source text": PASSAGE}, PASSAGE),
        ({"documents": [PASSAGE]}, PASSAGE),
        ({"context": {"title": ["Peru"], "sentences": [[PASSAGE]]}}, PASSAGE),
        ({"paragraph": "利马位于秘鲁中部的太平洋沿岸。"}, "利马位于"),
        ({"chat_history": [{"role": "user", "content": PASSAGE}]}, PASSAGE),
        ({"candidates": ["Lima", "Cusco"]}, "Cusco"),
        ({"tale": PASSAGE * 5}, PASSAGE),
        ({"filing": {"pages": [PASSAGE] * 5}}, PASSAGE),
        ({"pre_text": [PASSAGE], "post_text": ["It has a large port."]}, "large port"),
        ({"table": [["City", "Coast"], ["Lima", "yes"]]}, "Coast"),
        ({"question": "3", "code": "def f(x): return x + 1"}, "def f"),
        ({"answer": "2", "city 1": "Quito", "city 2": "Cusco"}, "A. Quito\nB. Cusco"),
        ({"answer": "B", "pick_a": "Quito", "pick_b": "Cusco"}, "A. Quito\nB. Cusco"),
        ({"A": "Quito", "B": "Cusco"}, "A: Quito\n\nB: Cusco"),
        ({"premise": PASSAGE, "hypothesis": "It is inland."}, "hypothesis: It is inland."),
        ({"question": "Which city is the email about?", "email": PASSAGE}, PASSAGE),
        ({"passage": "Peru has many cities.", "table": PASSAGE}, "passage: Peru has many cities.\n\ntable"),
    ],
)
def test_what_the_question_needs_is_sent_or_refused(row, sent):
    rows = [ASKED, ASKED | row]
    assert "item 2: the field" in refusal(rows, **MODEL)
    assert sent in followed(rows, **MODEL)[1].input
    assert sent not in followed(rows, 1, **MODEL)[1].input
    assert sent not in read(rows, template="{input}", **MODEL)[1].input


@pytest.mark.parametrize(
    "row",
    [
        {"options": "Lyon|Paris|Bonn", "answer": "B"},
        {"options": "Lyon; Paris; Bonn", "answer": "Paris"},
        {"options": "a ) Lyon , b ) Paris , c ) Bonn", "answer": "b"},
        {"choices": "(A) Lyon\n(B) Paris\n(C) Bonn", "answer": "B"},
        {"Answer 1": "Lyon", "Answer 2": "Paris", "Answer 3": "Bonn", "Correct Answer": "2"},
        {"context": "In France.", "ans0": "Lyon", "ans1": "Paris", "ans2": "Bonn", "label": 1},
        {"opt1": "Lyon", "opt2": "Paris", "opt3": "Bonn", "answer": 2}
        | {f"opt{number}": f"Town {number}" for number in range(4, 12)},
    ],
)
def test_options_in_one_text_or_in_numbered_columns_are_lettered(row):
    (task,) = read(write("a.csv", [{"question": "Which?"} | row]), checks=("choice",), **MODEL)
    assert ("A. Lyon\nB. Paris\nC. Bonn" in task.input, task.expected) == (True, "B")


def test_options_that_cannot_be_told_apart_are_not_offered_as_a_passage():
    message = refusal([{"question": "Which?", "options": "Lyon, Paris", "answer": "B"}], **MODEL)
    assert "passage" not in message
    assert "with | between them" in message


@pytest.mark.parametrize("check", ["choice", "choice:first=0"])
def test_the_number_of_an_option_needs_options(check):
    row = {"question": "Which city?", "answer": 1, "this": "Quito", "that": "Lima"}
    assert "no options" in refusal([row], checks=(check,), **MODEL)
    (task,) = read([row], checks=("choice:first=0",), fields={"options": "this,that"}, **MODEL)
    assert task.options == ("Quito", "Lima")
    assert read([row | {"question": "Which? 0. Quito 1. Lima"}], checks=(check,), **MODEL)[0].expected == "1"


def test_numbered_images_are_sent_in_order():
    images = {f"image_{n}": f"https://example.com/{n}.png" for n in (10, 2, 1)}
    (task,) = read([ASKED | images | {"image_3": None}], **MODEL)
    assert [part["image_url"]["url"] for part in task.input[0]["content"][1:]] == [*images.values()][::-1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"answer": "Lima", "answer_aliases": ["Los Reyes"]},
        {"answer": "Lima", "Acceptable answers": "Lima | Los Reyes"},
        {"Answer": {"Aliases": ["Los Reyes", "Lima"], "Value": "Lima"}},
    ],
)
def test_an_alias_is_an_accepted_answer(name, row):
    assert read(write(name, [{"question": "Which city?"} | row]))[0].expected == ["Lima", "Los Reyes"]


@pytest.mark.parametrize(("more", "expected"), [({}, "SELECT 1"), ({"answer": "1"}, "1")])
def test_the_advice_never_sends_a_query_that_answers_the_question(more, expected):
    rows = [{"question": "How many?", "query": "SELECT 1"} | more]
    message = refusal(rows, **MODEL)
    fields = dict(value.split("=") for _, value in suggested(message, "--field"))
    (task,) = read(rows, fields=fields, **MODEL)
    assert (task.input, task.expected, "--template" in message) == ("How many?", expected, False)


def test_a_cell_that_only_a_later_row_fills_is_refused():
    path = write("a.csv", [ASKED | {"story": ""}, ASKED | {"story": PASSAGE}])
    assert "line 3: the field 'story'" in refusal(path, **MODEL)


def by_input(input, ctx): ...
def by_task(task): ...
def by_annotation(case: Task): ...


@pytest.mark.parametrize("name", ["story", "context", "system_prompt"])
def test_only_an_agent_that_is_handed_the_task_can_read_its_fields(name):
    rows = [ASKED | {name: PASSAGE}]
    for agent in (by_input, "http://localhost:1/chat"):
        assert followed(rows, agent=agent)[0].input == f"{PASSAGE}\n\nWhich city?"
    template = {"agent": "http://localhost:1/chat", "adapter_options": {"request": {"q": "{{metadata}}"}}}
    for options in ({"agent": by_task}, {"agent": by_annotation}, template, {"environment": dict, **MODEL}):
        (task,) = read(rows, **options)
        assert (task.input, task.metadata) == ("Which city?", {name: PASSAGE})


@pytest.mark.parametrize(
    "row", [{"must_include": ["Lima"]}, {"forbidden_tools": "drop"}, {"tools": ["search"]}]
)
def test_other_instructions_are_refused(row):
    rows = [ASKED | row]
    assert repr(*row) in refusal(rows, checks=("exact",), **MODEL)
    assert followed(rows, -1, checks=("exact",), **MODEL)[0].metadata == row
    assert read(rows, checks=("mine:check",), tools=(len,), **MODEL)[0].metadata == row


def test_criteria_can_be_the_rubric():
    (task,) = followed([ASKED | {"grading_notes": "Names one city only."}])
    assert task.expectations[0].args == {"rubric": "Names one city only."}


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"expected": None, "reference": "page 3"}, {}),
        ({"metadata": {"answer_style": "short"}}, {}),
        ({"output": "b", "label": 1}, {"recorded": True}),
        ({"draft_answer": "b"}, {"template": "{input} {draft_answer}"}),
        ({"context": "billing", "system": "gpt-4", "text": "short", "criteria": "accuracy"}, MODEL),
        ({"notes": PASSAGE, "source": PASSAGE, "explanation": PASSAGE, "difficulty": 3, "a": 1}, MODEL),
        ({"gold_passage": PASSAGE, "expected": "Lima", "prompt_text": "x"}, {"agent": "http://localhost:1"}),
        ({"options": {"stream": True}, "function": "sum", "check": True}, MODEL),
        ({"choices": ["Lima", "Peru"]}, MODEL),
        (
            dict.fromkeys(("answer", "worked_solution", "Explanation", "gpt-4o", "output_1"), PASSAGE * 9),
            MODEL,
        ),
        ({"run7": {"ok": True, "response": PASSAGE * 9}}, MODEL),
        ({"code": PASSAGE * 9, "test_list": [], "description": PASSAGE * 5}, MODEL),
        ({"tale": PASSAGE * 9}, {"agent": by_task}),
        ({"expected": "Lima", "tag1": "geo", "tag2": "easy"}, MODEL),
        ({"passage": "Lima lies on the coast."}, {"agent": "my:agent"}),
        ({"system": "Reply with one word only."}, {"system": "Be brief.", **MODEL}),
    ],
)
def test_other_fields_stop_nothing(row, options):
    (task,) = read([{"input": "Lima or Peru?"} | row], **options)
    assert task.input.startswith("Lima or Peru?")
    assert PASSAGE not in task.input


def test_a_transcript_does_not_give_its_answer_away():
    said = [{"role": "user", "content": "Capital of Peru?"}, {"role": "assistant", "content": "Lima"}]
    tasks = read([{"messages": said}, {"messages": said, "ideal": ", of course"}, {"input": said}])
    assert [(task.input, task.expected) for task in tasks] == [
        (said[:1], "Lima"),
        (said, ", of course"),
        (said, None),
    ]


def test_an_error_in_a_cell_is_no_answer():
    workbook({"a": [["input", "expected", "note"], ["a", "b", "#N/A"]]}).save("a.xlsx")
    assert read("a.xlsx")[0].metadata == {"note": "#N/A"}
    with pytest.raises(UsageError, match="row 2: 'note' holds the error #N/A"):
        read("a.xlsx", fields={"expected": "note"})


def test_a_footnote_is_passed_over_only_if_it_is_set_apart(capsys):
    assert len(read(save("a.csv", "id,input\n1,a\n,\nChecked in May,\n"))) == 1
    assert "line 4: it is a note" in capsys.readouterr().err
    for text in ("id,input\n1,a\n2,\n", "id,input\n1,a\n\nwhich goes on\n"):
        with pytest.raises(UsageError, match=r"a\.csv, line"):
            read(save("a.csv", text))


def test_an_unknown_header_is_shown_rather_than_the_title():
    with pytest.raises(UsageError, match="row 3 is 'Asked', 'Said'"):
        read(save("a.csv", "Autumn set,\n\nAsked,Said\na,b\n"))


def test_tools_by_name_can_be_expected():
    (task,) = followed([ASKED | {"tools": ["search"]}], agent=by_input)
    assert task.expectations[0].args == {"names": ["search"]}


def test_a_whole_prompt_beside_its_parts_is_not_sent():
    row = {"instruction": "Add these numbers.", "input": "4, 6", "output": "10"}
    (task,) = read([row | {"text": "Task: Add these numbers. Input: 4, 6 Response: 10"}], **MODEL)
    assert task.input == "Add these numbers.\n\n4, 6"


def test_a_turns_context_reaches_a_model():
    turns = [{"input": "Hi"}, {"input": "Which city?", "context": {"fact": PASSAGE, "user": 7}}]
    assert read([{"turns": turns}], **MODEL)[0].turns[1].input == f"fact: {PASSAGE}\n\nWhich city?"
    assert read([{"turns": turns}], agent=by_task)[0].turns[1].input == "Which city?"


@pytest.mark.parametrize(
    "document",
    [
        {"my set": {"test cases": [ASKED]}},
        {"my set": ASKED, "version": 1},
        {"test set": [ASKED], "train set": [{"question": "Other?"}]},
    ],
)
def test_the_advice_leads_to_the_list_of_cases(document):
    assert [task.input for task in followed(save("a.json", json.dumps(document)))] == ["Which city?"]


def test_the_advice_reads_a_table_with_no_header():
    path = save("a.csv", "Which city?,Lima\nWhich river?,Rimac\n")
    message = refusal(path)
    fields = dict(value.split("=") for _, value in suggested(message, "--field") if "NAME" not in value)
    for options in ({"fields": fields}, {"columns": (suggested(message, "--columns")[0][1],)}):
        assert [task.expected for task in read(path, **options)] == ["Lima", "Rimac"]


def test_a_layouts_name_for_its_input_may_hold_the_cases():
    for document in ({"inputs": ["a", "b"]}, {"conversations": [{"turns": ["a"]}, {"turns": ["b"]}]}):
        assert [task.input for task in read(save("a.json", json.dumps(document)))] == ["a", "b"]
