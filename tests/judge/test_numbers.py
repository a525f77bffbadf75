import re
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import UsageError, judge
from evalmill.judge.expressions import numeral
from evalmill.judge.numbers import final_expression
from evalmill.records import Task
from support.grading import grade, grader, outcome, verdict_on


def last_number(text):
    return numeral(re.split("[=≈]", final_expression(text) or "")[-1].strip())


@pytest.mark.parametrize("check", ["number", "exact", "contains"])
@pytest.mark.parametrize(
    ("output", "expected"),
    [("25", "5"), ("5", "-5"), ("-5", "5"), ("33.14", "3.14"), ("5.5", "5"), ("1,234", "234"), (".5", "5")],
)
def test_part_of_a_number_is_not_that_number(check, output, expected):
    assert outcome(check, output, expected) == "failed"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$29.00.", "29"),
        ("72, in total, so", "72"),
        ("1,234", "1234"),
        ("out of 100, 20%", "20"),
        ("It is **1,234,567.89** dollars", "1234567.89"),
        ("₹1,00,000", "100000"),
        ("CHF 1'234", "1234"),
        ("1\u202f234\u202f567 €", "1234567"),
        (r"\boxed{1{,}234}", "1234"),
        (r"$10,\!000$", "10000"),
        ("3,14", "3.14"),
        ("1.234,56 €", "1234.56"),
        ("-12 500.5", "-12500.5"),
        ("150 000", "150000"),
        ("100 200", "200"),
        ("1 2 300", "300"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("-$ 5", "-5"),
        (r"-\$5", "-5"),
        ("It is −7", "-7"),
        ("x = - 7", "-7"),
        ("x=-7", "-7"),
        ("(-7)", "-7"),
        ("COVID-19", "19"),
        ("Steps:\n- 7 apples", "7"),
        ("about .5", ".5"),
        ("so...5", "5"),
        ("That is the end.5", "5"),
        ("3/4 of it", ".75"),
        ("3 / 4", ".75"),
        ("-3/4", "-.75"),
        ("2 1/2 cups", "2.5"),
        ("2½", "2.5"),
        ("2 ½", "2.5"),
        ("-½", "-.5"),
        (r"\frac{3}{4}", ".75"),
        (r"-\dfrac{3}{4}", "-.75"),
        (r"\frac{-3}{4}", "-.75"),
        (r"2\frac12", "2.5"),
        ("$5/day", "5"),
        ("1.5e3", "1500"),
        ("2E-2", ".02"),
        (r"1.5 \times 10^{3}", "1500"),
        ("1.5 × 10^-3", ".0015"),
        ("2^10", "1024"),
        ("25 m^2", "25"),
        (r"25 \text{ cm}^{2}", "25"),
        ("25 m²", "25"),
        ("答案是-42。", "-42"),
        ("４２", "42"),
        ("-**5**", "-5"),
        ("It is **-**5", "-5"),
        ("−*5*", "-5"),
        ("-`5`", "-5"),
        ("-\\textbf{5}", "-5"),
        ("-\\boxed{.5}", "-.5"),
        ("-**$5**", "-5"),
        ("-$**5**", "-5"),
        ("-<b>5</b>", "-5"),
        ("- **5** apples", "5"),
        ("0,500", "0.5"),
        ("-0,0625", "-.0625"),
        ("0{,}500", ".5"),
        ("10,500", "10500"),
        ("0 500", "500"),
        ("5 kg of CO2", "5"),
        ("5 mol of H2SO4.", "5"),
        ("5 g of Ca(OH)2", "5"),
        ("5 kg of $\\text{CO}_{2}$", "5"),
        ("5 kg of CO_2", "5"),
        ("5 kg of CO<sub>2</sub>", "5"),
        ("25 m2", "25"),
        ("25cm3", "25"),
        ("-5 for x1", "-5"),
        ("1 cost Rs500", "500"),
        ("x\\approx5", "5"),
        ("is _5_", "5"),
        ("٤٢", "42"),
        ("9 * 2 = <<9*2=18>>18\n#### 18", "18"),
    ],
)
def test_reads_the_last_number(text, value):
    assert last_number(text).value == Decimal(value)


