import json
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
from pytest import approx
from scipy import stats as scipy

import evalmill as mill
from evalmill.aggregate.summary import summarize
from evalmill.aggregate.variant_ref import choose_sides
from evalmill.config.gates import GateSettings
from evalmill.reports import check_outputs
from evalmill.store.manifest import VariantRecord
from support.runs import row, rows, write_run

BEFORE = "P" * 69 + "F" * 10 + "P" + "F" * 20
AFTER = "P" * 69 + "P" * 10 + "F" + "F" * 20


def compared(a, b, **options):
    return mill.load(write_run("a", a, **options)).compare(write_run("b", b, **options))


def test_pairing_finds_what_an_unpaired_test_misses(evalmill):
    write_run("a", rows(BEFORE))
    write_run("b", rows(AFTER)[::-1])
    found = json.loads(evalmill("compare", "a", "b", "--json").stdout)
    assert (found["paired"], found["only_a"], found["only_b"], found["verdict"]) == (100, 1, 10, "better")
    assert (found["difference"], found["p_value"]) == (approx(0.09), approx(0.0117, abs=5e-5))
    assert found["flipped"] == {"only_a": ["t79"], "only_b": [f"t{task}" for task in range(69, 79)]}
    assert found["kappa"] == approx((0.89 - 0.616) / (1 - 0.616))
    assert "B is worse than A." in evalmill("compare", "b", "a").stdout


def test_the_two_gsm8k_models_differ_as_published(evalmill, shared_data):
    for name, model in (("a", "6b_verification"), ("b", "175b_finetuning")):
        fields = ("--field", f"output={model}.solution", "--field", "expected=ground_truth")
        cases = shared_data / "gsm8k/solutions.jsonl"
        evalmill("run", cases, "--agent", "recorded", "--check", "number", *fields, "--out", name)
    found = json.loads(evalmill("compare", "a", "b", "--json").stdout)
    assert (found["paired"], found["only_a"], found["only_b"], found["verdict"]) == (1319, 209, 152, "worse")
    assert found["p_value"] == approx(0.00315, abs=5e-6)


def test_a_task_whose_input_differs_is_not_paired():
    found = compared(rows("PPF"), [row(0), row(1, "F", input="edited"), row(7)])
    keys = ("paired", "only_a", "input_differs", "absent_from_a", "absent_from_b")
    assert [found[key] for key in keys] == [1, 0, 1, 1, 1]


def test_nothing_in_common_is_inconclusive(evalmill):
    found = compared(rows("PP"), rows("FF", input="other"))
    assert (found["paired"], found["difference"], found["kappa"], found["verdict"]) == (
        0,
        None,
        None,
        "inconclusive",
    )
    assert "no task was scored by both" in evalmill("compare", "a", "b").stdout


@pytest.mark.parametrize(
    ("more_a", "more_b", "verdict"),
    [
        ("P", "E", "better"),
        ("P" * 9, "E" * 9, "inconclusive"),
        ("F" * 9, "E" * 9, "better"),
        ("P" * 9, "." * 9, "inconclusive"),
        ("." * 9, "P" * 9, "better"),
        ("." * 9, "." * 9, "inconclusive"),
    ],
)
def test_missing_rows_that_could_reverse_it_leave_it_inconclusive(more_a, more_b, verdict):
    found = compared(rows(BEFORE + more_a), rows(AFTER + more_b), total=100 + len(more_a))
    assert (found["verdict"], found["undecided_by_missing"]) == (verdict, verdict == "inconclusive")
    assert mill.load("b").compare("a")["verdict"] == {"better": "worse"}.get(verdict, verdict)


@pytest.mark.parametrize(("more_a", "more_b"), list(product(["P.", "FE", ".."], ["E.", ".F", "PP"])))
def test_a_verdict_stands_just_when_every_way_of_filling_the_gaps_agrees(more_a, more_b):
    found = compared(rows("F" * 8 + more_a), rows("P" * 8 + more_b), total=10)
    fillings = product(*("PF" if each in ".E" else each for each in more_a + more_b))
    pairs = [list(zip(each[:2], each[2:], strict=True)) for each in fillings]
    flips = [(each.count(("P", "F")), 8 + each.count(("F", "P"))) for each in pairs]
    agrees = all(scipy.binomtest(only_a, only_a + only_b).pvalue < 0.05 for only_a, only_b in flips)
    assert found["verdict"] == ("better" if agrees else "inconclusive")


