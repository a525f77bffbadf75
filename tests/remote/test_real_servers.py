"""`langgraph dev`, LangServe and a CrewAI crew, on loopback, with the stand-in as their model."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from evalmill import Eval, resume
from evalmill.standin import Response, StandIn
from support.agent_servers import held_port
from support.driving import rows, wait_until
from support.envs import CREWAI, NO_TELEMETRY, python_env

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

SERVERS = Path(__file__).with_name("servers")
LANGCHAIN = (
    *("langgraph-cli[inmem]==0.4.40", "langgraph==1.3.6", "langgraph-api==0.16.7"),
    *("langserve==0.3.3", "fastapi==0.170.9", "langchain-openai==1.8.11"),
)
SUMS = [
    {"id": "right", "input": "What is 2 + 7?", "expected": "9"},
    {"id": "wrong", "input": "What is 5 + 7?", "expected": "12"},
]
WEATHER = {"id": "weather", "input": "Weather?", "expected": "Sunny in Oslo"}
TALK = {"id": "talk", "turns": ["Weather?", "Hello", "Recap"], "expected": "Weather? > Hello > Recap"}

is_down = []


def script(request):
    messages = request.body["messages"]
    if messages[-1]["role"] == "tool":
        return f"It says: {request.prompt}"
    if request.prompt == "Weather?" and request.body.get("tools"):
        return {"tool_calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}]}
    if request.prompt == "Recap":
        said = " > ".join(message["content"] for message in messages if message["role"] == "user")
        return Response(429) if is_down else said
    return '{"city": "Oslo", "sky": "clear"}' if request.prompt == "As JSON" else None


@contextmanager
def serving(command, folder):
    shutil.copytree(SERVERS, folder, dirs_exist_ok=True)
    with held_port() as held:
        port = held.getsockname()[1]
    with StandIn(script=script) as model, (folder / "log").open("w") as log:
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=inherited | model.env | NO_TELEMETRY | {"CREWAI_STORAGE_DIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )

        def listens():
            assert process.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens, 300)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def langgraph(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("langgraph"), python_env("langservers", *LANGCHAIN)
    graphs = {name: f"./graphs.py:{name}" for name in ("agent", "writer")}
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    flags = ["--no-browser", "--no-reload", "--allow-blocking", "--n-jobs-per-worker", "10"]
    with serving([python.with_name("langgraph"), "dev", *flags], folder) as url:
        yield url


@pytest.fixture(scope="module")
def langserve(tmp_path_factory):
    command = [python_env("langservers", *LANGCHAIN), "-m", "uvicorn", "chains:app"]
    with serving(command, tmp_path_factory.mktemp("langserve")) as url:
        yield url


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    command = [python_env("crewai", *CREWAI, evalmill=True), "-m", "uvicorn", "crew:app"]
    with serving(command, tmp_path_factory.mktemp("crew")) as url:
        yield url


def run(cases, url, adapter, **options):
    Eval(cases, agent=url, adapter=adapter, adapter_options=options, checks="contains").run("run")
    return {row["task_id"]: row for row in rows("run")}


def traced(task, kind):
    return [row for row in rows("run", "traces") if (row["task_id"], row["kind"]) == (task, kind)]


def assert_sums_are_told_apart(found):
    assert [(found[name]["status"], found[name]["output"]) for name in ("right", "wrong")] == [
        ("passed", "The answer is 9."),
        ("failed", "The answer is 13."),
    ]


def assert_weather_is_traced(found):
    [call] = traced("weather", "tool_call")
    assert (call["name"], json.loads(call["arguments"]), call["content"]) == (
        "get_weather",
        {"city": "Oslo"},
        "Sunny in Oslo",
    )
    calls = traced("weather", "model_call")
    assert (found["weather"]["status"], len(calls)) == ("passed", 2)
    assert found["weather"]["cost_usd"] == pytest.approx(sum(call["cost_usd"] for call in calls))


@pytest.mark.parametrize("streaming", [False, True])
def test_the_langgraph_server(langgraph, streaming):
    faults = [{"id": text, "input": text, "expected": text} for text in ("Crash", "Ask a person")]

    found = run([*SUMS, WEATHER, TALK, *faults], langgraph, "langgraph", streaming=streaming)

    assert_sums_are_told_apart(found)
    assert_weather_is_traced(found)
    assert (found["talk"]["output"], len(traced("talk", "tool_call"))) == (TALK["expected"], 1)
    assert [(found[fault["id"]]["status"], found[fault["id"]]["error_kind"]) for fault in faults] == [
        ("failed", "crash"),
        ("failed", "paused"),
    ]
    assert "the graph's own bug" in found["Crash"]["error_message"]
    assert (traced("right", "message")[-1]["first_token_s"] is not None) == streaming


@pytest.mark.parametrize("thread_is_lost", [False, True])
def test_a_conversation_goes_on_after_an_outage_of_the_graphs_model(langgraph, thread_is_lost):
    def send(method, path, body=None):
        request = urllib.request.Request(
            langgraph + path, body, {"content-type": "application/json"}, method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    is_down.append(True)
    try:
        found = run([TALK], langgraph, "langgraph")
    finally:
        is_down.clear()
    assert (found["talk"]["status"], found["talk"]["error_kind"]) == ("error", "agent_outage")
    for thread in json.loads(send("POST", "/threads/search", b'{"limit": 100}')) if thread_is_lost else ():
        send("DELETE", f"/threads/{thread['thread_id']}")

    resume("run")

    assert [row["output"] for row in rows("run")] == [TALK["expected"]]


def test_a_graph_without_messages(langgraph):
    assert_sums_are_told_apart(run(SUMS, langgraph, "langgraph", assistant_id="writer", input_key="topic"))


@pytest.mark.parametrize(
    ("adapter", "path"),
    [
        *(("http", "/agent/invoke"), ("streaming", "/agent/stream"), ("langserve", "/agent")),
        *(("langserve", "/model/invoke"), ("langserve", "/model/stream")),
        *(("langserve", "/fields/invoke"), ("langserve", "/fields/stream")),
    ],
)
def test_langserve(langserve, adapter, path):
    found = run([*SUMS, TALK], langserve + path, adapter)

    assert_sums_are_told_apart(found)
    assert found["talk"]["output"] == TALK["expected"]
    assert (found["right"]["cost_usd"] is not None) == path.startswith("/model")
    assert (traced("right", "message")[-1]["first_token_s"] is not None) == path.endswith("/stream")


@pytest.mark.parametrize("route", ["invoke", "stream"])
def test_langserve_without_a_schema(langserve, route):
    adapter = "http" if route == "invoke" else "streaming"
    assert_sums_are_told_apart(run(SUMS, f"{langserve}/hidden/{route}", adapter, input_key="topic"))


@pytest.mark.parametrize(
    ("adapter", "path"),
    [("langserve", "/graph/invoke"), ("langserve", "/graph/stream"), ("langgraph", "/api/chat")],
)
def test_a_graph_behind_a_route(langserve, adapter, path):
    found = run([*SUMS, WEATHER, TALK], langserve + path, adapter)

    assert_sums_are_told_apart(found)
    assert_weather_is_traced(found)
    assert found["talk"]["output"] == TALK["expected"]


@pytest.mark.parametrize("route", ["invoke", "stream"])
def test_a_chain_that_returns_data(langserve, route):
    found = run(
        [{"id": "a", "input": "As JSON", "expected": "Oslo"}], f"{langserve}/json/{route}", "langserve"
    )

    assert json.loads(found["a"]["output"]) == {"city": "Oslo", "sky": "clear"}


@pytest.mark.parametrize("route", ["invoke", "stream"])
def test_a_chains_crash_cannot_be_told_from_an_outage(langserve, route):
    [row] = run(SUMS[:1], f"{langserve}/crash/{route}", "langserve").values()

    assert (row["status"], row["output"], row["attempts"]) == ("error", None, 1)


def test_a_crew(crew):
    found = run(SUMS, f"{crew}/crew", "crewai", model="gpt-5.4-mini")

    assert_sums_are_told_apart(found)
    assert [(row["name"], row["agent"]) for row in traced("right", "tool_call")] == [("crew_task", "Solver")]
    assert found["right"]["input_tokens"] > 0 < found["right"]["cost_usd"]


@pytest.mark.parametrize(
    ("server", "adapter", "path"),
    [
        ("langgraph", "langgraph", ""),
        ("langserve", "langserve", "/agent/invoke"),
        ("crew", "crewai", "/crew"),
    ],
)
def test_connect_recognises_each(request, evalmill, server, adapter, path):
    url = request.getfixturevalue(server)
    Path("cases.json").write_text(json.dumps(SUMS[:1]))

    assert evalmill("connect", url).returncode == 0

    config = yaml.safe_load(Path("eval.yaml").read_text())
    assert (config["adapter"], config["agent"]) == (adapter, url + path)
    assert evalmill("run", "cases.json", "--check", "number").returncode == 0
