"""Programs written for MASEval, run with only their imports changed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from evalmill import UsageError, load
from evalmill.benchmark import (
    AgentAdapter,
    Benchmark,
    Environment,
    Evaluator,
    MessageHistory,
    Task,
    TaskCollection,
)
from support import envs

PROGRAM = Path(__file__).with_name("travel_desk.py").read_text()


def outcome_of(python, package, folder):
    folder.mkdir()
    (folder / "desk.py").write_text(PROGRAM.replace("from maseval", f"from {package}"))
    environment = os.environ | envs.NO_TELEMETRY
    done = subprocess.run([python, "desk.py"], cwd=folder, env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_benchmark_gives_the_same_under_both_tools(tmp_path):
    python = envs.python_env("maseval", "maseval==0.5.1", "openai==3.77.0")
    theirs = outcome_of(python, "maseval", tmp_path / "theirs")
    ours = outcome_of(sys.executable, "evalmill.benchmark", tmp_path / "ours")
    assert len({status for _, _, status, _ in theirs["reports"]}) == 5
    for part in theirs:
        assert ours[part] == theirs[part], part


def test_a_ported_benchmark_leaves_verdicts_metrics_and_traces(tmp_path):
    outcome_of(sys.executable, "evalmill.benchmark", tmp_path / "ours")
    [folder] = (tmp_path / "ours" / "runs").iterdir()
    rows = {row["task_id"]: row for row in load(folder).to_arrow().to_pylist() if row["repeat"] == 0}
    assert {name: (row["status"], row["score"], row["error_kind"]) for name, row in rows.items()} == {
        "one": ("passed", 1, None),
        "two": ("passed", 1, None),
        "wrong": ("failed", 0.5, None),
        "refused": ("failed", 0, "agent_error"),
        "misused": ("failed", 0, "agent_error"),
        "down": ("error", None, "environment_error"),
        "unjudged": ("error", None, "evaluation_failed"),
        "unset": ("error", None, "setup_failed"),
    }
    two = rows["two"]
    assert (two["variant"], two["input_tokens"], two["cost_usd"]) == ("desk:TravelDesk", 20, 22)
    assert json.loads(two["scores"][0]["metrics"])["bookings"] == 2
    traces = pq.read_table(
        folder / "traces", filters=[("task_id", "=", "two"), ("repeat", "=", 0)]
    ).to_pylist()
    assert [(row["name"], row["agent"]) for row in traces if row["kind"] == "tool_call"] == [
        ("book", "clerk")
    ] * 2
    assert [row["role"] for row in traces if row["kind"] == "model_call"] == ["agent", "tool", "user"] * 2
    assert sum(row["kind"] == "message" and row["agent"] == "clerk" for row in traces) == 8


class Shelf(Environment):
    def __init__(self, data):
        super().__init__(task_data=data)

    def setup_state(self, task_data):
        return task_data

    def create_tools(self):
        return [str.upper]


class Shouter(AgentAdapter):
    def _run_agent(self, query):
        self.said = [{"role": "user", "content": query}, {"role": "assistant", "content": self.agent(query)}]
        return self.said[-1]["content"]

    def get_messages(self):
        return self.said


class Matches(Evaluator):
    def __call__(self, trace: MessageHistory):
        return {"passed": trace[-1]["content"] == self.task.expected}


class OfTheGuide(Benchmark):
    def setup_environment(self, agent_data, task):
        return Shelf(agent_data)

    def setup_user(self, agent_data, environment, task):
        return None

    def setup_agents(self, agent_data, environment, task, user):
        assert environment.state == agent_data == {"model": "gpt-4"}
        agent = Shouter(environment.get_tools()[0], "shouter")
        return [agent], {"shouter": agent}

    def setup_evaluators(self, environment, task, agents, user):
        return [Matches(task, environment)]

    def run_agents(self, agents, task, environment):
        return agents[0].run(task.query)

    def evaluate(self, evaluators, agents, final_answer, traces):
        return [evaluator(MessageHistory(agents["shouter"].get_messages())) for evaluator in evaluators]


class WithAQuery(OfTheGuide):
    evaluate = Benchmark.evaluate

    def run_agents(self, agents, task, environment, query):
        return agents[0].run(query)


class WithOtherNames(OfTheGuide):
    def setup_environment(self, config, item, **kwargs):
        assert kwargs["seed_generator"].derive_seed("any") is None
        return Shelf(config)

    def setup_evaluators(self, *args, seed_generator=None):
        return [Matches(args[1], args[0])]

    def run_agents(self, team, item, world, query=""):
        return team[0].run(query)


class Asynchronous(OfTheGuide):
    async def setup_environment(self, ctx, agent_data):
        assert ctx.repeat == 0
        return Shelf(agent_data)

    async def run_agents(self, query, agents):
        return await agents[0].arun(query)


def guide_tasks():
    return TaskCollection([Task(query="hi", expected="HI"), Task(query="ho", expected="ho")])


@pytest.mark.parametrize("kind", [OfTheGuide, WithAQuery, WithOtherNames, Asynchronous])
def test_hooks_of_every_generation_get_the_arguments_they_name(kind):
    benchmark = kind(agent_data={"model": "gpt-4"})
    reports = benchmark.run(guide_tasks())
    assert [report["error"] or report["eval"] for report in reports] == [
        [{"passed": True}],
        [{"passed": False}],
    ]
    assert benchmark.last_run.summary["variants"][0]["pass_rate"] == 0.5


@pytest.mark.anyio
async def test_it_runs_on_the_callers_loop_with_agent_data_by_place():
    reports = await Asynchronous({"model": "gpt-4"}).arun(guide_tasks())
    assert [report["final_answer"] for report in reports] == ["HI", "HO"]


def test_a_hook_that_asks_for_something_unknown_is_refused_before_the_run():
    class Misspelt(OfTheGuide):
        def run_agents(self, agents, *, querry):
            return querry

    with pytest.raises(UsageError, match="Did you mean 'query'"):
        Misspelt().run(guide_tasks(), {})
    assert not Path("runs").exists()


def test_a_part_that_is_missing_says_what_to_use():
    with pytest.raises(ImportError, match="Use Model"):
        from evalmill.benchmark.interface.inference.anthropic import AnthropicModelAdapter  # noqa: F401
