"""Models that are retired, or soon will be."""

import re
from datetime import date
from pathlib import Path

import pytest

from evalmill import Eval
from evalmill.cost import catalog
from evalmill.errors import UsageError
from evalmill.models import retirement
from support.driving import calls_made, rows, sum_cases
from support.providers import at_home

ROOT = Path(__file__).parents[2]
OLD = "openai/gpt-4o-mini"


@pytest.fixture
def on(monkeypatch):
    return lambda day: monkeypatch.setattr(retirement, "today", lambda: date.fromisoformat(day))


@pytest.mark.parametrize(
    "options",
    [
        {"model": OLD},
        {"model": "gpt-4o-mini"},
        {"model": {"name": "mine", "model": OLD}},
        {"model": "openai/agent", "judge_model": OLD},
        {"model": "openai/agent", "user": {"model": OLD}},
    ],
)
def test_a_retired_model_is_named_with_its_date_and_successor(options, provider, monkeypatch, on):
    at_home(server := provider(), monkeypatch)
    on("2027-01-14")
    with pytest.raises(UsageError, match=r"gpt-4o-mini was retired on 2027-01-14.*openai/gpt-6-luna"):
        Eval(sum_cases(2), checks="judge", **options).run("run")
    assert not server.requests and not Path("run").exists()


def test_a_successor_that_is_retired_too_is_passed_over(on):
    on("2027-01-04")
    with pytest.raises(UsageError, match=r"successor is deepseek/deepseek-flash\."):
        Eval(sum_cases(1), model="deepseek/deepseek-chat", checks="number").run("run")


@pytest.mark.parametrize(
    ("day", "is_home", "notice"),
    [
        ("2026-06-01", True, None),
        ("2027-01-13", True, "will be retired on 2027-01-14"),
        ("2027-02-01", False, "was retired on 2027-01-14 at its provider"),
    ],
)
def test_one_that_may_still_answer_is_called(day, is_home, notice, provider, monkeypatch, on, capsys):
    server = provider()
    if is_home:
        at_home(server, monkeypatch)
    on(day)
    assert Eval(sum_cases(2), model=OLD, checks=["number", "judge"]).run("run").summary["complete"]
    assert re.findall(notice or "retired", capsys.readouterr().err) == ([notice] if notice else [])


def test_a_stored_run_outlives_its_models(provider, monkeypatch, on):
    at_home(server := provider(), monkeypatch)
    on("2026-06-01")
    options = {"model": OLD, "judge_model": "openai/gpt-4o"}
    Eval(sum_cases(3), checks="judge", **options).run("run")
    on("2027-06-01")
    with calls_made(server) as made:
        assert Eval(sum_cases(3), checks=["judge", "number"], **options).run("run").summary["complete"]
        with pytest.raises(UsageError, match=r"gpt-4\.1 was retired"):
            Eval(sum_cases(3), checks="judge", model=OLD, judge_model="openai/gpt-4.1").run("run")
    assert made == {"agent": 0, "judge": 0}
    assert len(rows("run")) == 3


def test_a_plan_tells_of_a_retired_model(on, capsys):
    on("2027-02-01")
    Eval(sum_cases(1), model=OLD, checks="number").plan()
    assert "was retired on 2027-01-14" in capsys.readouterr().err


def retiring_in(text):
    words = {word.rstrip(".:") for word in re.findall(r"[\w.:/@-]+", text)}
    names = {word.partition("/")[2] for word in words} | words | {word.partition(":")[2] for word in words}
    return sorted(name for name in names if "deprecation_date" in catalog.lookup(name))


def test_nothing_that_users_copy_names_a_retiring_model():
    assert retiring_in("--model openai/gpt-4o-mini, or `o3`.") == ["gpt-4o-mini", "o3"]
    data = [path for path in ROOT.glob("data/**/*") if path.suffix in (".yaml", ".py", ".md", ".json")]
    starter = ROOT / "stages/evalmill/cli/commands/init.py"
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *data, starter, *ROOT.glob("tests/test_live.py")]
    found = {path.name: retiring_in(path.read_text(encoding="utf-8")) for path in files}
    assert {name: models for name, models in found.items() if models} == {}
