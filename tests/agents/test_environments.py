import asyncio
import json
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest

from evalmill import Eval, Usage, UsageError, rejudge
from evalmill.standin import Response
from support.driving import wait_until
from support.tool_use import DownAfterTools, always, asking, obedient, results, traced

MODEL = "openai/agent"
EVENTS = []


@pytest.fixture(autouse=True)
def no_events():
    EVENTS.clear()


def cases(count):
    return [{"id": f"t{number:02}", "input": "Go"} for number in range(count)]


def note(event):
    EVENTS.append(event)


class Ledger:
    """SQLite refuses any thread but the one that made the connection."""

    def __init__(self, task):
        note("open")
        self.db = sqlite3.connect(":memory:")
        self.db.execute("CREATE TABLE entries (amount)")
        self.tools = [self.book]

    def book(self, amount: int):
        self.db.execute("INSERT INTO entries VALUES (?)", [amount])
        return len(self.state())

    def state(self):
        return [amount for (amount,) in self.db.execute("SELECT amount FROM entries")]

    def close(self):
        self.db.close()
        note("close")


def generator():
    note("open")
    yield {"n": 1}
    note("close")


async def async_generator():
    async with anyio.create_task_group():  # It must be left by the task that entered it.
        note("open")
        yield {"n": 1}
        await anyio.sleep(0.01)
        note("close")


class Closing:
    def __init__(self):
        note("open")
        self.state = {"n": 1}

    async def aclose(self):
        await anyio.sleep(0.01)
        note("close")


async def coroutine():
    return Closing()


FORMS = [
    generator,
    contextmanager(generator),
    async_generator,
    asynccontextmanager(async_generator),
    Closing,
    coroutine,
]


@pytest.mark.parametrize("environment", FORMS)
def test_an_environment_is_closed_after_an_answer_a_crash_and_a_timeout(environment):
    async def agent(task, environment):
        if task.id == "t01":
            raise ValueError
        await anyio.sleep(60 * (task.id == "t02"))
        return "Done"

    run = Eval(cases(3), agent=agent, environment=environment, checks=[always], timeout=0.5).run("run")
    assert [row["error_kind"] for row in results(run)] == [None, "crash", "timeout"]
    assert sorted(EVENTS) == ["close"] * 3 + ["open"] * 3
    assert [row["content"] for row in traced(run, "state")] == ['{"n":1}'] * 3


def test_each_task_has_its_own_state_which_is_stored_for_a_rejudge(provider):
    provider(script=obedient)
    tasks = [asking(*[("book", {"amount": n + k}) for k in range(5)], id=f"t{n:02}", n=n) for n in range(20)]

    def booked_in_order(task, state):
        return state == list(range(task.metadata["n"], task.metadata["n"] + 5))

    assert Eval(tasks, model=MODEL, environment=Ledger, checks=[booked_in_order]).run("run").exit_code == 0
    assert EVENTS.count("close") == 20
    EVENTS.clear()
    for run in (
        rejudge("run", checks=[lambda state: state[0] < 5]),
        Eval(tasks, model=MODEL, environment=Ledger, checks=[lambda state: state[0] < 5]).run(
            "run", reuse=True
        ),
    ):
        assert run.summary["variants"][0]["passed"] == 5
    assert EVENTS == []


def test_a_retry_rebuilds_the_state_without_paying_again(provider):
    server = provider(script=(model := DownAfterTools()))
    evaluation = Eval([asking(("book", {"amount": 7}))], model=MODEL, environment=Ledger, checks=[always])
    assert evaluation.run("run", retries=0, max_outage=0.1).exit_code == 3
    model.is_down, before = False, len(server.requests)
    assert evaluation.plan("run")["calls"]["agent"] == 1
    assert EVENTS == ["open", "close"]
    assert traced(evaluation.run("run"), "state")[0]["content"] == "[7]"
    assert len(server.requests) - before == 1


def test_a_timeout_in_the_midst_of_a_tool_call_is_still_the_agents_failure():
    class SlowLedger(Ledger):
        def book(self, amount: int):
            time.sleep(0.2)
            return super().book(amount)

    async def agent(ctx):
        while True:
            await ctx.tools.call("book", {"amount": 1})

    run = Eval(cases(1), agent=agent, environment=SlowLedger, checks=[always], timeout=1.1).run("run")
    assert (results(run)[0]["status"], results(run)[0]["error_kind"]) == ("failed", "timeout")
    assert EVENTS == ["open", "close"]


