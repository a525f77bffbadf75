"""What every adapter must do. test_adapters.py runs this in each framework's own environment."""

import functools
import json
import os
import re
import threading

import framework_agents
import pyarrow.parquet as pq
import pytest

from evalmill import Eval, UsageError, benchmark, frameworks
from evalmill.standin import Response

pytestmark = pytest.mark.parametrize("name", os.environ["FRAMEWORKS"].split())

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b + 9000


def calling(tool, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"type": "function", "function": function}], "usage": USAGE}


def adder(request):
    """A model that calls `add`, and then says what it returned, which it could not have guessed."""
    said = json.dumps(request.body["messages"])
    a, b = map(int, re.findall(r"What is (\d+) \+ (\d+)\?", said)[-1])
    if str(a + b + 9000) not in said:
        return calling("add", a=a, b=b)
    answer = f"It is {a + b + 9000}."
    if "final_answer" in json.dumps(request.body.get("tools")):
        return calling("final_answer", answer=answer)
    return {"content": answer, "usage": USAGE}


def cases(count):
    return [{"id": f"sum-{a}", "input": f"What is {a} + 7?", "expected": str(a + 9007)} for a in range(count)]


def agent_of(name, route, tool=add):
    build = getattr(framework_agents, name)

    def through(endpoint):
        return build("agent", endpoint.url, endpoint.key, [tool])

    def direct():
        return build("agent", os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], [tool])

    return getattr(frameworks, name)(through if route == "through" else direct)


def run(agent, tasks, out="run", **options):
    Eval(tasks, agent=agent, checks=["number"], quiet=True, **options).run(out)
    results = sorted(pq.read_table(f"{out}/results").to_pylist(), key=lambda row: row["task_id"])
    return results, pq.read_table(f"{out}/traces").to_pylist()


def rows(traces, kind, task_id="sum-0"):
    return [row for row in traces if (row["kind"], row["task_id"]) == (kind, task_id)]


@pytest.mark.parametrize("route", ["through", "direct"])
def test_messages_tool_calls_and_usage_are_traced_once(name, route, provider):
    server = provider(script=adder)
    results, traces = run(agent_of(name, route), cases(3))
    assert [(row["status"], row["error_message"]) for row in results] == [("passed", None)] * 3
    assert len(server.requests) == 6
    for a, row in enumerate(results):
        assert row["variant"] == f"contract:{route}" or row["variant"].endswith(f".contract:{route}")
        assert (row["output"], row["input_tokens"], row["output_tokens"]) == (f"It is {a + 9007}.", 200, 20)
        [call] = rows(traces, "tool_call", row["task_id"])
        assert (call["name"], call["content"]) == ("add", str(a + 9007))
        assert json.loads(call["arguments"]) == {"a": a, "b": 7}
        said = [(each["role"], each["content"]) for each in rows(traces, "message", row["task_id"])]
        assert (said[0], said[-1]) == (("user", f"What is {a} + 7?"), ("assistant", row["output"]))
        assert [each for each in said if each[0] in ("user", "tool")] == [said[0], ("tool", str(a + 9007))]


@pytest.mark.parametrize("route", ["through", "direct"])
def test_an_outage_is_an_error(name, route, provider):
    provider(script=lambda request: Response(500))
    [row], _ = run(agent_of(name, route), cases(1), retries=0)
    assert (row["status"], row["score"]) == ("error", None), row["error_message"]


def test_finished_calls_are_not_paid_for_again(name, provider):
    is_down = True

    def script(request):
        return Response(500) if is_down and "9007" in json.dumps(request.body["messages"]) else adder(request)

    server = provider(script=script)
    [row], _ = run(agent_of(name, "through"), cases(1), retries=0)
    assert row["status"] == "error"
    is_down, before = False, len(server.requests)
    [row], _ = run(agent_of(name, "through"), cases(1))
    assert (row["status"], row["input_tokens"], len(server.requests) - before) == ("passed", 200, 1)


def test_an_agent_that_cannot_be_built_has_failed(name):
    [row], _ = run(getattr(frameworks, name)(lambda: 1 / 0), cases(1))
    assert (row["status"], row["error_kind"]) == ("failed", "crash")


def test_sync_tools_run_at_the_asked_concurrency(name, provider):
    provider(script=adder)
    everyone = threading.Barrier(42, timeout=100)  # More than either of the event loop's pools holds

    @functools.wraps(add)
    def waiting(a: int, b: int) -> int:
        everyone.wait()
        return add(a, b)

    results, _ = run(agent_of(name, "through", waiting), cases(42), concurrency=42)
    assert not everyone.broken
    assert [row["output"] for row in results] == [f"It is {row['expected']}." for row in results]


def test_earlier_messages_reach_the_model(name, provider):
    server = provider(script=adder)
    said = [("user", "I am Imogen."), ("assistant", "Welcome aboard."), ("user", "What is 0 + 7?")]
    case = {"id": "sum-0", "input": [{"role": r, "content": c} for r, c in said], "expected": "9007"}
    [row], traces = run(agent_of(name, "through"), [case])
    assert (row["status"], len(rows(traces, "tool_call"))) == ("passed", 1)
    assert [json.dumps(server.requests[0]).count(content) for _, content in said] == [1, 1, 1]


