import base64

import pytest

from evalmill.errors import UsageError
from evalmill.records import Expectation, Turn
from support.cases import read, save, write

PNG = b"\x89PNG\r\n\x1a\n"


def one(row, **options):
    (task,) = read([row], **options)
    return task


@pytest.mark.parametrize("question", ["input", "Question", "PROMPT", "query"])
@pytest.mark.parametrize("answer", ["Expected Output", "expectedOutput", "answer", "target", "Best Answer"])
def test_usual_names_in_any_case(question, answer):
    task = one({question: "a", answer: "b", "ID": 7, "Category": " c ", "other": 1})
    assert (task.input, task.expected, task.id, task.category) == ("a", "b", "7", "c")
    assert task.metadata == {"other": 1}


def test_two_usual_names_need_a_choice():
    row = {"question": "a", "prompt": "b"}
    with pytest.raises(UsageError, match="item 1: 'question' and 'prompt' could each be the input"):
        one(row)
    task = one(row, fields={"input": "prompt"})
    assert (task.input, task.metadata) == ("b", {"question": "a"})


def test_a_name_given_to_one_role_is_not_taken_by_another():
    task = one({"input": "a", "target": "b", "answer": "c"}, fields={"output": "answer"}, recorded=True)
    assert (task.expected, task.output) == ("b", "c")


def test_dotted_paths_reach_into_objects_and_lists():
    row = {"q": {"texts": ["a", "b"]}, "gpt-4.1": {"Solution": "c"}}
    task = one(row, fields={"input": "q.texts.-1", "output": "gpt-4.1.solution"}, recorded=True)
    assert (task.input, task.output) == ("b", "c")


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ({"text": "a"}, {}, "no input among the fields 'text'.*--field input=NAME"),
        ({"input": " "}, {}, "the input is empty"),
        ({"input": {"text": "a"}}, {}, "the input is an object with the keys 'text'"),
        ({"input": ["a", "b"]}, {}, "name the field `turns`"),
        ({"input": [{"role": "usr", "content": "a"}]}, {}, "Did you mean 'user'"),
        ({"input": [{"role": "user", "text": "a"}]}, {}, "message 1 has no content"),
        ({"input": "a", "answers": {"text": ["b"]}}, {}, "the expected is an object with the keys 'text'"),
        ({"input": "a", "expected_output": {"type": "behavior"}}, {}, "needs a `description`"),
        ({"input": "a", "id": [1]}, {}, "the id is a list"),
        ({"input": "a", "gt": "b"}, {"expected": "tg"}, "expected=tg finds nothing.*'input', 'gt'"),
        ({"input": "a"}, {"expcted": "b"}, "Did you mean 'expected'"),
        ({"input": "a", "turns": ["b", "c"]}, {}, "differs from the first of the `turns`"),
        ({"turns": [{"input": "a", "mood": "b"}]}, {}, "turn 1 has the keys"),
    ],
)
def test_what_would_be_misread_is_refused(row, fields, message):
    with pytest.raises(UsageError, match=message):
        one(row, fields=fields)


def test_a_named_column_must_be_in_every_table():
    tables = save("a.csv", "input,gt\na,b"), save("b.csv", "input,truth\nc,d")
    with pytest.raises(UsageError, match=r"b.csv, line 2: --field expected=gt finds nothing"):
        read(*tables, fields={"expected": "gt"})


def test_several_accepted_answers():
    assert one({"input": "a", "ideal": ["four", 4]}).expected == ["four", "4"]
    assert one({"input": "a", "ideal": "x; y;"}, split_expected=";").expected == ["x", "y"]


def test_data_is_an_expected_value_only_for_checks_that_take_data():
    row = {"input": "a", "expected": {"n": [1]}, "output": {"n": [1]}}
    for check in ("json", "mine:check", len):
        task = one(row, checks=(check,), recorded=True)
        assert task.expected == task.output == '{"n":[1]}'
    with pytest.raises(UsageError, match="--check json"):
        one(row, checks=("number:tolerance=1",))
    assert one(row | {"expected": "b"}, recorded=True).recorded == {"reply": {"n": [1]}}


def test_the_expected_value_is_taken_from_longer_text():
    options = {"extract_expected": r"#### (.+)"}
    assert one({"input": "a", "answer": "#### 1\n#### 18 "}, **options).expected == "18"
    with pytest.raises(UsageError, match=r"item 1: --extract-expected .* finds nothing"):
        one({"input": "a", "answer": "18"}, **options)


def test_metadata_is_merged_and_gives_the_category():
    task = one({"input": "a", "size": 2**70, "metadata": {"category": "c", "size": 1, "tags": ["t"]}})
    assert (task.category, task.tags, task.metadata["size"]) == ("c", ("t",), 2**70)


def test_the_file_name_can_be_the_category():
    path = write("logic.csv.gz", [{"input": "a"}])
    assert read(path, fields={"category": "__file__"})[0].category == "logic"


