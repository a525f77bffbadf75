import json
from pathlib import Path

import pytest

from evalmill import Eval, UsageError
from support.tool_use import always


class Recorder:
    def __init__(self):
        self.heard = []

    def on_run_start(self, folder):
        self.heard.append(folder.name)

    def on_task_start(self, task, repeat):
        self.heard.append(f"{task.id}/{repeat}")

    async def on_stage_start(self, stage):
        self.heard.append(f"<{stage}")

    def on_stage_end(self, stage):
        self.heard.append(f"{stage}>")

    def on_agent_start(self, agent):
        self.heard.append(f"<{agent.rpartition(':')[2]}")

    def on_agent_end(self, agent):
        self.heard.append(f"{agent.rpartition(':')[2]}>")

    def on_task_end(self, status, trace):
        self.heard.append(f"{status}:{trace.output}")

    def on_run_end(self, run):
        self.heard.append(f"exit:{run.exit_code}")


def team(ctx):
    with ctx.as_agent("helper"):
        return "Done"


def test_callbacks_hear_each_event_in_order_and_nothing_of_a_plan():
    recorder = Recorder()
    evaluation = Eval([{"id": "a", "input": "Go"}], agent=team, checks=[always], callbacks=[recorder])
    evaluation.plan("run")
    evaluation.run("run")
    assert " ".join(recorder.heard) == (
        "run a/0 <setup setup> <execute <team <helper helper> team> execute> <judge judge> "
        "<aggregate aggregate> passed:Done exit:0"
    )


def test_a_failing_callback_is_reported_and_sets_the_exit_code_and_stops_nothing(provider, evalmill, sums):
    provider()
    Path("sink.py").write_text("def save(task):\n    raise OSError('The sink is full')\n")
    options = "--model openai/m --check number --min-pass-rate 0.5 --callback sink:save --out run --json"
    done = evalmill("run", sums(10), *options.split())
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["variants"][0]["passed"]) == (3, 8)
    assert done.stderr.count("The sink is full") == 1
    assert [(each["callback"], each["count"]) for each in summary["callback_errors"]] == [("sink:save", 10)]
    assert json.loads(Path("run/summary.json").read_text()) == summary


def test_a_misspelt_event_is_refused():
    class Misspelt:
        def on_task_ended(self):
            pass

    with pytest.raises(UsageError, match="Did you mean 'on_task_end'"):
        Eval([{"input": "Go"}], agent=team, checks=[always], callbacks=[Misspelt()]).run("run")
