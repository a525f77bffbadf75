import json
import random

import pytest

import evalmill as mill
from evalmill.aggregate.confidence_sequence import anytime_interval
from evalmill.aggregate.sequential import Decider
from evalmill.aggregate.stats import wilson
from evalmill.aggregate.summary import summarize
from evalmill.config.gates import GateSettings
from support.runs import STATUSES, rows, write_run


def decide(outcomes, order=None, **gates):
    decider = Decider(GateSettings(**gates), ["m"], len(outcomes), len(outcomes[0]))
    for position in order or range(len(outcomes)):
        for outcome in outcomes[position]:
            if decision := decider.observe(position, "m", f"t{position}", STATUSES[outcome]):
                return decision
    return None


def test_the_order_of_arrival_changes_nothing():
    outcomes = random.Random(0).choices("PF", [6, 4], k=2000)
    passes_first = sorted(range(2000), key=lambda position: outcomes[position] == "F")
    decision = decide(outcomes, min_pass_rate=0.8)
    assert decide(outcomes, passes_first, min_pass_rate=0.8) == decision
    assert (decision["gates"][0]["met"], decision["tasks_used"] < 300) == (False, True)


def test_the_default_gate_is_settled_by_the_first_failure():
    assert decide("PPFPPP")["tasks_used"] == 3
    assert decide("PPPPPP") is None


def test_errors_settle_nothing():
    assert decide("PE" * 500, min_pass_rate=0.7) is None
    assert decide("FE" * 500, min_pass_rate=0.3) is None


def test_repeats_count_as_one_task():
    outcomes = "PPPPPPPPPF" * 100
    single, repeated = (
        decide(outcomes, min_pass_rate=0.7),
        decide([5 * each for each in outcomes], min_pass_rate=0.7),
    )
    assert single["tasks_used"] == repeated["tasks_used"]


def test_there_must_be_a_question():
    with pytest.raises(mill.UsageError, match="nothing to decide"):
        Decider(GateSettings(min_pass_rate=0), ["m"], 10, 1)


def test_the_interval_allows_for_having_stopped():
    (low, high), (fixed_low, fixed_high) = anytime_interval({1.0: 80, 0.0: 20}), wilson(0.8, 100)
    assert 0.6 < low < fixed_low < fixed_high < high < 0.95
    assert anytime_interval({0.0: 5})[0] == 0


def test_the_headline_leaves_out_fast_tasks_and_the_decision_holds_only_for_its_gate():
    outcomes = "PF" * 500
    decision = decide(outcomes, min_pass_rate=0.8)
    used = decision["tasks_used"]
    finished = outcomes[:used] + outcomes[used:].replace("F", ".")
    folder = write_run("run", rows(finished), total=1000, decision=decision, settings={"min_pass_rate": 0.8})
    summary = summarize(folder)
    assert (summary["stopped_early"], summary["complete"], summary["exit_code"]) == (True, False, 1)
    assert summary["variants"][0]["pass_rate"] == outcomes[:used].count("P") / used
    assert [summarize(folder, GateSettings(min_pass_rate=gate))["exit_code"] for gate in (0, 0.3)] == [3, 3]


@pytest.mark.parametrize(
    ("now", "edits", "code"), [("PF", {}, 1), ("PP", {}, 0), ("PF", {"input": "new"}, 3)]
)
def test_a_baseline_is_decided_on_tasks_with_the_same_input(now, edits, code):
    write_run("base", rows("PPPF" * 250))
    decision = decide(now * 500, baseline="base")
    folder = write_run("run", rows((now * 500)[:500], **edits), total=1000, decision=decision)
    assert summarize(folder, GateSettings(baseline="base"))["exit_code"] == code


def test_a_run_stops_early_says_so_and_can_be_finished(evalmill, provider, sums):
    server = provider(latency=0.01)
    options = ("--model", "openai/m", "--check", "number", "--min-pass-rate", 0.6, "--concurrency", 16)
    done = evalmill("run", sums(1500), *options, "--until-decided", "--out", "run", "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["stopped_early"], summary["complete"]) == (0, True, False)
    assert summary["variants"][0]["pending"] > 750
    report = evalmill("report", "run")
    assert (report.returncode, "Stopped early" in report.stdout) == (0, True)
    finished = json.loads(evalmill("resume", "run", "--json").stdout)
    assert (finished["complete"], finished["stopped_early"], finished["variants"][0]["pass_rate"]) == (
        True,
        False,
        0.8,
    )
    assert server.stats()["requests"] == 1500


def test_two_models_stop_once_one_is_the_better(evalmill, provider, sums):
    provider(latency=0.01, script=lambda request: "No idea." if request.model == "weak" else None)
    models = ("--model", "openai/weak", "--model", "openai/strong", "--check", "number")
    done = evalmill("run", sums(2000), *models, "--min-pass-rate", 0, "--until-decided", "--out", "run")
    assert (done.returncode, "openai/strong is the best." in done.stdout) == (0, True)
    assert json.loads(evalmill("compare", "run", "--json").stdout)["verdict"] == "better"
