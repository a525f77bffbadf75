import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import UsageError, load
from evalmill.records import Task
from support.grading import grade, grader, outcome, verdict_on
from support.hints import suggested

CITIES = ("Rome", "Paris", "B cells", "None of the above")


def status(output, expected, question="Which?", options=(), check="choice"):
    verdict = verdict_on(grader(check), Task(question, expected, options=options), output)
    return verdict.failure.kind if verdict.failure else verdict.status


@pytest.mark.parametrize(
    "output",
    [
        *("ANSWER: $B$", "ANSWER: **B**", "ANSWER: (B)", "ANSWER: b", "**Answer:**\nB", "B", "b.", "(b)"),
        *("ANSWER: A\nNo, wait.\nANSWER: B", "A is wrong, so the answer is (B).", r"\boxed{\text{B}}"),
        *("B. A dog", "B) A dog", "Option B", "B is correct.", "A cat cannot bark.\n\nB", "答案是B"),
        *("Answer: B, a dog", "Answer: B. This answer is a good one.", "The correct option is B"),
        *("The answer is B because A is not.", '{"answer": "B"}', "<answer>B</answer>", "I choose B"),
        *("Answer: B, and C is wrong", "So option B is correct.", "Final answer B", "Answer - B.Paris"),
        "B\n\nA. A cat cannot bark.\nC. Nor can a cow.",
    ],
)
def test_choice_finds_the_letter(output):
    assert [outcome("choice", output, letter) for letter in ("B", "(b)", "A")] == [
        "passed",
        "passed",
        "failed",
    ]


@pytest.mark.parametrize(
    "output",
    [
        *("ANSWER: Don't know", "ANSWER: B\nANSWER: Don't know", "Answer: I don't know", "Answer: N/A"),
        *("The answer is a dog", "A dog barks.", "The answer is (A) or (B).", "The answer is not B", ""),
        *("A. cat\nB. dog", "Answer: I'm unsure", "Answer: e.g. none", "Both", "7"),
    ],
)
def test_choice_counts_no_letter_apart(output):
    assert outcome("choice", output, "D") == "no_answer"


def test_choice_takes_several_letters_and_numbered_options():
    assert outcome("choice", "Answer: C and A", "A, C") == "passed"
    assert outcome("choice", "Answer: A, C", "A") == "failed"
    assert outcome("choice:first=0", "B", "1") == "passed"
    assert outcome("choice:first=1", "B", "1") == "failed"
    with pytest.raises(UsageError, match="choice:first=0"):
        grade("choice", "B", "1")


@pytest.mark.parametrize(
    "output",
    [
        "(a) The speed is 3 m/s. (b) The time is 4 s. The closest option is (G).",
        "Answer: (a) 3 m/s (b) 4 s\nThis matches option G.",
        "Answer: G\n\nIncorrect answers:\nA. too small\nB. too large",
        "Answer: G\n\nWhy the other answers are wrong:\nA. too small",
        "Answer: G\n\nExplanation of the answer: A cat is small.",
        "The correct answer is G.\n\nOption A is correct only for ideal gases.",
        "The answer is G. If it were hot, the answer would be A.",
        "The answer is G. A common wrong answer is A.",
        "The answer is A. Wait, no. Option G is correct.",
        "The answer is not listed. The closest is (G).",
        "The answer is (G) 5 m, since (A) and (B) are too small.",
        "The answer is (G) B cells.",
        "**Answer: G**\n\nIn symbols, \\boxed{F = ma}",
        "The final answer is $\\boxed{\\textbf{(G) } 12}$",
        "The answer is therefore G.",
        "The answer to this question is option G",
        "## Answer\nG. Paris\n\nA. is too small.",
        "答案是G。其他答案都不对。",
        "答案：Ｇ",
        "正確答案為 G",
        "水在一百度沸腾，故选G。",
        "正确选项是（G）",
        "答えはGです。",
        "계산하면 12입니다. 답은 (G) 입니다",
        "Wasser siedet.\nAntwort: G",
        "Die richtige Antwort ist G.",
        "La respuesta correcta es la G.",
        "La bonne réponse est G.",
        "Resposta: letra G",
        "Правильный ответ: G",
        "Đáp án đúng là G",
        "उत्तर: G",
        "الإجابة: G",
        "Iron rusts. <answer>G</answer>",
        "Looking at the sky:\n\n**G. blue**",
        "The sky is shown, so it is **(G)**.",
        "It must be **G**.\n\nThe sky scatters light.",
        "Correct option: G",
        "I'd go with G.",
        "A. Too small\nG. Fits\n\nSo G is the answer.",
        "The correct statement is G.",
        "The answer is (G).\n\nQuestion:\nWhich is a gas?\nAnswer: The answer is (A).",
        "The answer is (G). Q: Which is a gas? The answer is (A).",
        " G\n\nQuestion: Which is a gas?\nA. Air\nB. Ice\nAnswer: A",
        "答案：G\n\n问题：哪个是气体？\n答案：A",
        "Question: Which?\nA. Air\nG. Ice\nAnswer: G",
    ],
)
def test_the_stated_letter_wins_over_other_text(output):
    assert [outcome("choice", output, letter) for letter in "GA"] == ["passed", "failed"]


