import asyncio
import json
from pathlib import Path

import pytest

from evalmill import Eval, SimulatedTool, SimulatedUser, Task, ToolCall, Trace, Usage
from evalmill.records import Turn
from evalmill.standin import Response
from support.tool_use import always, asking, obedient, results, traced

AGENT, USER = "openai/agent", "openai/user"


def scripted(*said):
    return Task(said[0], id="talk", turns=tuple(map(Turn, said)))


def dialogue(run, **columns):
    return [(row["role"], row["content"]) for row in traced(run, "message", **columns)]


def traces_seen():
    seen = []
    return seen, lambda trace: seen.append(trace) is None


async def echo(input):
    return f"echo {input}"


def test_a_model_keeps_its_history_and_tool_results_from_turn_to_turn(provider):
    def double(n: int):
        return 2 * n

    server, (seen, check) = provider(script=obedient), traces_seen()
    case = scripted(*(asking(("double", {"n": n}))["input"] for n in (1, 5)))
    run = Eval([case], model=AGENT, system="Be brief.", tools=[double], checks=[check]).run("run")
    roles = ["system", *["user", "assistant", "tool", "assistant"] * 2]
    assert [message["role"] for message in server.requests[-1]["messages"]] == roles[:-1]
    assert [role for role, _ in dialogue(run)] == roles
    assert (seen[0].turn_outputs, [call.turn for call in seen[0].tool_calls]) == (["2", "10"], [0, 1])


def test_editing_a_later_turn_pays_only_from_there(provider):
    server = provider()
    for last in ("What is 3 + 3?", "What is 4 + 4?"):
        run = Eval([scripted("What is 1 + 1?", last)], model=AGENT, checks=[always]).run("run")
    assert (results(run)[0]["output"], len(server.requests)) == ("The answer is 8.", 3)


def test_a_python_agent_gets_each_turn_with_what_went_before():
    def agent(task, messages, ctx):
        ctx.scratch["count"] = ctx.scratch.get("count", 0) + 1
        told = f"{task.input} {len(messages)} {ctx.turn} {ctx.scratch['count']} {task.context}"
        return Trace(told, tool_calls=[ToolCall("think")])

    seen, check = traces_seen()
    case = Task("a", id="talk", turns=(Turn("a"), Turn("b", {"k": 1})))
    run = Eval([case], agent=agent, checks=[check]).run("run")
    assert dialogue(run) == [
        ("user", "a"),
        ("assistant", "a 1 0 1 {}"),
        ("user", "b"),
        ("assistant", "b 3 1 2 {'k': 1}"),
    ]
    assert [call.turn for call in seen[0].tool_calls] == [0, 1]


def test_a_cut_off_turn_ends_the_conversation_as_a_failure(provider):
    cut = {"choices": [{"message": {"content": "The"}, "finish_reason": "length"}]}
    server = provider(script=lambda request: Response(body=cut))
    run = Eval([scripted("a", "b")], model=AGENT, checks=[always]).run("run")
    assert (results(run)[0]["error_kind"], len(server.requests)) == ("truncated", 1)


@pytest.mark.parametrize(
    ("replies", "options", "heard", "bought"),
    [
        (["More", "<end>"], {}, ["Hi", "More"], 2),
        (["More", "Yes, do it. <END>"], {}, ["Hi", "More", "Yes, do it."], 2),
        (["More"] * 9, {"max_messages": 3}, ["Hi", "More", "More"], 2),
        (["More"], {"max_messages": 1}, ["Hi"], 0),
        (["It was abandoned", "Done."], {"stop_words": ["done"]}, ["Hi", "It was abandoned"], 2),
        (["", "More", "<END>"], {}, ["Hi", "More"], 3),
    ],
)
def test_the_agent_hears_all_that_the_user_is_paid_to_say(provider, replies, options, heard, bought):
    script = iter(replies)
    server = provider(script=lambda request: next(script))
    user = SimulatedUser(USER, **options)
    run = Eval([{"input": "Hi", "goal": "A refund"}], agent=echo, user=user, checks=[always]).run("run")
    assert [text for role, text in dialogue(run) if role == "user"] == heard
    assert results(run)[0]["output"] == f"echo {heard[-1]}"
    assert len(server.requests) == len(traced(run, "model_call", role="user")) == bought
    assert all("A refund" in request["messages"][0]["content"] for request in server.requests)


def test_a_user_that_says_nothing_is_an_error_which_a_retry_mends(provider):
    replies = iter(["", " ", "", "<END>"])
    provider(script=lambda request: next(replies))
    evaluation = Eval([{"input": "Hi"}], agent=echo, user={"model": USER}, checks=[always])
    [row] = results(evaluation.run("run"))
    assert (row["status"], row["error_kind"]) == ("error", "user")
    assert results(evaluation.run("run"))[0]["status"] == "passed"


