"""A task is `failed` only if its agent had a fair try. An outage is an `error`, which `resume` mends."""

import asyncio
import json
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import requests

from evalmill import Eval, ToolError
from support.agent_servers import Raw, Server, held_port
from support.driving import rows, sum_cases
from support.tool_use import always, asking, obedient, results

MODEL = "openai/agent"
SERVICE = SimpleNamespace()


@pytest.fixture
def service():
    """An agent's server that is also a model provider. It never replies to a request that `hangs` picks."""
    over = threading.Event()

    def script(request):
        asked = request.body and (request.body.get("query") or request.body["messages"][-1]["content"])
        number = int(asked.split()[2]) if asked else 0
        if SERVICE.hangs(number):
            over.wait(30)
        if SERVICE.status != 200:
            return Raw({}, SERVICE.status)
        answer = str(number + 7)
        return {"output": answer, "choices": [{"message": {"role": "assistant", "content": answer}}]}

    with Server(script) as server:
        vars(SERVICE).update(url=server.url, status=200, hangs=lambda number: False)
        SERVICE.sdk = openai.OpenAI(base_url=server.url, api_key="key", max_retries=0)
        SERVICE.ask = SERVICE.sdk.chat.completions.create
        yield SERVICE
        over.set()


def with_the_sdk(messages):
    return SERVICE.ask(model="m", messages=messages).choices[0].message.content


async def with_the_async_sdk(messages):
    async with openai.AsyncOpenAI(base_url=SERVICE.url, api_key="key", max_retries=0) as client:
        [reply] = await asyncio.gather(client.chat.completions.create(model="m", messages=messages))
    return reply.choices[0].message.content


async def in_the_loops_threads(messages):
    return await asyncio.to_thread(with_the_sdk, messages)


def in_its_own_threads(messages):
    return ThreadPoolExecutor().submit(with_the_sdk, messages).result()


def with_urllib(input, timeout=None):
    with urllib.request.urlopen(SERVICE.url, json.dumps({"query": input}).encode(), timeout) as reply:
        return json.load(reply)["output"]


def with_its_own_timeout(input):
    return with_urllib(input, 0.3 if SERVICE.hangs(0) else None)


def evaluation(agent, cases):
    return Eval(sum_cases(cases), agent=agent or SERVICE.url, check="exact", quiet=True)


def statuses(run):
    return "".join(row["status"][0] for row in sorted(rows(run.path), key=lambda row: int(row["expected"])))


@pytest.mark.parametrize("cases", [1, 4])
@pytest.mark.parametrize(
    "agent",
    [
        None,
        with_the_sdk,
        with_the_async_sdk,
        in_the_loops_threads,
        in_its_own_threads,
        with_urllib,
        with_its_own_timeout,
    ],
)
def test_a_service_that_answers_nobody_gives_errors_that_a_resume_mends(service, agent, cases):
    service.hangs = lambda number: True
    run = evaluation(agent, cases).run("run", timeout=0.5)
    assert (statuses(run), run.exit_code) == ("e" * cases, 3)
    service.hangs = lambda number: False
    assert statuses(evaluation(agent, cases).run("run", reuse=True)) == "p" * cases


@pytest.mark.parametrize("agent", [None, with_urllib])
@pytest.mark.parametrize(
    ("hanging", "wanted"),
    [({2}, "ppfppppp"), ({7}, "pppppppf"), ({0, 1, 3}, "ffpfpppp"), ({3, 4, 5, 6, 7}, "pppeeeee")],
    ids=["one task", "the last", "a few", "all from some point on"],
)
def test_a_timeout_is_the_agents_own_only_while_other_tasks_get_answers(service, agent, hanging, wanted):
    service.hangs = hanging.__contains__
    assert statuses(evaluation(agent, 8).run(timeout=2)) == wanted


async def sleeps(input):
    await asyncio.sleep(30)


@pytest.mark.parametrize("agent", [sleeps, lambda input: time.sleep(2)])
def test_an_agent_that_is_stuck_in_its_own_code_fails_though_none_answers(agent):
    assert statuses(evaluation(agent, 4).run(timeout=0.2)) == "ffff"


