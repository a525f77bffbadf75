"""Floors that call a model or an agent: the bare HTTP calls on pyreqwest and uvloop, a check, and Parquet."""

import asyncio
import os
import sys
import time
from functools import partial

import orjson
import uvloop
from pyreqwest.client import ClientBuilder

from pathbench import subjects
from pathbench.floors import WIDTH, Results, arrow, read, scored, status

URL = os.environ["ANTHROPIC_BASE_URL"]
_NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
_ADD = {"name": "add", "parameters": {"type": "object", "properties": _NUMBERS, "required": ["a", "b"]}}
_GRADE = 'Does the answer say what is expected? Reply as {"reasoning": "...", "score": 0 to 1}.'

client = ClientBuilder().no_proxy().error_for_status().build()


async def post(path, body):
    reply = await client.post(URL + path).body_bytes(orjson.dumps(body)).build().send()
    return (await reply.bytes()).to_bytes()


async def chat(model, messages, **more):
    reply = orjson.loads(await post("/v1/chat/completions", {"model": model, "messages": messages, **more}))
    return reply["choices"][0]["message"], reply["usage"]["total_tokens"]


def user(text):
    return {"role": "user", "content": text}


async def each(cases, solve, width=WIDTH):
    async def work(results):
        for case in cases:
            start = time.monotonic()
            results.add(await solve(case) | {"latency_s": time.monotonic() - start})

    with Results() as results:
        await asyncio.gather(*(work(results) for _ in range(width)))


def run(path, solve, width=WIDTH):
    uvloop.run(each(read(path), solve, width))


def on_threads(path, solve):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(WIDTH) as pool:
        run(path, lambda case: asyncio.wrap_future(pool.submit(solve, case)))


async def _asked(name, case):
    said, tokens = await chat(name, [user(case["question"])])
    return scored(case, said["content"], tokens=tokens)


def model(path, name):
    run(path, partial(_asked, name))


async def _judged(case):
    row = await _asked("agent", case)
    shown = f"Question: {row['question']}\nExpected: {row['answer']}\nAnswer: {row['output']}"
    said, _ = await chat("judge", [{"role": "system", "content": _GRADE}, user(shown)])
    verdict = orjson.loads(said["content"])
    return row | verdict | {"status": status(verdict["score"] >= 0.8)}


def judged(path):
    run(path, _judged, 2 * WIDTH)  # evalmill's ceiling is for each model.


def resume(path):
    """The cases that have no row yet."""
    done = set(arrow()[1].read_table("run/results", columns=["id"])["id"].to_pylist())
    uvloop.run(each((case for case in read(path) if case["id"] not in done), _judged))


def sync_model(path):
    from pyreqwest.client import SyncClientBuilder

    blocking = SyncClientBuilder().no_proxy().error_for_status().build()

    def solve(case):
        body = orjson.dumps({"model": "agent", "messages": [user(case["question"])]})
        reply = blocking.post(f"{URL}/v1/chat/completions").body_bytes(body).build().send()
        data = orjson.loads(reply.bytes().to_bytes())
        return scored(case, data["choices"][0]["message"]["content"], tokens=data["usage"]["total_tokens"])

    on_threads(path, solve)


async def _use_tools(name, messages, tool):
    total = 0
    while True:
        said, tokens = await chat(name, messages, tools=[{"type": "function", "function": _ADD}])
        messages.append(said)
        total += tokens
        if not said.get("tool_calls"):
            return total
        for call in said["tool_calls"]:
            result = tool(**orjson.loads(call["function"]["arguments"]))
            result = await result if asyncio.iscoroutine(result) else result
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})


async def _looped(name, tool, case):
    messages = [user(case["question"])]
    tokens = await _use_tools(name, messages, tool)
    return scored(case, messages[-1]["content"], tokens=tokens, transcript=orjson.dumps(messages))


def tool_loop(path, name):
    run(path, partial(_looped, name, subjects.add))