@pytest.mark.parametrize(
    "output",
    [
        "(a) The speed is 3 m/s. (b) The time is 4 s. None of the options fits.",
        "(a) The speed is 3 m/s. The answer is (B) or (C).",
        "a) 3 m/s\nb) 4 s",
        "The answer is (A) Rome or (B) Paris.",
        "\\boxed{A} or \\boxed{B}",
        "答案是A或B",
        "It is not **A**.",
        "Option (A) is wrong.",
        "Answer: A dog barks.",
        "The answer is DNA.",
        "It is too hard to say.\n\nQuestion:\nWhat is a gas?\nThe answer is (A).",
    ],
)
def test_a_letter_that_is_not_picked_is_no_answer(output):
    assert outcome("choice", output, "A") == "no_answer"


@pytest.mark.parametrize(
    "output",
    [
        *("答案：A、C", "答案：A和C", "Answer: A C", "Answer: A; C", "ANSWER: AC", "AC", "Antwort: A und C"),
        *(
            "The answers are **A** and **C**.",
            "The answer is (A) Rome and (C) Oslo.",
            '{"answer": ["A", "C"]}',
        ),
        *("Correct answers:\nA. Rome\nC. Oslo", "\\boxed{A}, \\boxed{C}"),
    ],
)
def test_several_letters_count_together(output):
    found = [outcome("choice", output, expected) for expected in ("A,C", "AC", "A", "C")]
    assert found == ["passed", "passed", "failed", "failed"]


@pytest.mark.parametrize("letter", "ABI")
@pytest.mark.parametrize(
    "form",
    ["The correct answer is **{}** mitochondria", "The answer is {} given the data.", "Answer: {} Paris"],
)
def test_a_and_i_are_letters_like_any_other(form, letter):
    assert outcome("choice", form.format(letter), letter) == "passed"


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Which?", CITIES),
        ("Which?\nA. Rome\nB. Paris\nC. B cells\nD. None of the above\nBe brief.", ()),
        ("Which? (a) Rome (b) Paris (c) B cells (d) None of the above", ()),
    ],
)
def test_an_option_may_be_given_by_its_text(question, options):
    for text, letter in zip(CITIES, "ABCD", strict=True):
        for output, expected in ((letter, text), (text, letter), (f"The answer is {text}.", letter)):
            assert status(output, expected, question, options) == "passed"
    assert status("A", "Paris", question, options) == "failed"
    assert status("Paris or Rome", "B", question, options) == "no_answer"


@pytest.mark.parametrize("output", ["2", "Answer: 2", "The answer is (2).", "2. Paris", "Option 2", "Paris"])
def test_numbered_options_are_picked_by_number(output):
    question = "Which?\n1. Rome\n2. Paris\n3. Oslo"
    assert status(output, "2", question, check="choice:first=1") == "passed"
    assert status(output, "1", question, check="choice:first=0") == "passed"
    assert status(output, "1", question, check="choice:first=1") == "failed"
    assert status(output, "Paris", question) == "passed"


@pytest.mark.parametrize(
    ("expected", "options"),
    [
        *((text, ()) for text in ("Paris", "B cells", "A dog", "NO", "E. coli", "0", "2")),
        *((text, CITIES) for text in ("Oslo", "E", "1", "9")),
        ("Rome", ("Rome", "Rome")),
    ],
)
def test_an_expected_value_that_names_no_one_option_is_refused(expected, options):
    with pytest.raises(UsageError, match="The check 'choice' cannot"):
        status("B", expected, options=options)


def test_each_way_to_read_an_expected_number_can_be_had_from_the_error(evalmill):
    question = "Which?\nA. 2\nB. 3\nC. 4"
    rows = [{"id": letter, "input": question, "expected": "2", "output": letter} for letter in "ABC"]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["run", "cases.jsonl", "--agent", "recorded", "--out", "run"]
    refused = evalmill(*command, "--check", "choice")
    assert refused.returncode == 2
    passed = []
    for advice in suggested(refused.stderr, "--check"):
        evalmill(*command, *advice)
        passed += [row["task_id"] for row in load("run").to_arrow().to_pylist() if row["status"] == "passed"]
    assert passed == ["C", "B", "A"]


WORDS = [
    "answer",
    " is ",
    ":",
    "A",
    "b",
    " or ",
    "(",
    ")",
    "**",
    "\n",
    "\\boxed{",
    "}",
    "Q: ",
    "1",
    ". ",
    "答案",
    "İ",
]


@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join) | st.text())
def test_any_reply_gets_a_verdict(text):
    assert status(text, "B", text) in ("passed", "failed", "no_answer")