def test_recorded_fields_are_roles_only_for_the_recorded_agent():
    row = {"input": "a", "expected": "c", "output": "b", "repeat": "3"}
    assert (one(row).output, one(row).repeat, one(row).metadata) == (
        None,
        None,
        {"output": "b", "repeat": "3"},
    )
    task = one(row, recorded=True)
    assert (task.output, task.repeat, task.metadata) == ("b", 3, {})
    assert one({"input": "a", "response": {"role": "assistant", "content": "b"}}, recorded=True).output == "b"
    assert one({"input": "a", "output": float("nan")}, recorded=True).output is None
    with pytest.raises(UsageError, match="no output among the fields"):
        one({"input": "a"}, recorded=True)
    with pytest.raises(UsageError, match="the repeat is '-1'"):
        one(row | {"repeat": -1}, recorded=True)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{input} ({Best Guess}, {list.1}, {n})", "{n}? (b, y, 0)"),
        ("{{ question }}!", "{n}?!"),
        (
            r'{question} as {"a": {"b": 1}} in \boxed{} or \boxed\{n}',
            r'{n}? as {"a": {"b": 1}} in \boxed{} or \boxed{n}',
        ),
    ],
)
def test_templates(template, text):
    row = {"question": "{n}?", "best guess": "b", "list": ["x", "y"], "n": 0}
    assert one(row, template=template).input == text


@pytest.mark.parametrize(
    ("template", "message"),
    [("Hello", "uses no field"), ("{qestion}", "uses {qestion}"), ("{question} {{answer}}", "has both")],
)
def test_bad_templates(template, message):
    with pytest.raises(UsageError, match=message):
        one({"question": "a", "answer": "b"}, template=template)


def test_a_local_image_is_part_of_the_content():
    content = [{"type": "image_url", "image_url": {"url": "cat.png", "detail": "low"}}]
    path = write("set/a.jsonl", [{"input": [{"role": "user", "content": content}]}])
    save("set/cat.png", PNG)
    (before,) = read(path)
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert before.input[0]["content"] == [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}]
    save("set/cat.png", PNG + b"edited")
    assert read(path)[0].input != before.input


def test_an_image_field_joins_the_input():
    save("cat.png", PNG)
    from_path = one({"input": "a", "image": "cat.png"})
    assert [part["type"] for part in from_path.input[0]["content"]] == ["text", "image_url"]
    assert read(write("a.parquet", [{"input": "a", "image": {"bytes": PNG, "path": "x"}}])) == [from_path]
    assert one({"input": "a", "image": "python:3.11"}).metadata == {"image": "python:3.11"}


def test_only_images_are_inlined():
    save("notes.png", "private")
    for name, message in (("notes.png", "is not a PNG"), ("gone.png", "does not exist")):
        with pytest.raises(UsageError, match=message):
            one({"input": "a", "image": name})


def test_turns():
    task = one({"turns": ["a", {"input": "b", "context": {"n": 1}}]})
    assert (task.input, task.turns, task.metadata) == ("a", (Turn("a"), Turn("b", {"n": 1})), {})
    assert one({"input": "a", "turns": 3}).metadata == {"turns": 3}


def test_evals_cases():
    expected = [
        "x",
        {"type": "comparison", "description": "y"},
        {"type": "behavior", "description": "z"},
        None,
    ]
    tasks = read([{"input": "a", "expected_output": value, "metadata": {}} for value in expected])
    assert [task.expected for task in tasks] == ["x", "y", None, None]
    assert [task.expectations for task in tasks] == [
        (),
        (),
        (Expectation("behavior", {"description": "z"}),),
        (),
    ]


def test_maseval_tasks():
    context = {"environment_data": {"db": 1}, "user_data": {"mood": "calm"}, "protocol": {"priority": 2}}
    row = {"id": "t1", "query": "a", "evaluation_data": {"n": 1}, "metadata": {"m": 2}, **context}
    (task,) = read(write("a.json", {"data": [row]}))
    assert (task.id, task.context, task.metadata) == ("t1", context, {"evaluation_data": {"n": 1}, "m": 2})


def test_maseval_tasks_in_their_short_form():
    task = one({"question": "a", "text": "t", "short_answer": "b"})
    assert (task.expected, task.metadata) == ("b", {"evaluation_data": {"short_answer": "b"}})
    assert task.context == {"environment_data": {"text_content": "t"}}


def test_evalview_cases_go_to_their_own_reader():
    text = "name: n\ninput: {query: 1.10}\nexpected: {output: {contains: [007]}}\nthresholds: {min_score: 70.50}\n"
    (task,) = read(save("a.yaml", text + "reply: r"), fields={"output": "reply"}, recorded=True)
    assert (task.id, task.input, task.output, task.repeat) == ("n", "1.10", "r", 0)
    assert (task.expectations[0].args["value"], task.scoring["min_score"]) == (["007"], 70.5)
    with pytest.raises(UsageError, match=r"a.yaml, line 1: .*contians"):
        read(save("a.yaml", text.replace("contains", "contians")))