def mcp(path, name):
    from mcp import Client, StdioServerParameters

    async def main():
        server = StdioServerParameters(
            command=sys.executable, args=["-m", "pathbench.mcp_server"], env=dict(os.environ)
        )
        async with Client(server) as session:

            async def add(**arguments):
                return (await session.call_tool("add", arguments)).content[0].text

            await each(read(path), partial(_looped, name, add))

    uvloop.run(main())


def simulated_user(path):
    sides = {"user": "assistant", "assistant": "user"}

    async def solve(case):
        till, messages = subjects.Till(), [user(case["question"])]
        tokens = await _use_tools("tools-1", messages, till.add)
        for _ in range(subjects.USER_MESSAGES - 1):
            spoken = [said for said in messages if said["role"] in sides and said["content"]]
            mirrored = [{"role": sides[said["role"]], "content": said["content"]} for said in spoken]
            said, _ = await chat("customer", [{"role": "system", "content": "Play a customer."}, *mirrored])
            messages.append(user(said["content"]))
            tokens += await _use_tools("tools-1", messages, till.add)
        row = scored(case, messages[-1]["content"], tokens=tokens, transcript=orjson.dumps(messages))
        passed = row["status"] == "passed" and subjects.kept_each_sum(till.state)
        return row | {"status": status(passed), "state": orjson.dumps(till.state)}

    run(path, solve, 2 * WIDTH)


def litellm_loop(path):
    import litellm

    async def solve(case):
        reply = await litellm.acompletion("anthropic/agent", [user(case["question"])])
        return scored(case, reply.choices[0].message.content, tokens=reply.usage.total_tokens)

    run(path, solve)


def _events(body):
    return [orjson.loads(line[5:]) for line in body.split(b"\n") if line.startswith(b"data:")]


async def _remote_answer(adapter, query):
    match adapter:
        case "http":
            return orjson.loads(await post("/http", {"query": query}))["output"]
        case "streaming":
            return "".join(
                event.get("text", "") for event in _events(await post("/streaming", {"query": query}))
            )
        case "langserve":
            return orjson.loads(await post("/langserve/invoke", {"input": query}))["output"]["content"]
        case "crewai":
            return orjson.loads(await post("/crewai", {"inputs": {"query": query}}))["raw"]
        case "langgraph":
            thread = orjson.loads(await post("/threads", {}))["thread_id"]
            stream = await post(f"/threads/{thread}/runs/stream", {"input": {"messages": [user(query)]}})
            return _events(stream)[-1]["messages"][-1]["content"]
        case "openai-responses":
            reply = orjson.loads(await post("/v1/responses", {"model": "agent", "input": query}))
            return reply["output"][-1]["content"][0]["text"]


def remote(path, adapter):
    async def solve(case):
        return scored(case, await _remote_answer(adapter, case["question"]))

    run(path, solve)


def framework(path, name):
    """The same agent, made for each task and run by the framework's own method, straight to the provider."""
    import framework_agents

    def make():
        return getattr(framework_agents, name)("tools-1", f"{URL}/v1", "key", [subjects.add])

    def solve_blocking(case):
        query = case["question"]
        match name:
            case "smolagents":
                return scored(case, str(make().run(query)))
            case "crewai":
                return scored(case, make().kickoff({"input": query, "history": ""}).raw)
            case "camel":
                return scored(case, make().step(query).msg.content)

    async def solve(case):
        query = case["question"]
        match name:
            case "langgraph":
                return scored(
                    case, (await make().ainvoke({"messages": [user(query)]}))["messages"][-1].content
                )
            case "llamaindex":
                return scored(case, str(await make().run(query)))
            case "pydantic_ai":
                return scored(case, (await make().run(query)).output)
            case "openai_agents":
                from agents import Runner

                return scored(case, (await Runner.run(make(), query)).final_output)

    make()  # Threads that import one package at once can deadlock.
    if name in ("smolagents", "crewai", "camel"):
        on_threads(path, solve_blocking)
    else:
        run(path, solve)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