def test_a_smaller_complete_run_has_no_missing_rows():
    assert compared(rows(BEFORE + "P" * 500), rows(AFTER))["verdict"] == "better"


def test_repeats_are_compared_by_task():
    a, b = ["PFF", "PPF", "FFF", "PPP", "PFE"], ["PPP", "PFF", "PPF", "PPP", "PPP"]
    found = compared(rows(a), rows(b))
    wanted = scipy.ttest_rel([1, 1 / 3, 2 / 3, 1, 1], [1 / 3, 2 / 3, 0, 1, 1 / 2])
    assert (found["paired"], found["only_a"], found["only_b"]) == (5, 1, 3)
    assert (found["p_value"], found["interval"]) == (
        approx(wanted.pvalue),
        approx(wanted.confidence_interval()),
    )
    assert mill.load("a").compare("a")["kappa"] == 1


def test_cost_and_latency_are_over_the_paired_tasks_and_null_if_unknown():
    a = [row(0, cost_usd=1, latency_s=2), row(1, cost_usd=2, latency_s=4), row(2, cost_usd=50, latency_s=50)]
    found = compared(a, [row(0, cost_usd=1, latency_s=1), row(1, latency_s=1), row(2, "E")])
    assert found["cost_usd"] == {"a": 3, "b": None, "change": None}
    assert found["latency_s"] == {"a": 3, "b": 1, "change": -2}


def test_changed_tool_sequences_are_listed(evalmill):
    def calls(sequences, first_step):
        return [
            {
                "variant": "m",
                "task_id": f"t{task}",
                "repeat": 0,
                "step": step,
                "kind": "tool_call",
                "name": name,
            }
            for task, names in enumerate(sequences)
            for step, name in enumerate(names, first_step)
        ]

    write_run("a", rows("PPPPP"), traces=calls(["xy", "xyyx", "", "x", "x"], 2))
    write_run("b", rows("PPPPE"), traces=calls(["xy", "yxxy", "z", "xxx", ""], 5))
    tools = mill.load("a").compare("b")["tools"]
    changes = {task["task_id"]: ("".join(task["a"]), "".join(task["b"])) for task in tools["tasks"]}
    assert (tools["changed"], changes) == (3, {"t1": ("xyyx", "yxxy"), "t2": ("", "z"), "t3": ("x", "xxx")})
    assert "y > x > x > y" in evalmill("compare", "a", "b").stdout


@pytest.fixture
def variants():
    write_run("two", rows("P", variant="x/one") + rows("P", variant="x/b:8b"))
    write_run("one", rows("P", variant="x/b:8b"))
    write_run("other", rows("P", variant="y/it's"))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("two", "two x/one two x/b:8b"),
        ("two two", "two x/one two x/b:8b"),
        ("two x/b:8b one", "two x/b:8b two x/one"),
        ("two:b:8b other", "two x/b:8b other y/it's"),
        ("two one", "two x/b:8b one x/b:8b"),
    ],
)
def test_the_obvious_sides_need_no_syntax(variants, names, wanted):
    [pair], _ = choose_sides(names.split())
    assert [str(part) for side in pair for part in side] == wanted.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("one", "not two variants"),
        ("two other", "two:VARIANT"),
        ("two:x/on one", "Did you mean"),
        ("no one", "not a run"),
    ],
)
def test_unclear_sides_are_refused(variants, names, message):
    with pytest.raises(mill.UsageError, match=message):
        choose_sides(names.split())


@pytest.mark.parametrize(
    ("baseline", "now", "gate", "code"),
    [
        (AFTER, BEFORE, None, 1),
        (BEFORE, AFTER, None, 0),
        (BEFORE, "F" + BEFORE[1:], None, 0),
        (BEFORE, AFTER, 0.9, 1),
        (BEFORE, AFTER + "E", None, 3),
        (AFTER + "E" * 9, BEFORE + "P" * 9, None, 3),
        ("PPPPP", "FFFFF", None, 1),
        ("PPPPP", "PPPPF", None, 1),
        ("PPPPF", "FPPPP", None, 0),
        ("PPPPPP", "PPPPPF", None, 1),
        ("P" * 8, "PPPFFFFF", None, 1),
        ("P" * 10, "P" * 9 + "F", None, 0),
        ("P" * 30, "P" * 27 + "FFF", None, 0),
        ("P" * 30, "P" * 26 + "FFFF", None, 1),
        ("PPPPFF" * 5, "FFPPFP" * 5, None, 1),
        ("P" * 8 + "EE", "PPPFFFFF" + "PP", None, 1),
        (["PP"] * 3, ["FF"] * 3, None, 1),
        (["PP"] * 3, ["PP", "PP", "PF"], None, 1),
        (["P" * 10] * 3, ["P" * 10, "P" * 9 + "F", "P" * 8 + "FF"], None, 0),
    ],
)
def test_a_baseline_fails_a_real_regression_and_not_noise(baseline, now, gate, code):
    write_run("base", rows(baseline, variant="old"))
    summary = summarize(write_run("now", rows(now)), GateSettings(baseline="base", min_pass_rate=gate))
    assert summary["exit_code"] == code