def test_users_may_be_a_script_or_a_function_whose_faults_are_not_the_agents():
    run = Eval([{"input": "a"}], agent=echo, user=["b", "c"], checks=[always]).run()
    assert [text for _, text in dialogue(run)] == ["a", "echo a", "b", "echo b", "c", "echo c"]

    async def user(task, messages):
        if task.id == "hangs":
            await asyncio.Event().wait()
        return {"crashes": None}[task.id].upper()

    cases = [{"id": name, "input": "a"} for name in ("crashes", "hangs")]
    run = Eval(cases, agent=echo, user=user, checks=[always], timeout=1).run()
    assert [(row["status"], row["error_kind"]) for row in results(run)] == [("error", "user")] * 2


def test_simulators_are_neither_timed_nor_costed_as_the_agent(provider):
    def script(request):
        if request.model == "agent":
            return obedient(request)
        return Response(message="<END>" if request.model == "user" else "Sunny", delay=1.5)

    server = provider(script=script)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    weather = SimulatedTool("openai/tool", "weather", "Today's weather.", schema)
    case = asking(("weather", {"city": "Oslo"}))
    run = Eval([case], model=AGENT, tools=[weather], user=SimulatedUser(USER), checks=[always]).run("run")
    [row] = results(run)
    assert (row["output"], row["latency_s"] < 1.5) == ("Sunny", True)
    assert row["input_tokens"] == sum(
        call["input_tokens"] for call in traced(run, "model_call", role="agent")
    )
    calls = {role: spend["calls"] for role, spend in run.summary["spend"]["roles"].items()}
    assert calls == {"agent": 2, "tool": 1, "user": 1}
    assert server.requests[1]["messages"][-1]["content"] == '{"city":"Oslo"}'
    components = json.loads(Path("run/manifest.json").read_text())["components"]
    assert (components["user"]["model"], components["tools"][0]["model"]) == (USER, "openai/tool")


def test_a_simulated_tools_fault_stands_though_the_agent_catches_it(provider):
    provider(script=lambda request: "")

    async def agent(ctx):
        try:
            await ctx.tools.call("weather")
        except Exception:
            return "It is probably sunny."

    tools = [SimulatedTool("openai/tool", "weather", "Today's weather.")]
    [row] = results(Eval([{"input": "Go"}], agent=agent, tools=tools, checks=[always]).run("run"))
    assert (row["status"], row["error_kind"]) == ("error", "tool")


def test_named_agents_keep_their_own_messages_and_usage_in_each_of_many_tasks(provider):
    provider(script=lambda request: f"re {request.prompt}", latency=0.01)

    async def team(task, ctx):
        planned = await ctx.as_agent("planner").chat(AGENT, task.id)
        worker = ctx.as_agent("worker")
        worker.record({"role": "assistant", "content": planned.text}, ToolCall("dig", task.id), Usage(10, 1))
        return "Done"

    run = Eval([{"id": f"t{n}", "input": "Go"} for n in range(40)], agent=team, checks=[always]).run("run")
    for row in results(run):
        name = row["task_id"]
        assert dialogue(run, task_id=name, agent="planner") == [("user", name), ("assistant", f"re {name}")]
        assert dialogue(run, task_id=name, agent="worker") == [("assistant", f"re {name}")]
        assert traced(run, "tool_call", task_id=name, agent="worker")[0]["arguments"] == f'"{name}"'
        planner, worker = traced(run, "model_call", task_id=name)
        assert (worker["agent"], row["input_tokens"]) == ("worker", planner["input_tokens"] + 10)
        assert row["cost_usd"] is None


def test_seeds_are_those_that_maseval_derives():
    def agent(ctx):
        return [ctx.seed("agents/a"), ctx.seed("env", per_repeat=False)]

    run = Eval([{"id": "t1", "input": "Go"}], agent=agent, checks=[always], seed=42, repeats=2).run("run")
    first, second = (json.loads(row["output"]) for row in results(run))
    assert first == [34843834, 175920070]
    assert (second[0] != first[0], second[1]) == (True, first[1])


def test_a_sync_call_in_an_async_agent_is_named_rather_than_left_to_hang():
    async def agent(ctx):
        return ctx.chat_sync(AGENT, "Hi")

    run = Eval([{"input": "Go"}], agent=agent, checks=[always]).run("run")
    assert "await the async form" in results(run)[0]["error_message"]
