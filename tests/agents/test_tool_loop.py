import asyncio
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pytest

from evalmill import Eval, Fault, Tool, UsageError, rejudge
from evalmill.standin import Response
from support.tool_use import DownAfterTools, always, asking, obedient, results, traced, wants

if TYPE_CHECKING:
    from evalmill import Context

MODEL = "openai/agent"


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def run_tools(cases, tools, **options):
    return Eval(cases, model=MODEL, tools=tools, **{"checks": [always]} | options).run("run")


def test_a_models_calls_are_carried_out_and_traced(provider):
    server = provider(script=obedient)
    run = run_tools([asking(("add", {"a": 2, "b": "3"}), ("add", {"a": 9}))], [add])
    assert results(run)[0]["output"] == "5 | 10"
    calls = [(row["name"], json.loads(row["arguments"]), row["content"]) for row in traced(run, "tool_call")]
    assert calls == [("add", {"a": 2, "b": "3"}, "5"), ("add", {"a": 9}, "10")]
    assert [row["role"] for row in traced(run, "message")] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    assert len(traced(run, "model_call")) == 2
    assert server.requests[0]["tools"][0]["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "default": 1},
            },
            "required": ["a"],
            "additionalProperties": False,
        },
    }


@dataclass
class Point:
    x: int


def test_a_schema_hides_the_context_and_keeps_parameters_with_awkward_names(provider):
    def move(to: "Point", ctx: "Context", environment: Literal["test", "live"], schema="s", _n: int = 0):
        return [to.x, ctx.task.id, environment, schema, _n]

    assert list(Tool(move).parameters["properties"]) == ["to", "environment", "schema", "_n"]
    provider(script=obedient)
    run = run_tools([asking(("move", {"to": {"x": 4}, "environment": "live", "_n": 2}), id="a")], [move])
    assert json.loads(results(run)[0]["output"]) == [4, "a", "live", "s", 2]


def test_calls_asked_for_together_run_together(provider):
    barrier = threading.Barrier(3, timeout=30)

    def meet(number: int):
        barrier.wait()
        return number

    provider(script=obedient)
    run = run_tools([asking(*[("meet", {"number": n}) for n in range(3)])], [meet])
    assert results(run)[0]["output"] == "0 | 1 | 2"


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (("add", {"a": "two"}), "Error: Invalid arguments. a: Input should be a valid integer"),
        (("add", {"a": 1, "c": 2}), "Error: Invalid arguments. c: Extra inputs"),
        (("add", '{"a": 1'), "Error: Invalid arguments. Input data was truncated"),
        (("add", "[1]"), "Error: Invalid arguments. They must be a JSON object"),
        (("sub", {}), "Error: There is no tool 'sub'. The tools are: add, broken, silent, strict"),
        (("broken", ""), "Error: KeyError: 'row'"),
        (("silent", {}), "Error: Timeout: the tool had not answered after 0.2 s"),
        (("strict", {"n": 0}), "Error: Invalid arguments. $.n: 0 is less than the minimum of 1"),
    ],
)
def test_what_goes_wrong_with_a_call_goes_back_to_the_model(provider, call, told):
    def broken():
        raise KeyError("row")

    async def silent():
        await asyncio.Event().wait()

    strict = Tool(
        lambda n: n, name="strict", parameters={"type": "object", "properties": {"n": {"minimum": 1}}}
    )
    provider(script=obedient)
    run = run_tools(
        [asking(call)], [add, broken, silent, strict], tool_timeout=0.2 if "silent" in call else 60
    )
    assert results(run)[0]["output"].startswith(told)
    assert traced(run, "tool_call")[0]["error"].startswith(told.removeprefix("Error: "))


def test_a_tool_whose_service_is_down_gives_no_verdict(provider):
    def look_up():
        raise Fault("database", "It is down.")

    provider(script=obedient)
    [row] = results(run_tools([asking(("look_up", {}))], [look_up]))
    assert (row["status"], row["error_kind"], row["score"]) == ("error", "database", None)