@pytest.mark.parametrize(
    ("output", "expected", "status"),
    [
        ("out of 100, 20%", "20%", "passed"),
        ("out of 100, 20%", "20", "passed"),
        ("out of 100, 20%", "100", "failed"),
        ("20 percent", "0.2", "passed"),
        ("0.2", r"20\%", "passed"),
        ("1/5", "20%", "passed"),
        ("200%", "2", "failed"),
        ("50%", "0.5%", "failed"),
        ("$1.5 million", "1,500,000", "passed"),
        ("1.5 million", "1.5", "passed"),
        ("1.5 million", "1.5 billion", "failed"),
        ("2/6", "1/3", "passed"),
        ("0.33", "1/3", "failed"),
        ("1/2", "2", "failed"),
        ("9007199254740993", "9007199254740992", "failed"),
        ("1" * 90 + "2", "1" * 91, "failed"),
        ("0.0", "0", "passed"),
        ("It is 8", ["7", "eight", "8"], "passed"),
        ("I cannot say", "8", "no_answer"),
        ("1/0", "0", "failed"),
        ("It gives off CO2", "2", "no_answer"),
        ("**1.5** million", "1,500,000", "passed"),
    ],
)
def test_compares_by_value(output, expected, status):
    assert outcome("number", output, expected) == status


def test_tolerance_is_inclusive_and_free_of_float_error():
    assert outcome(judge.number(tolerance=0.1), "0.8", "0.7") == "passed"
    assert outcome(judge.number(tolerance=0.1), "0.8001", "0.7") == "failed"
    assert outcome(judge.number(relative=0.01), "-1010", "-1000") == "passed"
    assert outcome(judge.number(relative=0.01), "-1011", "-1000") == "failed"


def test_the_reason_shows_both_numbers():
    assert grade("number", "out of 100, 20%", "#### 1,000").scores[0].reason == "Got 20%; expected 1000."


def test_an_expected_value_without_a_number_is_refused():
    with pytest.raises(UsageError, match="no number in the expected value 'Paris'"):
        grade("number", "5", "Paris")


PROSE = st.text("abcdefxE ,.!?\n*$", max_size=20)


@given(
    st.decimals(-(10**15), 10**15, places=3) | st.integers(-(10**30), 10**30).map(Decimal),
    st.sampled_from(["{:f}", "{:,f}", "${:,f}", "**{:f}**", "({:,f})", "\\boxed{{{:f}}}"]),
    st.text("ab 12.,-=(", max_size=20),
    PROSE,
)
def test_a_written_number_is_read_back(value, form, before, after):
    assert last_number(f"{before} gives: {form.format(value)} ok{after}").value == value


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(1, 99))
def test_equal_fractions_agree_and_others_do_not(top, bottom, factor):
    written = f"\\frac{{{top * factor}}}{{{bottom * factor}}}"
    assert last_number(written) == last_number(str(Fraction(top, bottom)))
    assert last_number(written) != last_number(f"{top + 1}/{bottom}")


PIECES = [*"0019 ,.-/^e%{}$(½−٤m'", "\\frac", "\\times 10^", "{,}", " million", "999"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text())
def test_any_text_gives_a_finite_number_or_none(text):
    found = last_number(text)
    assert found is None or found.value.is_finite()
    assert outcome("number:relative=0.1", text, "5") in ("passed", "failed", "no_answer")


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("3:30", "At 03:30 pm.", "At 4:30."),
        ("It leaves at 3:30 pm", "3:30", "13:30"),
        ("2024-01-31", "On **2024-01-31**", "2023-01-31"),
        ("1.2.3", "Version 1.2.3.", "9.2.3"),
        ("3-5", "3 - 5 days", "4-5 days"),
        (r"$2\sqrt{3}$", "2 √3", r"5\sqrt{3}"),
        (r"\sqrt{3}", r"\boxed{\sqrt 3}", "3"),
        (r"2\pi", "2π", "2"),
    ],
)
def test_a_part_of_a_time_date_or_root_does_not_pass_for_the_whole(expected, right, wrong):
    assert [outcome("number", answer, expected) for answer in (right, wrong)] == ["passed", "failed"]


