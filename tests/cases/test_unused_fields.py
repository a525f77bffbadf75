"""Files that would run, and give a wrong score, if all that has no role were passed over."""

import pytest

from evalmill.errors import UsageError
from support.cases import read, save, workbook

MODEL = {"models": ("openai/m",)}


@pytest.mark.parametrize("name", ["Correct Answer(s)", "Right answer", "label", "output", "solution"])
def test_a_column_of_answers_is_not_passed_over(name):
    path = save("a.csv", f"question,{name}\nCapital of Peru?,Lima")
    with pytest.raises(UsageError, match=r"No case has an expected value.*--field expected="):
        read(path)
    assert read(path, fields={"expected": name})[0].expected == "Lima"
    for options in ({"checks": ("quality",)}, {"rubric": "Is kind."}, {"template": "{input}", "rubric": "x"}):
        assert read(path, **options)[0].metadata[name] == "Lima"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"expected": None, "reference": "page 3"}, {}),
        ({"metadata": {"answer_style": "short"}}, {}),
        ({"output": "b", "label": 1}, {"recorded": True}),
        ({"draft_answer": "b"}, {"template": "{input} {draft_answer}"}),
        ({"context": "billing"}, MODEL),
        ({"choices": ["Lima", "Peru"]}, MODEL),
        ({"passage": "Lima lies on the coast."}, {"agent": "my:agent"}),
        ({"system": "Reply with one word only."}, {"system": "Be brief.", **MODEL}),
    ],
)
def test_other_fields_stop_nothing(row, options):
    assert len(read([{"input": "Lima or Peru?"} | row], **options)) == 1


@pytest.mark.parametrize(
    "row",
    [{"context": "Lima lies on the coast."}, {"choices": ["Lima", "Cusco"]}, {"A": "Lima", "B": "Cusco"}],
)
def test_what_the_question_needs_is_not_kept_from_the_model(row):
    rows = [{"question": "Which city?", "answer": "Lima"} | row]
    with pytest.raises(UsageError, match=r"item 1: .* would not be sent to the model"):
        read(rows, **MODEL)
    assert read(rows, template="{input}", **MODEL)[0].input == "Which city?"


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