def test_a_model_that_never_stops_calling_fails_at_the_turn_limit(provider):
    server = provider(script=lambda request: wants(("add", {"a": 1})))
    run = run_tools([{"input": "Go"}], [add], max_turns=3)
    assert (results(run)[0]["status"], results(run)[0]["error_kind"]) == ("failed", "turn_limit")
    assert (len(server.requests), len(traced(run, "tool_call"))) == (3, 2)


def test_a_task_that_goes_from_call_to_call_still_times_out(provider):
    server = provider(script=lambda request: Response(message="More", delay=0.2))

    async def restless(ctx):
        while True:
            await ctx.chat(MODEL, "Again")

    run = Eval([{"input": "Go"}], agent=restless, checks=[always], timeout=0.6).run("run")
    assert results(run)[0]["error_kind"] == "timeout"
    assert len(server.requests) <= 4


def test_a_retry_repeats_neither_a_model_call_nor_a_tool_call(provider):
    charged = []

    def charge():
        charged.append(1)
        return len(charged)

    server = provider(script=(model := DownAfterTools()))
    assert run_tools([asking(("charge", {}))], [charge], retries=0, max_outage=0.1).exit_code == 3
    model.is_down, before = False, len(server.requests)
    assert results(run_tools([asking(("charge", {}))], [charge], reuse=True))[0]["output"] == "1"
    assert (len(charged), len(server.requests) - before) == (1, 1)


def test_a_tool_that_timed_out_is_called_again_once_the_limit_is_raised(provider):
    async def slow():
        await asyncio.sleep(0.3)
        return "Here"

    provider(script=obedient)
    outputs = [
        results(run_tools([asking(("slow", {}))], [slow], tool_timeout=s))[0]["output"] for s in (0.01, 30)
    ]
    assert [output[:14] for output in outputs] == ["Error: Timeout", "Here"]


def test_an_edited_tool_runs_again_and_an_unedited_one_does_not(provider, evalmill):
    server = provider(script=obedient)
    Path("cases.json").write_text(json.dumps([asking(("price", {}), expected="10")]))
    command = ["cases.json", "--model", MODEL, "--tool", "shop:price", "--check", "exact", "--out", "run"]
    Path("shop.py").write_text("def price():\n    return 10\n")
    assert [evalmill("run", *command).returncode for _ in range(2)] == [0, 0]
    Path("shop.py").write_text("def price():\n    return 2000\n")
    assert "Changed: tools" in evalmill("plan", *command).stdout
    assert len(server.requests) == 2
    assert evalmill("run", *command).returncode == 1
    assert len(server.requests) == 3
    Path("shop.py").unlink()
    assert results(rejudge("run", checks=["contains=2000"]))[0]["status"] == "passed"


def test_python_agents_sync_or_not_use_the_loop_and_call_tools_directly(provider):
    provider(script=obedient)

    def sync_agent(task, ctx):
        return f"{ctx.use_tools_sync(MODEL, task.input).text} {ctx.tools.call_sync('add', {'a': 4}).result}"

    async def async_agent(task, ctx):
        reply = await ctx.use_tools(MODEL, task.input, tools=["add"])
        return f"{reply.text} {(await ctx.tools.call('add', {'a': 4})).result}"

    for agent in (sync_agent, async_agent):
        run = Eval([asking(("add", {"a": 1}))], agent=agent, tools=[add], checks=[always]).run()
        assert results(run)[0]["output"] == "2 5"
        assert len(traced(run, "tool_call")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add, add]}, "Two tools are called 'add'"),
        ({"tools": [lambda: 1]}, "cannot be called '<lambda>'"),
        ({"tools": [3]}, "not callable"),
        ({"tools": [Tool(lambda environment: 1, name="peek")]}, "Give --environment"),
        ({"user": {"model": MODEL, "persna": "x"}}, "unknown field `persna`"),
        ({"checks": [lambda environment: True]}, "Give --environment"),
    ],
)
def test_bad_equipment_is_refused_before_anything_is_spent(provider, options, message):
    server = provider()
    with pytest.raises(UsageError, match=message):
        Eval([{"input": "Go"}], model=MODEL, **{"checks": [always]} | options).run("run")
    assert not server.requests
    assert not Path("run").exists()
