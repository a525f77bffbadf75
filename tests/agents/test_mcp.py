import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

from evalmill import Eval, UsageError, load, rejudge
from support.driving import started, wait_until
from support.tool_use import always, asking, obedient, results, traced

pytest.importorskip("mcp")

MODEL = "openai/agent"
SERVER = str(Path(__file__).parent.parent / "support" / "mcp_server.py")
SECRET = "pass-4815162342"
KEY = {"Authorization": f"Bearer {SECRET}"}


def local(*args, **more):
    return {"command": sys.executable, "args": [SERVER, *args], **more}


def configure(**servers):
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return "mcp.json"


def evaluation(cases, **options):
    return Eval(cases, mcp_servers="mcp.json", checks=[always], **options)


def pids():
    return [int(file.name) for file in Path().glob("pids/*")]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False)
    return state.stdout.strip()[:1] not in ("", "Z")


def on_disk(run):
    tables = [run.to_arrow(name).to_pylist() for name in ("results", "traces")]
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    return f"{tables}{files}"


def test_fifty_tasks_share_one_server_which_is_gone_afterwards(provider):
    server = provider(script=obedient)
    configure(test=local())
    cases = [asking(("add", {"a": n, "b": 1}), ("pid", {}), id=f"t{n:02}") for n in range(50)]
    run = evaluation(cases, model=MODEL, concurrency=10).run("run")
    sums, served_by = zip(*(row["output"].split(" | ") for row in results(run)), strict=True)
    assert (sums, len(set(served_by))) == (tuple(str(n + 1) for n in range(50)), 1)
    offered = [tool["function"]["name"] for tool in server.requests[0]["tools"]]
    assert offered == [
        "add",
        "count",
        "die",
        "env_read",
        "picture",
        "pid",
        "silent",
        "stall",
    ]  # From four pages
    assert not any(map(is_alive, pids()))

    before = (len(pids()), len(server.requests))
    Path("mcp.json").unlink()
    assert rejudge("run", checks=["contains=|"]).exit_code == 0
    assert (len(pids()), len(server.requests)) == before


@pytest.mark.heavy
def test_errors_and_silence_go_to_the_agent_and_a_dead_server_is_replaced(provider):
    provider(script=obedient)
    configure(test=local())
    seen = {}

    async def agent(task, ctx):
        if task.id == "b":
            await ctx.tools.call("die")
        if task.id == "d":  # It dies between calls.
            os.kill(int(seen["c"]), signal.SIGKILL)
            await anyio.sleep(1)
        seen[task.id] = (await ctx.tools.call("pid")).result
        calls = [("add", {"a": "x"}), ("silent", {}), ("picture", {})] if task.id == "a" else []
        return [(await ctx.tools.call(*call)).text for call in calls]

    cases = [{"id": name, "input": "Go"} for name in "abcd"]
    a, b, c, d = results(evaluation(cases, agent=agent, concurrency=1, tool_timeout=3).run("run"))
    invalid, silent, picture = json.loads(a["output"])
    assert invalid.startswith("Error: ") and "valid integer" in invalid
    assert silent.startswith("Error: Timeout")
    assert json.loads(picture) == {"type": "image", "mime_type": "image/png"}
    assert (b["status"], b["error_kind"], c["status"], d["status"]) == (
        "error",
        "mcp_server",
        "passed",
        "passed",
    )
    assert len(set(seen.values())) == 3


@pytest.mark.heavy
def test_a_bystander_of_a_servers_death_gets_its_verdict_on_a_resume():
    async def agent(task, ctx):
        if task.id == "killer":
            while not Path("silent").exists():
                await anyio.sleep(0.05)
            await ctx.tools.call("die")
        return (await ctx.tools.call("silent")).text

    configure(test=local())
    cases = [{"id": name, "input": "Go"} for name in ("bystander", "killer")]
    for statuses in (["error", "error"], ["passed", "error"]):
        Path("silent").unlink(missing_ok=True)
        run = evaluation(cases, agent=agent, tool_timeout=15).run("run", reuse=True)
        assert [row["status"] for row in results(run)] == statuses
    assert not any(map(is_alive, pids()))


@pytest.mark.heavy
@pytest.mark.parametrize("per_task", [False, True])
def test_a_servers_start_is_no_part_of_the_tool_timeout(per_task):
    async def agent(ctx):
        if not Path("slow").exists():
            await ctx.tools.call("die")
        return (await ctx.tools.call("add", {"a": 1, "b": 2})).text

    configure(test=local(per_task=per_task))
    slow = evaluation([{"input": "Go"}], agent=agent, tool_timeout=3)
    assert results(slow.run("run"))[0]["error_kind"] == "mcp_server"
    Path("slow").touch()
    assert results(slow.run("run"))[0]["output"] == "3"


