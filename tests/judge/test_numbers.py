from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import UsageError, judge
from evalmill.judge.numbers import last_number
from support.grading import grade, outcome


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
        ("1,2,3", "3"),
        ("-12 500.5", "-12500.5"),
        ("150 000", "150000"),
        ("100 200", "200"),
        ("1 2 300", "300"),
        ("100, 200", "200"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("-$ 5", "-5"),
        (r"-\$5", "-5"),
        ("It is −7", "-7"),
        ("x = - 7", "-7"),
        ("x=-7", "-7"),
        ("(-7)", "-7"),
        ("10-7", "7"),
        ("10 - 7", "7"),
        ("(3+4)-7", "7"),
        ("pages 3–7", "7"),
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
        ("on 3/4/2020", "2020"),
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
        ("**10**-**7**", "7"),
        ("10-**7**", "7"),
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
        ("3x5", "5"),
        ("3 x5", "5"),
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
        ("1/0", "0", "no_answer"),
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
    st.text(max_size=20),
    PROSE,
)
def test_a_written_number_is_read_back(value, form, before, after):
    assert last_number(f"{before} gives: {form.format(value)}{after}").value == value


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(1, 99))
def test_equal_fractions_agree_and_others_do_not(top, bottom, factor):
    written = f"\\frac{{{top * factor}}}{{{bottom * factor}}}"
    assert last_number(written) == last_number(str(Fraction(top, bottom)))
    assert last_number(written) != last_number(f"{top + 1}/{bottom}")


PIECES = [*"0019 ,.-/^e%{}$(½−٤m'", "\\frac", "\\times 10^", "{,}", " million", "999"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text())
def test_any_text_gives_a_finite_number_or_none(text):
    found = last_number(text)
    assert found is None or (
        found.value.is_finite() and outcome("number:relative=0.1", text, text) == "passed"
    )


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