def raising(error):
    def agent(input):
        raise error

    return agent


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("gave up: Error code: 429 - {'error': {'message': 'Slow down'}}"), "e"),
        (ValueError("LLM failed: HTTP Error 502: Bad Gateway"), "e"),
        (Exception("503 Server Error: Unavailable for url"), "e"),
        (RuntimeError("3 tries: Connection error."), "e"),
        (subprocess.CalledProcessError(1, "agent", stderr="openai.RateLimitError"), "e"),
        (ValueError("expected 429 apples and 503 pears"), "f"),
        (Exception("429 Resource has been exhausted (e.g. check quota)."), "e"),
        (OSError("FATAL: sorry, too many clients already"), "e"),
        (RuntimeError("{'status': 503}"), "e"),
        (AssertionError("order status 500 is not valid"), "f"),
        (ValueError("no area code 502 here"), "f"),
        (KeyError("quota"), "f"),
        (TimeoutError("the search went on too long"), "f"),
        (subprocess.CalledProcessError(1, "agent", stderr="IndexError"), "f"),
    ],
)
def test_an_outage_that_an_agent_passes_on_in_its_own_words_is_an_error(error, status):
    assert statuses(evaluation(raising(error), 1).run()) == status


def by_requests(key: str):
    requests.get(SERVICE.url, timeout=30).raise_for_status()


def by_httpx(key: str):
    try:
        httpx.get(SERVICE.url).raise_for_status()
    except httpx.HTTPError as error:
        raise RuntimeError("The lookup failed.") from error


def by_urllib(key: str):
    urllib.request.urlopen(SERVICE.url).close()


def use(tool, cases=1, arguments=None, **options):
    asked = [asking((tool.__name__, arguments or {"key": "k"}), id=str(number)) for number in range(cases)]
    return results(Eval(asked, model=MODEL, tools=[tool], checks=[always]).run("run", **options))


@pytest.mark.parametrize("tool", [by_requests, by_httpx, by_urllib])
@pytest.mark.parametrize("status", [503, 500, 429, 401])
def test_a_tools_outage_is_an_error_that_a_resume_mends(provider, service, tool, status):
    provider(script=obedient)
    service.status = status
    assert [(row["status"], row["error_kind"]) for row in use(tool)] == [("error", "tool")]
    service.status = 200
    assert [(row["status"], row["output"]) for row in use(tool, reuse=True)] == [("passed", "null")]


@pytest.mark.parametrize("tool", [by_requests, by_httpx, by_urllib])
def test_the_model_is_told_that_what_it_asked_for_is_not_there(provider, service, tool):
    provider(script=obedient)
    service.status = 404
    assert use(tool)[0]["output"].startswith("Error: ")


def test_the_model_is_told_that_an_address_of_its_own_choosing_does_not_answer(provider):
    def fetch(url: str):
        httpx.get(url)

    provider(script=obedient)
    with held_port() as held:
        [row] = use(fetch, arguments={"url": f"http://127.0.0.1:{held.getsockname()[1]}"})
    assert row["output"].startswith("Error: ConnectError")


def test_a_tool_may_tell_the_model_of_an_outage_on_purpose(provider):
    def flaky(key: str):
        raise ToolError("HTTP 503 Service Unavailable")

    provider(script=obedient)
    assert use(flaky)[0]["output"] == "Error: HTTP 503 Service Unavailable"


def test_a_tool_that_answers_nobody_gives_errors(provider, service):
    provider(script=obedient)
    service.hangs = lambda number: True
    assert [row["status"] for row in use(by_urllib, 5, tool_timeout=1)] == ["error"] * 5


MCP_SERVER = """
import sys, urllib.request
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
server = MCPServer("lookups")
@server.tool()
def look_up() -> int:
    try:
        return urllib.request.urlopen(sys.argv[1]).status
    except OSError as error:
        raise ToolError(str(error))
server.run()
"""


def test_an_outage_behind_an_mcp_server_is_an_error(provider, service):
    pytest.importorskip("mcp")
    provider(script=obedient)
    entry = {"command": sys.executable, "args": ["-c", MCP_SERVER, service.url]}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    service.status = 503
    [row] = results(
        Eval([asking(("look_up", {}))], model=MODEL, mcp_servers="mcp.json", checks=[always]).run()
    )
    assert (row["status"], row["error_kind"]) == ("error", "mcp_server")
