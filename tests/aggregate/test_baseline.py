"""The baseline gate: how far a run may fall, what is compared with what, and what each report says."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from evalmill import Eval, UsageError, load, resume
from evalmill.aggregate.sequential import Decider
from evalmill.aggregate.summary import summarize
from evalmill.cli.commands import compare, report
from evalmill.config.gates import GateSettings
from evalmill.reports.viewer.overview import overview
from support.driving import sum_cases, write_cases
from support.runs import row, rows, write_run

CASES = [{"id": n, "question": f"Why {n}?", "expected": "yes", "category": f"c{n % 4}"} for n in range(12)]


def command(module, *args):
    done = CliRunner().invoke(module.command, args, standalone_mode=False, catch_exceptions=False)
    return done.return_value, done.stdout


def every_report(folder):
    """The exit code, and what the terminal, each file and the viewer say."""
    files = ["r.md", "r.xml", "r.json", "r.html"]
    code, shown = command(report, folder, *(f"--output={name}" for name in files))
    return code, [shown, *(Path(name).read_text() for name in files), json.dumps(overview(Path(folder)))]


def junit_cases():
    root = ElementTree.parse("r.xml").getroot()
    for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        assert int(root.get(count)) == len(root.findall(f".//{tag}"))
    return {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}


def polite(text):
    return "no" if "rudely" in text else "yes"


def run(folder, cases=CASES, **options):
    return Eval(cases, **{"agent": polite, "checks": "exact", **options}).run(folder)


def pairs(summary):
    return {gate["variant"]: gate["comparison"]["a"]["variant"] for gate in summary["gates"]}


def test_a_large_fall_misses_the_gate_in_every_report_though_it_is_not_significant():
    write_run("base", rows("P" * 8))
    write_run("now", rows("PPPFFFFF"), settings={"baseline": "base"})
    code, texts = every_report("now")
    assert code == 1 and all("of more than --max-drop 0.1" in text for text in texts)
    assert junit_cases()["(baseline)"] == ["failure"]
    codes = [command(report, "now", "--max-drop", most)[0] for most in ("0", ".6", "0.625", "1")]
    assert codes == [1, 1, 0, 0]
    with pytest.raises(UsageError, match="from 0 to 1"):
        command(report, "now", "--max-drop", "10")


def test_a_significant_fall_misses_the_gate_whatever_drop_is_allowed():
    write_run("base", rows("P" * 8))
    assert (
        summarize(write_run("now", rows("F" * 8)), GateSettings(baseline="base", max_drop=1))["exit_code"]
        == 1
    )


def test_the_allowed_drop_is_a_config_key_and_a_keyword_and_stays_with_the_run():
    run("base")
    write_cases("c.jsonl", [case | {"expected": "no"} if case["id"] < 3 else case for case in CASES])
    Path("eval.yaml").write_text("cases: c.jsonl\ncheck: exact\nbaseline: base\nmax-drop: 0.3\n")
    assert run("now", "eval.yaml").exit_code == load("now").exit_code == 0
    assert resume("now", max_drop=0.2).exit_code == load("now").exit_code == 1


@pytest.mark.parametrize(
    ("base", "now", "code"),
    [
        (rows("P"), rows("PFFFFFFF"), 3),
        (rows("PPP"), rows("P" * 7), 3),
        (rows("PPPP"), rows("P" * 8), 0),
        (rows("PEEEEEEE"), rows("PFFFFFFF"), 3),
        (rows("P" * 8), [row(0), *(row(task, "F", input="new") for task in range(1, 8))], 3),
        (rows(["PP", "EE", "EE"]), rows(["PP", "FF", "FF"]), 3),
        (rows(["PP", "PE", "EP"]), rows(["PP", "PP", "PP"]), 0),
        (rows("P" * 100), rows("PP"), 0),
    ],
)
def test_with_most_of_the_runs_tasks_unpaired_there_is_no_comparison(base, now, code):
    write_run("base", base)
    write_run("now", now, settings={"baseline": "base"})
    found, texts = every_report("now")
    assert found == code and {"no comparison with the baseline" in text for text in texts} == {code == 3}
    assert junit_cases().get("(baseline)") == (["error"] if code else None)


def test_a_baseline_with_few_verdicts_is_finished_by_the_command_that_the_gate_names(provider, evalmill):
    provider()
    sums = Eval(sum_cases(8), model="openai/a", checks="number")
    sums.run("base")
    [part] = Path("base/results").glob("*.parquet")
    pq.write_table(pq.read_table(part)[:2], part)
    [gate] = sums.run("now", baseline="base").summary["gates"]
    assert gate["met"] is None
    evalmill(*shlex.split(gate["message"].partition("Finish it: evalmill ")[2]))
    assert load("now").exit_code == 0


@pytest.mark.parametrize("part", [{"limit": 2}, {"sample": 3}, {"category": "c1"}, {"shard": "1/3"}])
def test_part_of_the_cases_is_gated_against_the_whole_but_not_the_other_way(part):
    run("whole")
    assert run("part", baseline="whole", **part).exit_code == 0
    assert run("worse", baseline="whole", template="rudely {question}", **part).exit_code == 1
    run("few", limit=5)
    assert run("all", baseline="few").exit_code == 3


def test_a_few_pairs_decide_nothing_early():
    write_run("base", [row(task, "F") for task in range(0, 900, 3)])
    decider = Decider(GateSettings(baseline="base"), ["m"], 900, 1)
    assert not any(decider.observe(task, "m", f"t{task}", "passed") for task in range(900))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["A {question}", "B {question}"], ["A {question}", "B {question} rudely"]),
        (["A {question}", "B {question}"], ["rudely {question}", "A {question}"]),
        (
            ["A {question}", "B {question}", "C {question}"],
            ["C {question}", "A {question}", "rudely {question}"],
        ),
        (["A {question}"], ["A {question}", "rudely {question}"]),
        ([None], ["A {question}", "rudely {question}"]),
        ([None, "A {question}"], ["rudely {question}", "A {question}"]),
        (["A {question}", "B {question}"], ["rudely {question}", "A {question}", None]),
    ],
)
def test_an_edited_template_is_gated_against_the_one_that_it_replaced(before, after):
    run("base", variants=[{"template": each} for each in before])
    summary = run("now", variants=[{"template": each} for each in after], baseline="base").summary
    assert [gate["comparison"]["paired"] for gate in summary["gates"]] == [12] * len(after)
    assert [gate["met"] for gate in summary["gates"]] == [True] * (len(after) - 1) + [False]


@pytest.fixture
def models(provider):
    provider()

    def run_models(folder, names, templates=("A {input}", "B {input}"), **options):
        chosen = [f"openai/{name}" for name in names]
        return Eval(sum_cases(3, 1), model=chosen, template=templates, checks="number", **options).run(folder)

    return run_models


@pytest.mark.parametrize("before", ["a", "ab"])
def test_an_added_model_is_named_and_the_others_are_gated_and_compared(models, before):
    old = [each["variant"] for each in models("r0", before).summary["variants"]]
    summary = models("r1", "c" + before, baseline="r0").summary
    added = ["openai/c template=a-input", "openai/c template=b-input"]
    assert (summary["exit_code"], summary["no_counterpart"]) == (0, {"a": [], "b": added})
    assert [*pairs(summary).values()] == old and all(new.endswith(it) for new, it in pairs(summary).items())
    assert all("no_counterpart" in text or "no counterpart" in text for text in every_report("r1")[1])
    found = json.loads(command(compare, "r0", "r1", "--json")[1])
    assert {it["b"]["variant"]: it["a"]["variant"] for it in found["comparisons"]} == pairs(summary)
    assert load("r1").compare_variants("r0")["no_counterpart"] == {"a": added, "b": []}
    shown = command(compare, "r0", "r1")[1]
    assert f"not compared: {'; '.join(added)}." in shown and f"{len(old)} inconclusive." in shown
    with pytest.raises(UsageError, match="compare_variants"):
        load("r0").compare("r1")
    assert load("r0").compare("r1:a template=b-input")["a"]["variant"] == old[1]


def test_a_model_that_replaces_another_is_gated_against_it(models):
    models("r0", "ab")
    assert pairs(models("r1", "ac", baseline="r0").summary) == {
        f"openai/{new} template={label}-input": f"openai/{old} template={label}-input"
        for new, old in ("aa", "cb")
        for label in "ab"
    }
    edited = models("r2", "abc", ["A {input}", "New {input}"], baseline="r0").summary
    assert pairs(edited)["openai/b template=new-input"] == "openai/b template=b-input"
    assert len(edited["no_counterpart"]["b"]) == 2


def test_identity_comes_before_a_name():
    run(
        "base",
        variants=[{"name": "x", "template": "A {question}"}, {"name": "y", "template": "B {question}"}],
    )
    swapped = [{"name": "y", "template": "A {question}"}, {"name": "x", "template": "B {question}"}]
    assert pairs(run("now", variants=swapped, baseline="base").summary) == {"y": "x", "x": "y"}


def test_an_early_decision_is_against_the_same_counterparts():
    cases = [{"id": n, "question": f"Why {n}?", "expected": "yes"} for n in range(200)]
    kind, rude = {"template": "A {question}"}, {"template": "rudely {question}"}
    run("base", cases, variants=[{"name": "x", **kind}, {"name": "y", **rude}])
    swapped = [{"name": "y", **kind}, {"name": "x", **rude}]
    assert (
        run("now", cases, variants=swapped, baseline="base", until_decided=True).summary["decision"] is None
    )


def test_a_counterpart_is_never_guessed(models):
    models("r0", "ab", ())
    with pytest.raises(UsageError, match="any of openai/a, openai/b"):
        models("r1", "cd", (), baseline="r0")
    assert not Path("r1").exists()
    models("r1", "cd", ())
    assert summarize(Path("r1"), GateSettings(baseline="r0"))["exit_code"] == 3
    with pytest.raises(UsageError, match="any of openai/a, openai/b") as refused:
        command(report, "r1", "--baseline", "r0")
    form = str(refused.value).partition("Name one, as ")[2].partition(",")[0]
    assert command(report, "r1", "--baseline", form.replace("VARIANT", "openai/b"))[0] == 0


def test_a_missed_gate_names_the_command_that_shows_its_tasks():
    run("base", template=["A {question}", "B {question}"])
    gate = run("now", template=["A {question}", "rudely {question}"], baseline="base").summary["gates"][1]
    shown = command(compare, *shlex.split(gate["message"].partition("evalmill compare ")[2]))[1]
    assert "On 12 paired tasks" in shown and "B is worse than A." in shown


@pytest.mark.parametrize(
    ("variant", "served", "differs"),
    [("m", "m-june", True), ("m", "m-may", False), ("m", None, False), ("other", "other-1", False)],
)
def test_two_sides_that_were_served_different_models_under_one_name_say_so(variant, served, differs):
    write_run("base", rows("PPP", served_model="m-may"))
    write_run("now", rows("PP", variant=variant, served_model=served), settings={"baseline": "base"})
    code, texts = every_report("now")
    assert (code, load("base").compare("now")["served_model_differs"]) == (0, differs)
    del texts[3]  # The JSON report has the counts in any case.
    assert {"m-may: 3 rows" in text for text in [*texts, command(compare, "base", "now")[1]]} == {differs}


def test_a_baseline_that_was_judged_otherwise_is_named_as_such_in_every_report():
    Eval(CASES, agent=polite, check="exact").run("base")
    for check, differs in [("exact", False), ("not_contains=zzz", True)]:
        Eval(CASES, agent=polite, check=check, baseline="base").run("new", fresh=True)
        shown, markdown, junit, *_ = every_report("new")[1]
        assert ["or judges of" in text for text in (shown, markdown, junit)] == [differs] * 3