def test_a_sum_that_leads_to_the_expected_number_need_not_be_repeated():
    assert outcome("number", "2", "5-3=2") == "passed"


@pytest.mark.parametrize(
    "output",
    [
        r"She earns $\boxed{36}$ dollars in 3 days.",
        r"So \(\boxed{\text{\$}36}\), over 3 days",
        r"\[ \boxed{36 \text{ dollars}} \] in 3 days",
        r"$\boxed 36$ in 3 days",
        r"\boxed{x = 36} for n = 3",
        r"First \boxed{3}. Wait, no. Then \boxed{36}, in 3 days.",
        r"It takes \boxed{3} days. Final answer: 36",
        "<|begin_of_box|>36<|end_of_box|> in 3 days",
        "Answer: 36\n\nCheck: 108 / 36 = 3.",
        "Answer: 36 dollars\nThat is 108 / 36 = 3 days.\nDone in 3.",
        "The answer is 36 dollars in 3 days.",
        "The answer is $36, since 108 / 36 = 3.",
        "The answer is 36 (108 / 36 = 3).",
        "The answer is 12 × 3 = 36. It takes 3 days.",
        "The answer is approximately 36. Confidence: 3",
        "The final answer to the question is: **36**\n\nSteps: 3",
        "The answer is 36. If she rested, the answer would be 3.",
        "The answer is 36. To check the answer: 3 * 12.",
        "The answer is 36. If the answer is 3, she is underpaid.",
        "**Final Answer:** $36 for 3 days",
        "### Final Answer\n\n36\n\n(3 days)",
        "Final answer:\n\\[\n36\n\\]\nin 3 days",
        "**Answer:** She earns **$36** in 3 days.",
        "Final answer: She earns $36.\nI hope these 3 steps help.",
        "#### 36\nThat took 3 steps.",
        "#### 3. Add it up\nShe has 36.",
        "<answer>36</answer> 3",
        '{"answer": 36, "steps": 3}',
        '{"final_answer": "36", "steps": 3}',
        "She earns **$36** in 3 days.",
        "The total is **36 dollars**.\n\nShe needs 3 days for it.",
        "**Step 3:** add.\n**3. Total**\nShe has 36.",
        "She works **3** days, so she earns 36.",
        "36\n\nShe works for 3 days.",
        "She earns 36.\n\nNote: she works 3 days.",
        "She earns $36 (12 * 3).",
        "She earns $36 (in 3 days).",
        "She earns $36 [3].",
        "The answer is 3 times 12, which is 36.",
        "It is 36, not 3.",
        "Answer: 3 days at 12 each is what she works. So she earns 36.",
        "Answer: Let's think. She works 3 days.\nThat makes 36.",
        "Answer:\n1. She works 3 days.\n2. She earns 36.",
        "Answer: 1 + 2 = 3 days. 3 * 12 = 36 dollars.",
        "The answer is 3. Wait, no: 3 * 12 = 36.",
        "12 + 3 = 15 and 15 + 21 = 36",
        "With x = 3, y = 36.",
        "Die Antwort lautet 36 Euro in 3 Tagen.",
        "La respuesta es 36 en 3 días.",
        "Réponse : 36 euros en 3 jours",
        "Ответ: 36 рублей за 3 дня",
        "答案是36元，共3天。",
        "答えは36です。3日かかります。",
        "정답은 36입니다. 3일 걸립니다.",
        "The answer is 36.\n\nQuestion: What is 1 + 2?\nThe answer is 3.",
        "She earns 36.\n\nQ: Tom has 1 cat and gets 2. How many now?\nA: 3",
        "36\n\n### Problem 2\nAdd 1 and 2.\n\\boxed{3}",
        "#### 36<|endoftext|>Add 1 and 2. #### 3",
        "Question: What is 12 * 3?\nAnswer: 36",
    ],
)
def test_the_final_answer_wins_over_other_numbers(output):
    assert [outcome("number", output, expected) for expected in ("36", "3")] == ["passed", "failed"]