@pytest.mark.heavy
def test_a_server_that_hangs_is_replaced_before_it_fails_other_tasks():
    async def agent(task, ctx):
        return (await ctx.tools.call(task.input)).text

    configure(test=local())
    cases = [{"id": "a", "input": "stall"}, {"id": "b", "input": "count"}]
    stalled, served = results(evaluation(cases, agent=agent, concurrency=1, tool_timeout=3).run("run"))
    assert (stalled["output"][:14], served["output"]) == ("Error: Timeout", "1")


@pytest.mark.heavy
def test_a_server_with_state_is_started_for_each_task_and_clashing_names_are_told_apart(provider):
    def add():
        return "mine"

    provider(script=obedient)
    configure(own=local(per_task=True), common=local(), off={"disabled": True})
    cases = [
        asking(("own__count", {}), ("own__count", {}), ("add", {}), ("common__count", {}), id=n) for n in "ab"
    ]
    run = evaluation(cases, model=MODEL, tools=[add]).run("run")
    assert sorted(row["output"] for row in results(run)) == ["1 | 2 | mine | 1", "1 | 2 | mine | 2"]
    assert not any(map(is_alive, pids()))


def test_a_server_gets_its_own_secrets_only_and_none_reaches_the_disk(provider, monkeypatch):
    provider(script=obedient)
    monkeypatch.setenv("HELD", SECRET)
    configure(
        test=local(
            env={"SERVICE_TOKEN": "${HELD}", "SHOP_PAT": "ghp_a1b2c3d4e5f6g7h8", "ZONE": "America/New_York"}
        )
    )
    names = ("SERVICE_TOKEN", "SHOP_PAT", "ZONE", "OPENAI_API_KEY")
    run = evaluation([asking(*(("env_read", {"name": name}) for name in names))], model=MODEL).run("run")
    assert results(run)[0]["output"] == "[secret] | [secret] | America/New_York | unset"
    assert not re.search(f"{SECRET}|ghp_", on_disk(run))


@contextmanager
def served(*args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, SERVER, *args, "--port", str(port)]) as process:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


async def adder(task, ctx):
    if task.id == "b":
        Path("outage").touch()
    return (await ctx.tools.call("add", {"a": 1, "b": 2})).text


def test_a_server_over_http_with_a_key_and_an_outage():
    cases = [{"id": name, "input": "Go"} for name in "ab"]
    with served() as origin:
        configure(web={"url": f"{origin}/mcp"})
        with pytest.raises(UsageError, match="'web' failed: HTTP 401"):
            evaluation(cases, agent=adder).run("run")
        configure(web={"type": "http", "url": f"{origin}/mcp", "headers": KEY})
        run = evaluation(cases, agent=adder, concurrency=1).run("run")
    assert [(row["output"], row["status"]) for row in results(run)] == [("3", "passed"), (None, "error")]
    assert "HTTP 503" in results(run)[1]["error_message"]
    assert SECRET not in on_disk(run)
    with pytest.raises(UsageError, match=r"'web' failed: .*[cC]onnect"):
        evaluation(cases, agent=adder).run("other")


@pytest.mark.heavy
def test_a_server_on_the_older_sse_transport():
    with served("--sse") as origin:
        configure(web={"type": "sse", "url": f"{origin}/sse", "headers": KEY})
        assert results(evaluation([{"id": "a", "input": "Go"}], agent=adder).run("run"))[0]["output"] == "3"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "signals", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGKILL]], ids=["once", "twice", "killed"]
)
def test_a_stubborn_server_and_its_child_do_not_outlive_the_run(provider, signals):
    provider(script=obedient)
    Path("cases.json").write_text(json.dumps([asking(("silent", {}))]))
    options = [
        "--model",
        MODEL,
        "--check",
        "contains=x",
        "--mcp-servers",
        configure(test=local("--stubborn")),
    ]
    with started("run", "cases.json", *options) as process:
        wait_until(Path("silent").exists)
        process.send_signal(signals[0])
        for number in signals[1:]:
            assert any("Stopping" in line for line in process.stderr)
            process.send_signal(number)
        assert process.wait() in (130, -signal.SIGKILL)
    assert len(pids()) == 4  # It was started once to list its tools, and once to serve.
    wait_until(lambda: not any(map(is_alive, pids())), seconds=15)