def test_no_more_are_open_than_the_cap():
    async def agent():
        await anyio.sleep(0.02)
        return "Done"

    Eval(cases(20), agent=agent, environment=generator, checks=[always], max_environments=3).run("run")
    assert max(EVENTS[:end].count("open") - EVENTS[:end].count("close") for end in range(41)) == 3


def test_sync_environments_agents_and_tools_run_at_the_asked_concurrency():
    barrier = threading.Barrier(50, timeout=60)

    class Meeting:
        def __init__(self):
            barrier.wait()
            self.tools = {"meet": lambda: barrier.wait()}

    def agent(ctx):
        return ctx.tools.call_sync("meet").error or "Met"

    run = Eval(cases(50), agent=agent, environment=Meeting, checks=["contains=Met"], concurrency=50).run(
        "run"
    )
    assert run.summary["variants"][0]["passed"] == 50


def test_an_environments_faults_are_errors_of_the_setup_stage():
    class Unreliable:
        def __init__(self, task, ctx):
            self.id = task.id
            ctx.record(Usage(10, 1))
            if task.id == "t00":
                raise OSError("No room")
            time.sleep(2 * (task.id == "t01"))

        def state(self):
            return {"t03": 1}[self.id]

        def close(self):
            note(self.id)

    run = Eval(cases(4), agent=lambda: "Done", environment=Unreliable, checks=[always], timeout=1).run("run")
    assert [(row["status"], row["error_stage"]) for row in results(run)] == [("error", "setup")] * 3 + [
        ("passed", None)
    ]
    assert "OSError: No room" in results(run)[0]["error_message"]
    assert traced(run, "model_call", task_id="t00")[0]["input_tokens"] == 10
    wait_until(lambda: sorted(EVENTS) == ["t01", "t02", "t03"])


def test_a_failure_to_close_is_reported_and_loses_no_verdict(capsys):
    def environment():
        yield {}
        raise OSError("Busy")

    assert (
        Eval(cases(2), agent=lambda: "Done", environment=environment, checks=[always]).run("run").exit_code
        == 0
    )
    assert capsys.readouterr().err.count("did not close: OSError: Busy") == 1


def test_a_check_of_the_live_environment_is_never_answered_by_a_guess(provider, capsys):
    class Door:
        is_open = True

        def __init__(self):
            note("open")
            self.knocks, self.tools = 0, [self.knock]

        def knock(self):
            self.knocks += 1

        def close(self):
            self.is_open = False

    def knocked(environment):
        return environment.is_open and environment.knocks == 1

    server = provider(script=obedient)
    evaluation = Eval([asking(("knock", {}))], model=MODEL, environment=Door, checks=[knocked])
    assert evaluation.run("run").exit_code == 0
    shutil.rmtree("run/results")  # As after a kill between the verdict and its row.
    assert (evaluation.run("run", reuse=True).exit_code, EVENTS) == (0, ["open"])
    with pytest.raises(UsageError, match="only its final state is stored"):
        rejudge("run", checks=[knocked])
    assert (
        evaluation.run("run", reuse=True, checks=[lambda environment: environment.knocks == 1]).exit_code == 0
    )
    assert "needs the live environment" in capsys.readouterr().err
    assert (EVENTS, len(server.requests)) == (["open", "open"], 2)


@pytest.mark.anyio
async def test_cancelling_a_run_closes_its_environments():
    evaluation = Eval(cases(5), agent=hang, environment=async_generator, checks=[always])
    running = asyncio.ensure_future(evaluation.arun("run"))
    while len(EVENTS) < 5:
        await anyio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])
    assert EVENTS.count("close") == 5


async def hang():
    await anyio.sleep_forever()


def test_a_halt_closes_the_environments_and_opens_no_more(provider):
    provider(script=lambda request: Response(401))
    run = Eval(cases(99), model=MODEL, environment=generator, checks=[always], max_environments=4).run("run")
    assert run.exit_code == 3
    assert 0 < EVENTS.count("open") == EVENTS.count("close")


def test_ctrl_c_closes_the_environments():
    Path("cases.json").write_text(json.dumps(cases(6)))
    Path("rooms.py").write_text(
        "import pathlib, time\n"
        "def room(task):\n"
        "    (key := pathlib.Path(f'{task.id}.open')).touch()\n"
        "    yield {}\n"
        "    key.unlink()\n"
        "def agent():\n"
        "    time.sleep(600)\n"
    )
    command = "evalmill run cases.json --agent rooms:agent --environment rooms:room --check contains=x"
    with subprocess.Popen(command.split(), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(list(Path().glob("*.open"))) == 6)
        process.send_signal(signal.SIGINT)
        assert any("Stopping" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert (process.returncode, list(Path().glob("*.open"))) == (130, [])
