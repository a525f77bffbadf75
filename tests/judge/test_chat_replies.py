"""Replies as chat models format them, read by `number` and `choice`."""

import json
from pathlib import Path

import pytest

from support.grading import outcome

REPLIES = Path(__file__).with_name("chat_replies.txt").read_text("utf-8").split("@@ ")[1:]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("entry", REPLIES, ids=range(len(REPLIES)))
def test_a_formatted_reply_is_read_as_its_answer(entry, newline):
    check, expected, reply = entry.split(maxsplit=2)
    assert outcome(check, reply.replace("\n", newline), expected) == "passed"


@pytest.mark.parametrize(
    ("output", "right", "wrong"),
    [
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is minus 5.", "-5", "5"),
        ("**Negative** $2.50", "-2.5", "2.5"),
        ("It drops to minus 12 degrees.", "-12", "12"),
        (r"\boxed{\text{negative } \frac{1}{2}}", "-0.5", "0.5"),
        ("x = minus 3", "-3", "3"),
        ("Die Antwort ist minus 5.", "-5", "5"),
        ("La respuesta es menos 5.", "-5", "5"),
        ("Ответ: минус 5", "-5", "5"),
        ("The answer is 12 minus 5, which is 7.", "7", "-5"),
        ("Take the total minus 5", "5", "-5"),
        ("She tested negative 3 times.", "3", "-3"),
    ],
)
def test_a_sign_may_be_a_word(output, right, wrong):
    assert [outcome("number", output, expected) for expected in (right, wrong)] == ["passed", "failed"]


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "```\n{}\n```\nLet me know if you need 2 more."])
@pytest.mark.parametrize(
    ("check", "fields", "expected"),
    [
        ("number", {"result": 18, "confidence": 0.95}, "18"),
        ("number", {"profit": 18, "confidence_score": 0.95, "steps": 3}, "18"),
        ("number", {"finalAnswer": "$18", "result": 9, "reasoning": "The answer is 9 at first."}, "18"),
        ("number", {"result": {"value": -1.5, "unit": "m2"}, "id": 7}, "-1.5"),
        ("number", {"result": "success", "count": 18}, "18"),
        ("number", {"steps": 18}, "18"),
        ("number", {"reasoning": "9 * 2 = 18", "confidence": 1}, "18"),
        ("number", {"answer": r"\frac{1}{2}", "page": 3}, "0.5"),
        ("choice", {"choice": "B", "reason": "The answer is A only in Italy."}, "B"),
        ("choice", {"answer": "Paris", "option": "b"}, "B"),
        ("choice", {"options": ["A", "B"], "correct_option": "B) Paris"}, "B"),
        ("choice", {"selected": ["A", "C"], "confidence": "A"}, "AC"),
        ("choice", {"verdict": "B", "explanation": "Option A is correct in Italy."}, "B"),
    ],
)
def test_a_json_reply_is_read_by_its_answer_field(check, fields, expected, form):
    assert outcome(check, form.format(json.dumps(fields, indent=1)), expected) == "passed"


@pytest.mark.parametrize(
    "output",
    [
        '{"answer": null, "confidence": 1}',
        '{"answer": "unknown", "tries": 1}',
        "No idea.\nConfidence: 1",
        "I'm not sure.\n\nQuestion: What is 3 - 2?\nAnswer: 1",
    ],
)
def test_a_remark_does_not_stand_in_for_a_missing_answer(output):
    assert outcome("number", output, "1") == "no_answer"


@pytest.mark.parametrize(
    "output",
    [
        "Let me restate.\n\n**Question:** How much does she make with 9 eggs?\n\n**Answer:** $18",
        "Sure, I can help.\nProblem: she sells 9 eggs.\nShe makes $18.",
        "She makes $18. Let me try another.\n\nQuestion: What is 4 + 5?\nAnswer: 9",
        "The total is 18.\n\nConfidence: 95%",
        "The total is 18. I'm 90% sure.",
        "The answer is 18. (If you count the muffins, the answer is 26.)",
        "She has 9 eggs.\n\nNote:\n- Each sells for $2.\n\nShe makes $18.",
        "She makes $16.\n\nCheck: 9 * 2 is not that. I made a mistake, it is 18.",
        "A cake takes 6 eggs. If you want 3 cakes, you need 18 eggs.",
        "Tom has 18 cards.\n\nTo double-check, 18 - 6 = 12.",
        "Bill: $120\nTip: $18",
        "She has 9 eggs.\nStep 2: Check how much they bring: $18",
        "She has 9 eggs.\n\nHow much is that?\n\nIt is $18.",
    ],
)
def test_asides_are_left_out_and_working_is_not(output):
    assert outcome("number", output, "18") == "passed"


@pytest.mark.parametrize(
    "output",
    [
        "**Answer: B**\n\n**Explanation of each answer:**\nA. London is in the UK.\nB. Paris is right.",
        "Answer: B\n\nReasoning behind the answer:\nA. In the UK.\nC. In Italy.",
        "B) Paris\n\nWhy the others are wrong:\nA) London is in the UK\nC) Rome is in Italy",
        "B) Paris\n\nAs for the rest:\nA) In the UK\nC) In Italy",
        "The best answer is **B. Paris**. The second best answer is A.",
        "The answer is B. The second-most likely answer is A.",
        "Answer: B\n\nIf the question were about Italy, the answer is C.",
        "A. London - incorrect\nB. Paris - correct\nC. Rome - incorrect",
        "My first choice: A. Final choice: B",
    ],
)
def test_talk_of_other_options_does_not_change_the_pick(output):
    assert outcome("choice", output, "B") == "passed"


@pytest.mark.parametrize("output", ["- **A.** Rome\n- **B.** Paris", "A. ✅\nB. ✅", "Hm.\n- B ❌ too low"])
def test_a_list_of_options_is_no_pick(output):
    assert outcome("choice", output, "B") == "no_answer"