def test_a_reply_may_repeat_its_own_question_before_it_answers():
    task = Task("She gets 12 a day. How much does she earn in 3 days?", "36")
    reply = "Given: 12 a day\n\n**Question:** How much does she earn?\n\nIt is 36."
    assert verdict_on(grader("number"), task, reply).status == "passed"


@pytest.mark.parametrize(
    ("output", "right", "wrong"),
    [
        ("Son 1.250.000 euros.", "1250000", "0"),
        ("R$ 1.250.000,75", "1250000.75", "75"),
        ("Es sind 70.000 Euro.", "70000", "0"),
        ("It weighs 1.250 kg.", "1.25", "1250"),
        ("1 250 000,5", "1250000.5", "5"),
        ("3,1416", "3.1416", "1416"),
        ("利润是7万美元。", "70000", "7"),
        ("1.5亿", "150000000", "1.5"),
        ("1億2千万円", "120000000", "2"),
        ("3万5000人", "35000", "5000"),
        ("1万5", "15000", "5"),
        ("7만 5천 원", "75000", "5"),
        ("重5千克", "5", "5000"),
        (r"\boxed{7}万", "70000", "7"),
        (r"$\boxed{1.5}$ million", "1500000", "15"),
        (r"\boxed{20}\%", "0.2", "2"),
        ("2,5 Millionen", "2500000", "5"),
        ("₹3 lakh", "300000", "30"),
        ("$50k", "50000", "50"),
        ("١٢٬٥٠٠", "12500", "500"),
        ("1.5 × 10³", "1500", "10"),
        (r"\boxed{45^\circ}", "45", "4"),
        (r"\boxed{25\text{ cm}^2}", "25", "2"),
        ("It goes 9.8 m/s^2", "9.8", "2"),
        ("It is 5m long", "5", "5000000"),
        ("It is 3x faster", "3", "1"),
        ("It is 1/2 or 0.5", "0.5", "2"),
        (r"It is $11,\! 111$.", "11111", "111"),
        ("1/3 ≈ 0.33", "1/3", "3"),
    ],
)
def test_reads_groupings_multipliers_and_units(output, right, wrong):
    assert [outcome("number", output, expected) for expected in (right, wrong)] == ["passed", "failed"]


def test_a_question_may_ask_for_a_count_of_ten_thousands():
    assert verdict_on(grader("number"), Task("利润是多少万元？", "7"), "利润是7万元。").status == "passed"


NOT_PLAIN = [
    *(
        "5π/2",
        r"\frac{5\pi}{2}",
        "2-5i",
        "2 + 5i",
        "5i",
        "(4, 5)",
        "[2, 5)",
        r"\{2, 5\}",
        r"\sqrt{2}",
        "sqrt(2)",
    ),
    *(
        r"5\sqrt{2}",
        "5 √2",
        r"\frac{\sqrt{5}}{2}",
        r"\frac{5}{x}",
        "2x + 5",
        "5x^2",
        "x^2",
        "2^x",
        "e^{2}",
        "2:5",
    ),
    *(
        "2-5",
        "2, 5",
        "1,2,5",
        "2 or 5",
        "2 and 5",
        r"2 \pm 5",
        "x < 5",
        r"2 \le x \le 5",
        r"\log_2 5",
        "ln(2)",
    ),
    *("2x + 3y = 5", "5_2", r"(2, \infty)", r"\begin{pmatrix} 2 \\ 5 \end{pmatrix}", "2x5", "2/5/2"),
]