@pytest.mark.heavy
def test_a_published_server(provider):
    pytest.importorskip("mcp_server_time")
    provider(script=obedient)
    configure(time={"command": "mcp-server-time", "args": ["--local-timezone", "UTC"]})
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    cases = [
        asking(("convert_time", noon), id="a"),
        asking(("get_current_time", {"timezone": "Mars"}), id="b"),
    ]
    run = evaluation(cases, model=MODEL).run("run")
    assert "T21:00:00+09:00" in results(run)[0]["output"]
    assert "timezone" in traced(run, "tool_call", task_id="b")[0]["error"]


@pytest.mark.heavy
def test_the_files_and_command_lines_of_evals_run_unchanged(provider, evalmill, shared_data):
    def script(request):
        names = [tool["name"] for tool in request.body.get("tools", ())]
        if "env_read" in names and request.prompt.startswith("Search"):
            request.body["messages"][-1]["content"] = json.dumps([("env_read", {"name": "INHERITED"})])
            return obedient(request)
        return None

    provider(script=script)
    shutil.copytree(shared_data / "evals", "examples")
    shutil.copy("examples/mcp-servers.json", "mcp-config.json")
    Path("perplexity-mcp").write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, SERVER])}\n")
    Path("perplexity-mcp").chmod(0o755)
    env = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}", "INHERITED": "yes"}
    basic = "run --cases-file examples/cases.json --provider anthropic --model claude-3-5-sonnet-20241022"
    for more in (
        "",
        "--system 'You are a helpful assistant' --threshold 0.8",
        "--system @examples/system-prompt.txt --mcp-servers mcp-config.json --output evaluation-report.json",
    ):
        done = evalmill(*shlex.split(f"{basic} {more} --json"), env=env)
        assert json.loads(done.stdout or "{}").get("complete"), done.stderr
    assert [row["content"] for row in traced(load(json.loads(done.stdout)["run"]), "tool_call")] == ["yes"]
    assert Path("evaluation-report.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read .*mcp.json"),
        ("[]", "lists no servers"),
        ('{"mcpServers": {"a": {}}}', "server 'a': give either"),
        (
            '{"mcpServers": {"a": {"command": "sh", "args": "x"}}}',
            r"Expected `array`, got `str` - at `\$.args`",
        ),
        ('{"mcpServers": {"a": {"command": "sh", "perTask": true}}}', "Did you mean 'per_task'"),
        (
            '{"mcpServers": {"a": {"command": "sh", "env": {"K": "${NOT_SET_HERE}"}}}}',
            "NOT_SET_HERE}, which is not set",
        ),
        ('{"mcpServers": {"a": {"url": "localhost:1"}}}', "must start with http"),
        ('\ufeff{"servers": [{"name": "a", "command": ["no-such-mcp"]}]}', "no program 'no-such-mcp'"),
        ('{"servers": [{"command": ["sh", "-c"], "args": ["echo No key >&2"]}]}', "It printed: No key"),
    ],
)
def test_a_bad_file_or_server_is_named_before_anything_is_spent(provider, text, message):
    server = provider()
    Path("mcp.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        evaluation([{"input": "Go"}], model=MODEL).run("run")
    assert not (server.requests or Path("run").exists())


def test_structured_content_reaches_the_agent_unless_it_repeats_the_text():
    configure(test=local("--echo"))
    calls = [
        (["Found 2 orders."], {"orders": [7, 9]}, False, 'Found 2 orders.\n{"orders":[7,9]}'),
        (["3"], {"result": 3, "unit": "kg"}, False, '3\n{"result":3,"unit":"kg"}'),
        (["No such order."], {"known": [7]}, True, 'Error: No such order.\n{"known":[7]}'),
        ([], {"known": [7]}, True, 'Error: {"known":[7]}'),
        ([], {"a": 1}, False, '{"a":1}'),
        (['{\n "b": 2,\n "a": 1\n}'], {"a": 1, "b": 2}, False, '{\n "b": 2,\n "a": 1\n}'),
        (["Here:", '{"a": 1}'], {"a": 1}, False, 'Here:\n{"a": 1}'),
        (["a file's text"], {"content": "a file's text"}, False, "a file's text"),
        (["x", "2"], {"result": ["x", 2]}, False, "x\n2"),
    ]

    async def agent(ctx):
        arguments = (
            {"texts": texts, "data": data, "is_error": is_error} for texts, data, is_error, _ in calls
        )
        return [(await ctx.tools.call("echo", each)).text for each in arguments]

    [row] = results(evaluation([{"input": "Go"}], agent=agent).run("run"))
    assert json.loads(row["output"]) == [told for *_, told in calls]