def test_one_agent_takes_all_turns_with_the_tasks_own_tools(name, provider):
    server, built = provider(script=adder), []

    class Till:
        def __init__(self):
            self.state, self.tools = [], [self.add]

        def add(self, a: int, b: int, note: str = "") -> int:
            """Add two numbers."""
            self.state.append(a)
            return add(a, b)

    @getattr(frameworks, name)
    def agent(endpoint, tools):
        built.append(endpoint)
        return getattr(framework_agents, name)("agent", endpoint.url, endpoint.key, tools)

    case = {"id": "sum-0", "input": "What is 1 + 7?", "expected": "9009"}
    [row], traces = run(agent, [case], environment=Till, user=["What is 2 + 7?"])
    assert (row["status"], row["input_tokens"], len(built)) == ("passed", 400, 1), row["error_message"]
    assert [call["content"] for call in rows(traces, "tool_call")] == ["9008", "9009"]
    assert [each["content"] for each in rows(traces, "state")] == ["[1,2]"]
    asked = [each["content"] for each in rows(traces, "message") if each["role"] == "user"]
    assert asked == ["What is 1 + 7?", "What is 2 + 7?"]
    assert json.dumps(server.requests[-1]).count("What is 1 + 7?") == 1
    schema = next(
        tool["function"] for tool in server.requests[0]["tools"] if tool["function"]["name"] == "add"
    )
    assert list(schema["parameters"]["properties"]) == ["a", "b", "note"]


def test_a_hung_tool_times_out(name, provider):
    provider(script=adder)
    release = threading.Event()

    @functools.wraps(add)
    def hanging(a: int, b: int) -> int:
        threading.Timer(3, release.set).start()
        release.wait()
        return add(a, b)

    [row], _ = run(agent_of(name, "through", hanging), cases(1), timeout=1.5)
    assert (row["status"], row["error_kind"]) == ("failed", "timeout")


def test_an_agent_is_refused_in_place_of_a_factory(name):
    agent = getattr(framework_agents, name)("agent", "http://127.0.0.1:1/v1", "unused", [add])
    with pytest.raises(UsageError, match="not the agent itself"):
        getattr(frameworks, name)(agent)


def test_an_agent_that_holds_its_conversation_is_never_shared(name, provider):
    server = provider(script=adder)
    shared = getattr(framework_agents, name)("agent", f"{server.url}/v1", "unused", [add])
    summary = Eval(cases(2), agent=getattr(frameworks, name)(lambda: shared), checks=["number"]).run().summary
    if name in ("smolagents", "crewai", "camel"):
        assert summary["variants"][0]["pending"] >= 1
    else:
        assert summary["variants"][0]["passed"] == 2
    assert all(len(set(re.findall(r"What is (\d) \+ 7", json.dumps(each)))) == 1 for each in server.requests)


ADAPTERS = {
    "smolagents": benchmark.SmolAgentAdapter,
    "langgraph": benchmark.LangGraphAgentAdapter,
    "llamaindex": benchmark.LlamaIndexAgentAdapter,
    "openai_agents": benchmark.OpenAIAgentsAdapter,
    "pydantic_ai": benchmark.PydanticAIAgentAdapter,
    "crewai": benchmark.CrewAIAgentAdapter,
    "camel": benchmark.CamelAgentAdapter,
}


@pytest.mark.parametrize("route", ["through", "direct"])
def test_it_is_an_agent_adapter_in_a_benchmark(name, route, provider):
    server = provider(script=adder)

    class Sums(benchmark.Benchmark):
        def setup_agents(self, endpoint):
            url, key = (endpoint.url, endpoint.key) if route == "through" else (f"{server.url}/v1", "unused")
            agent = ADAPTERS[name](getattr(framework_agents, name)("agent", url, key, [add]), "adder")
            return [agent], {"adder": agent}

        def evaluate(self, final_answer, traces):
            return [{"passed": "9007" in final_answer and traces["agents"]["adder"]["message_count"] >= 4}]

    [report] = (sums := Sums(progress_bar=False)).run(benchmark.Task("What is 0 + 7?", id="sum-0"))
    assert report["eval"] == [{"passed": True}], report["error"]
    assert sums.last_run.to_arrow()["input_tokens"].to_pylist() == [200]
    [call] = rows(sums.last_run.to_arrow("traces").to_pylist(), "tool_call")
    assert (call["name"], call["content"], call["agent"]) == ("add", "9007", "adder")


def test_a_tool_that_code_calls_is_traced(name, provider):
    if name != "smolagents":
        pytest.skip("Only smolagents has agents that write code.")
    provider(script=lambda request: "<code>\nfinal_answer(add(0, b=7))\n</code>")

    @frameworks.smolagents
    def agent(endpoint):
        return framework_agents.smolagents("agent", endpoint.url, endpoint.key, [add], "CodeAgent")

    [row], traces = run(agent, cases(1))
    assert (row["status"], [call["arguments"] for call in rows(traces, "tool_call")]) == (
        "passed",
        ['{"a":0,"b":7}'],
    )


def test_the_frameworks_other_kind_of_agent_remembers_earlier_turns(name, provider):
    """A CrewAI agent without a crew, and a graph with a checkpointer."""
    if name not in ("crewai", "langgraph"):
        pytest.skip("It has one kind.")
    server = provider(script=adder)

    @getattr(frameworks, name)
    def agent(endpoint):
        made = getattr(framework_agents, name)("agent", endpoint.url, endpoint.key, [add])
        if name == "crewai":
            return made.agents[0]
        from langgraph.checkpoint.memory import InMemorySaver

        return made.builder.compile(InMemorySaver())

    [row], traces = run(agent, [cases(1)[0] | {"expected": "9009"}], user=["What is 2 + 7?"])
    assert (row["status"], row["input_tokens"]) == ("passed", 400), row["error_message"]
    assert [call["content"] for call in rows(traces, "tool_call")] == ["9007", "9009"]
    assert json.dumps(server.requests[-1]).count("What is 0 + 7?") == 1