def test_a_missed_baseline_says_what_was_not_paired_and_how_to_see_the_tasks(evalmill):
    write_run("base", rows("P" * 9))
    write_run("now", [*rows("PFPPP"), *(row(task, input="reworded") for task in range(5, 9))])
    [gate] = summarize(Path("now"), GateSettings(baseline="base"))["gates"]
    assert (gate["met"], "4 tasks not paired" in gate["message"]) == (False, True)
    shown = evalmill(*shlex.split(gate["message"].partition("evalmill ")[2])).stdout
    assert "A          t1    question 1" in shown


def test_a_baseline_that_compares_nothing_is_never_met():
    write_run("base", rows("PP", input="other"))
    write_run("now", rows("PP"), settings={"baseline": "base"})
    assert mill.load("now").exit_code == 3
    shutil.rmtree("base")
    assert (mill.load("now").exit_code, mill.load("now").summary["variants"][0]["passed"]) == (3, 2)


def test_very_long_inputs_are_still_paired():
    results = [row(task, input=f"{task}" + "x" * 600_000) for task in range(100)]
    folder = write_run("base", results)
    summary = summarize(shutil.copytree(folder, folder.with_name("now")), GateSettings(baseline="base"))
    assert summary["gates"][0]["comparison"]["paired"] == 100


def test_a_useless_baseline_is_refused_up_front(variants):
    write_run("empty", rows("EE"))
    for baseline, message in (("nowhere", "not a run"), ("empty", "no verdict"), ("two", "two:VARIANT")):
        with pytest.raises(mill.UsageError, match=message):
            check_outputs(GateSettings(baseline=baseline), [VariantRecord("new", 1, {})])


def prompted(name, template, cases):
    def agent(text):
        return "yes" if "nicely" in text else "no"

    return mill.Eval(cases, agent=agent, checks=["exact"], template=template).run(name)


def questions(field="question", *, ids=True, edited=()):
    return [
        {field: f"Why {n}{'!' * (n in edited)}?", "topic": "t", "expected": "yes"}
        | ({"id": n} if ids else {})
        for n in range(8)
    ]


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("first", ["Q: {question}", "Q: {input}", None])
def test_two_prompts_over_the_same_cases_are_paired(first, ids):
    a = prompted("a", first, questions(ids=ids))
    b = prompted("b", "Ask nicely: {input}", questions(ids=ids))
    found = a.compare(b)
    assert (found["paired"], found["only_b"], found["verdict"]) == (8, 8, "better")
    [gate] = summarize(a.path, GateSettings(baseline="b", min_pass_rate=0))["gates"]
    assert (gate["comparison"]["paired"], gate["met"]) == (8, False)


@pytest.mark.parametrize("first", ["{topic}: {question}", "Q: {input}", "nicely: {input}", None])
def test_an_edited_case_is_not_paired_whatever_the_prompts(first):
    a = prompted("a", first, questions())
    found = a.compare(prompted("b", "nicely: {input}", questions(edited=(2, 5))))
    assert (found["paired"], found["input_differs"]) == (6, 2)


@pytest.mark.parametrize(
    ("used", "one", "other"),
    [
        ("{x} {y}", {"x": "1", "y": "2"}, {"x": "2", "y": "1"}),
        ("{category}", {"category": "c"}, {"category": "d"}),
        ("{user_data.name}", {"user_data": {"name": "c"}}, {"user_data": {"name": "d"}}),
        ("", {"image": "https://example.com/1.png"}, {"image": "https://example.com/2.png"}),
    ],
)
def test_all_that_a_prompt_is_made_from_must_be_the_same(used, one, other):
    [case, *_] = questions()
    a = prompted("a", f"A {{question}} {used}", [case | one])
    assert a.compare(prompted("b", f"B {{question}} {used}", [case | other]))["input_differs"] == 1