@pytest.mark.parametrize("value", NOT_PLAIN)
@pytest.mark.parametrize(
    "form", ["{}", "\\boxed{{{}}}", "The answer is ${}$.", "We get **{}**.", "We get {}."]
)
def test_what_is_no_plain_number_is_compared_whole(value, form):
    assert outcome("number", form.format(value), value) == "passed"
    for part in re.findall(r"\d", value):
        assert outcome("number", form.format(value), part) == "failed"
        assert outcome("number", form.format(part), value) == "failed"
        assert outcome("number", form.format(value.replace(part, "7", 1)), value) == "failed"


@pytest.mark.parametrize(
    "output",
    [
        *(r"\boxed{2} or \boxed{5}", r"$\boxed{2}$ and $\boxed{5}$", r"\boxed{5!}", r"5 gives \boxed{x + y}"),
        *("x = 2 or x = 5", "The answer is 5 hours 2 minutes.", "The answer is 5 days or 2 days."),
        *("I tried 5.\nAnswer: cannot be determined", r"\boxed{5}\pi", "The answer is not 5."),
    ],
)
def test_a_number_that_is_not_the_whole_answer_does_not_pass(output):
    assert "passed" not in (outcome("number", output, "2"), outcome("number", output, "5"))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("3π/2", r"\frac{3\pi}{2}"),
        ("3*pi/2", r"\dfrac{3 \pi}{2}"),
        ("(3,π/2)", r"\left( 3, \frac{\pi}{2} \right)"),
        ("z = 6 − 5i", "6-5i"),
        ("x² + 1", "x^2+1"),
        (r"\sqrt{2} \approx 1.414", "√2"),
        (r"\boxed{\text{east}}", r"\text{east}"),
    ],
)
def test_spacing_and_latex_do_not_change_an_expression(output, expected):
    assert outcome("number", output, expected) == "passed"


@pytest.mark.parametrize("expected", ["5 apples in 3 days", "It opens at 9 and shuts at 5."])
def test_an_expected_value_with_several_numbers_is_refused_until_it_states_one(expected):
    with pytest.raises(UsageError, match=r"several numbers.*after '####'"):
        grade("number", "5", expected)
    assert outcome("number", "5", f"{expected}\n#### 5") == "passed"


@pytest.mark.parametrize(
    ("output", "expected", "status"),
    [
        ("It is 5 km.", "5 m", "failed"),
        ("The answer is **90** minutes", "90 seconds", "failed"),
        ("20 °F", "20°C", "failed"),
        ("5 kg", "5 metres", "failed"),
        ("It is 0.005 km.", "5 m", "passed"),
        ("1.5 hours", "90 min", "passed"),
        ("5 Meters", "5 m", "passed"),
        ("5", "5 m", "passed"),
        ("5 km", "5", "passed"),
        ("5 km/h", "5 km per hour", "passed"),
    ],
)
def test_a_unit_counts_where_both_sides_give_one(output, expected, status):
    assert outcome("number", output, expected) == status


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("She makes $18 from selling 9 eggs.", "18"),
        ("That comes to 36 dollars in 3 days.", "36"),
        ("He gets 27 eggs over 3 days from the 9 hens.", "27"),
        ("With 12 left, each gets 3.", "3"),
        ("The 27 eggs fit in 5 boxes.", "5"),
        ("It is done in 3 days.", "3"),
        ("The answer is more than 5.", None),
        ("I cannot determine the price of the 9 eggs.", None),
        ("I can't tell for sure, but it is about 18.", "18"),
    ],
)
def test_a_number_that_only_recalls_the_question_or_bounds_the_answer_is_not_the_answer(reply, read):
    assert final_expression(reply, "9 hens lay for 3 days, and 9 eggs are sold.") == read
