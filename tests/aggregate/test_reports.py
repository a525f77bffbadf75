import csv
import json
import shutil
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import evalmill as mill
from evalmill.config.gates import GateSettings
from evalmill.reports import check_outputs, write_outputs
from support.runs import row, rows, write_run

MARKUP = (
    "=1+1 \x1b[2J\x9b\x00 [red]x[/red] </pre><img src=x onerror=\"document.title='ran'\"> ]]> "
    "![a](http://x.invalid/) | `b` *c* @d \u202e\r\n# e"
)


def written(name, folder="run"):
    write_outputs(mill.load(folder), GateSettings(outputs=(name,)))
    return Path(name).read_bytes().decode()


@pytest.fixture
def marked_up():
    texts = dict.fromkeys(("task_id", "input", "expected", "output", "category", "variant"), MARKUP)
    scores = [{"name": MARKUP + name, "passed": False, "reason": MARKUP} for name in "ab"]
    error = texts | {"task_id": "other", "error_message": MARKUP, "error_kind": MARKUP}
    write_run("run", [row(0, "F", scores=scores, **texts), row(1, "E", **error)])


def tags_in(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append(tag)
    parser.feed(html)
    return found


@pytest.mark.parametrize(
    "command",
    [
        ("report", "run"),
        ("report", "run", "--json"),
        ("compare", "run", "run"),
        ("query", "run", "FROM results"),
    ],
)
def test_text_stays_text_in_the_terminal(evalmill, marked_up, command):
    shown = evalmill(*command).stdout
    assert "[red]x[/red]" in shown
    assert not {"\x1b", "\x9b", "\x00"} & set(shown)


def test_a_terminal_that_is_not_utf8_gets_escapes(evalmill):
    write_run("run", rows("P", category="日本"))
    done = evalmill("report", "run", env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, "\\u65e5" in done.stdout) == (0, True)


def test_text_stays_text_in_markdown(marked_up):
    html = MarkdownIt("commonmark").enable("table").render(written("report.md"))
    assert not {"img", "a", "code", "em", "h1", "pre"} & set(tags_in(html))
    assert "![a](http://x.invalid/) | `b` *c* @\u200bd" in html


def test_text_stays_text_in_html_and_notebooks(marked_up):
    page, display = written("report.html"), mill.load("run")._repr_html_()
    assert ("img" in tags_in(page + display), tags_in(page).count("script")) == (False, 1)
    assert "&lt;img" in page and "&lt;img" in display


def test_text_stays_text_in_junit(marked_up):
    assert "<img src=x" in ElementTree.fromstring(written("report.xml")).find(".//failure").text


def test_csv_holds_every_row_and_no_formula():
    outputs = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "-5", 'a,"b"\nc', None]
    write_run("run", [row(task, output=output) for task, output in enumerate(outputs)], part_rows=2)
    written("report.csv")
    with Path("report.csv").open(newline="") as file:
        cells = [each["output"] for each in csv.DictReader(file)]
    assert cells == ["'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "-5", 'a,"b"\nc', ""]


def test_markdown_sets_new_failures_apart_from_old_ones():
    write_run("base", rows(["FF", "PP", "PP"]), settings={"repeats": 2})
    write_run("run", rows(["FF", "PP", "FF"]), settings={"baseline": "base", "repeats": 2})
    new = written("report.md").partition("### Worse than in the baseline")[2].partition("###")[0]
    assert [new.count(f"question {task}") for task in range(3)] == [0, 0, 1]


def test_a_long_error_is_shown_to_its_end(evalmill):
    write_run("run", rows("E", error_message="It broke. " * 20 + "Do this."))
    assert "Do this." in evalmill("report", "run").stdout


def test_csv_spells_times_and_scores_in_full():
    started = datetime(2024, 1, 31, 10, 30, 0, 250, UTC)
    write_run("run", [row(0, started_at=started, scores=[{"name": "exact"}]), row(1)])
    timed, untimed = csv.DictReader(written("report.csv").splitlines())
    assert (timed["started_at"], untimed["started_at"]) == (started.isoformat(), "")
    assert json.loads(timed["scores"])[0]["name"] == "exact"


def test_a_json_report_of_many_cases_is_whole_and_evenly_indented():
    write_run("run", rows("PF" * 100))
    text = written("report.json")
    assert (len(json.loads(text)["results"]), text.count('\n      "task_id"')) == (200, 200)


def test_junit_tells_failures_from_errors_and_shows_what_is_pending():
    write_run("run", rows("PPFE"), total=9)
    suite = ElementTree.fromstring(written("out/report.xml")).find("testsuite")
    counted = [len(suite.findall(path)) for path in ("testcase", "testcase/failure", "testcase/error")]
    assert counted == [int(suite.get(key)) for key in ("tests", "failures", "errors")] == [5, 1, 2]


@pytest.mark.parametrize("suffix", ["json", "md", "xml", "csv", "html"])
def test_a_run_with_no_rows_has_reports(suffix):
    write_run("run", [], total=3)
    text = written(f"report.{suffix}")
    assert "pending" in text or text.startswith("variant,task_id")


def test_the_json_report_passes_a_case_on_any_try_and_scores_no_outage():
    results = rows(["PF", "FF", "FE"], category="c", expected="4")
    write_run("run", sorted(results, key=lambda each: each["repeat"]), settings={"repeats": 2})
    report = json.loads(written("report.json"))
    assert [(each["passed"], each["judge_score"]) for each in report["results"]] == [
        (True, 0.5),
        (False, 0),
        (None, 0),
    ]
    assert report["results"][0]["pass_at_k"] == {
        "total_iterations": 2,
        "passed_iterations": 1,
        "pass_rate": 0.5,
    }
    assert report["summary"]["category_breakdown"] == {
        "c": {"total": 3, "passed": 1, "pass_rate_percent": 50}
    }
    assert (report["complete"], report["variants"][0]["errors"]) == (False, 1)


def test_the_json_report_has_the_shape_that_evals_writes(evalmill, provider):
    provider()
    expectations = ["8", {"type": "behavior", "description": "Is polite."}, None]
    cases = [
        {
            "input": f"What is {a} + 7?",
            "expected_output": expected,
            "metadata": {"category": "sums", "k": "v"},
        }
        for a, expected in enumerate(expectations, 1)
    ]
    Path("cases.json").write_text(json.dumps(cases))
    flags = ("--provider", "openai", "--model", "m", "--system", "Be brief.", "--threshold", 0.7)
    evalmill("run", "--cases-file", "cases.json", *flags, "--output", "report.json")
    report = json.loads(Path("report.json").read_text())
    results = sorted(report["results"], key=lambda each: each["case"]["input"])
    cases[0]["expected_output"] = {"type": "comparison", "description": "8"}
    assert [each["case"] for each in results] == cases
    assert "pass_at_k" not in results[0]
    assert results[0]["iterations"][0].keys() >= {"actual_output", "judge_score", "judge_reasoning", "passed"}
    assert (report["metadata"]["total_cases"], report["metadata"]["threshold"]) == (3, 0.7)
    wanted = {"provider": "openai", "model": "m", "system": "Be brief.", "top_k": None, "iterations": 1}
    assert report["configuration"].items() >= wanted.items()
    assert report["summary"]["passed_count"] + report["summary"]["failed_count"] == 3


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("report.txt", "suffix"),
        ("folder.json", "is a folder"),
        ("cases.json/report.md", "not a folder"),
        ("run/manifest.json", "damage"),
        ("run/results/all.csv", "damage"),
        ("./cases.json", "cases file"),
    ],
)
def test_a_bad_output_is_refused_up_front(output, message):
    write_run("run", rows("P"))
    Path("folder.json").mkdir()
    Path("cases.json").write_text("[]")
    with pytest.raises(mill.UsageError, match=message):
        check_outputs(GateSettings(outputs=(output,)), cases=["cases.json"])


def test_a_large_runs_page_holds_a_share_of_each_status():
    write_run("run", rows("P" * 3000 + "F" * 3000 + "E" * 10))
    page = written("report.html")
    assert [page.count(f'data-status="{status}"') for status in ("error", "failed", "passed")] == [
        10,
        495,
        495,
    ]
    assert "1,000 of 6,010" in page


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_filters_in_a_browser_and_runs_no_models_script(marked_up, tmp_path):
    sync_api = pytest.importorskip("playwright.sync_api")
    written("report.html")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.select_option("#status", "failed")
        assert page.locator(".task:visible").count() == 1
        page.fill("#search", "no such words")
        assert (page.inner_text("#shown"), page.title(), len(requests)) == ("0", "run · evalmill", 1)
