"""What is no answer is never graded, and what it cost is still counted."""

import json
from pathlib import Path

import anyio
import pytest

from evalmill import Eval, UsageError, resume
from evalmill.errors import TaskError
from evalmill.http_agents.events import events_in
from evalmill.http_agents.replies import STATE_KEYS, read_reply
from evalmill.http_agents.streams import read_stream
from support.agent_servers import Raw, sse
from support.driving import rows

TOKEN = {"type": "token", "token": "Paris"}
CALL = {"type": "ai", "content": "Paris?", "tool_calls": [{"name": "a", "id": "1"}, {"name": "b", "id": "2"}]}


def cases(count, **more):
    return [{"input": f"case {number}", "expected": "Paris", **more} for number in range(count)]


def streamed(*told):
    body = "".join(it if isinstance(it, str) else f"data: {json.dumps(it)}\n\n" for it in told)
    return anyio.run(lambda: read_stream(events_in(body.encode()), "q", None))


def spent(run):
    return json.loads((run.path / "manifest.json").read_text())["spend"]["agent"]["priced_usd"]


@pytest.mark.parametrize(
    "event",
    [
        *(
            {"type": kind}
            for kind in ("RUN_ERROR", "workflow_error", "run.failed", "failed", "response.failed")
        ),
        *({"event": kind} for kind in ("RunError", "thread.run.cancelled", "timeout", "node_failed")),
        "event: run_error\ndata: boom\n\n",
        'event: run_error\ndata: {"type": "message"}\n\n',
        {"type": "status", "status": "failed", "error": "boom"},
        {"type": "workflow_finished", "data": {"status": "failed"}},
        {"type": "system", "error": "boom"},
        {"type": "step_end", "error": "boom", "output": "Paris"},
        {"type": "token", "token": "", "error": "boom"},
        {"choices": [{"delta": {}, "finish_reason": "error"}]},
    ],
)
def test_an_error_after_a_token_ends_the_stream_with_no_answer(event):
    with pytest.raises(TaskError, match="reported an error"):
        streamed(TOKEN, event)


@pytest.mark.parametrize(
    "event",
    [
        {"type": "tool_error", "name": "search", "message": "boom"},
        {"type": "tool_result", "name": "search", "error": "boom"},
        {"type": "step_failed", "message": "boom"},
        {"type": "node_finished", "data": {"status": "failed", "error": "boom"}},
        {"type": "status", "tool": "search", "status": "failed"},
        {"type": "status", "status": "running", "error": None},
    ],
)
def test_an_agent_may_recover_from_a_failed_step(event):
    assert streamed(TOKEN, event, TOKEN).output == "ParisParis"


@pytest.mark.parametrize(
    "more",
    [
        *({"status": status} for status in (500, "404", "timeout", "cancelled", "Timed out")),
        {"statusCode": 500},
        {"is_error": True},
        {"type": "error"},
        {"finish_reason": "error"},
        {"error_message": "boom"},
        {"exception": "boom"},
        {"metadata": {"error": "boom"}},
        {"output": {"status": "error", "text": "Paris"}},
        {"output": {"status": "failed", "message": "Paris"}},
        {"choices": [{"message": {"role": "assistant", "content": "Paris"}, "finish_reason": "error"}]},
    ],
)
def test_an_error_beside_an_output_is_no_answer(more):
    with pytest.raises(TaskError, match="reported an error"):
        read_reply({"output": "Paris"} | more, "q")


@pytest.mark.parametrize(
    "more",
    [
        {"status": 200, "error": None, "is_error": False, "error_message": "", "metadata": {"error": None}},
        {"status": "completed_without_error", "steps": [{"tool": "a", "error": "boom", "status": "failed"}]},
        {"output": {"status": "cancelled", "city": "Paris"}},
        {"output": {"status": "failed", "city": "Paris"}},
    ],
)
def test_an_answer_may_tell_of_other_failures(more):
    assert "Paris" in read_reply({"output": "Paris"} | more, "q").output


@pytest.mark.parametrize(
    "others",
    [
        [{"role": "user", "content": "No"}, {"role": "tool", "content": "No"}],
        [{"type": "message", "message": {"role": "system", "content": "No"}}],
        [{"type": "final", "data": {"role": "user", "content": "No"}}],
        [{"type": "human", "content": "No"}, {"type": "ToolMessageChunk", "content": "No"}],
        [
            {"choices": [{"delta": delta, "finish_reason": "stop"}]}
            for delta in ({"role": "tool"}, {"content": "No"})
        ],
        [
            {"type": "TEXT_MESSAGE_START", "messageId": "m", "role": "user"},
            {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "No"},
        ],
        ["event: user\ndata: No\n\n"],
    ],
)
def test_only_the_agents_own_messages_make_its_answer(others):
    assert streamed(*others, {"role": "assistant", "content": "Paris"}).output == "Paris"


@pytest.mark.parametrize(("last", "cost"), [({}, None), ({"cost": 0}, 0.01)])
def test_steps_give_a_cost_only_if_each_states_one(last, cost):
    answer = read_reply({"output": "a", "steps": [{"tool": "a", "cost": 0.01}, {"tool": "b"} | last]}, "q")
    assert next((call.usage.cost_usd for call in answer.calls), None) == cost


@pytest.mark.parametrize("results", [[], [{"type": "tool", "content": "Paris", "tool_call_id": "1"}]])
def test_a_graph_that_waits_for_a_tool_has_not_answered(results):
    state = {"messages": [CALL, *results]}
    for read in (lambda: read_reply(state, "q", STATE_KEYS), lambda: streamed(state)):
        with pytest.raises(TaskError, match="has no result"):
            read()


@pytest.mark.parametrize(
    ("adapter", "reply"),
    [
        ("http", {"output": "Paris", "cost": 0.1}),
        ("http", {"error": "boom", "cost": 0.1}),
        ("http", {"error": "rate limit", "cost": 0.1}),
        ("http", Raw(json.dumps({"detail": "No", "cost": 0.1}), 400)),
        ("streaming", sse(TOKEN, {"type": "error", "cost": 0.1})),
        ("streaming", sse({"type": "usage", "cost": 0.1}, {"type": "error"})),
    ],
)
def test_every_stated_cost_counts_against_the_cap_also_on_a_resume(serve, adapter, reply):
    server = serve(lambda request: reply)
    Eval(cases(9), agent=server.url, adapter=adapter, checks="contains", max_cost=0.55).run("run")

    run = resume("run")

    assert (run.exit_code, len(server.posts), spent(run)) == (3, 5, pytest.approx(0.5))


def test_the_turns_of_unfinished_conversations_count_once(serve):
    server = serve(lambda request: {"output": "Paris", "cost": 0.1})
    options = {"agent": server.url, "checks": "contains", "user": ["And?", "And?"]}
    Eval(cases(3), max_cost=0.55, **options).run("run")

    assert (spent(resume("run")), len(server.posts)) == (pytest.approx(0.5), 5)
    assert (spent(resume("run", max_cost=2)), len(server.posts)) == (pytest.approx(0.9), 9)
    assert [row["cost_usd"] for row in rows("run")] == pytest.approx([0.3] * 3)


@pytest.mark.parametrize(
    ("first", "statuses"), [(None, []), ({"output": "Paris"}, ["error"] * 3 + ["passed"])]
)
def test_a_403_for_want_of_a_key_stops_a_run_that_has_had_no_answer(serve, first, statuses):
    refusal = Raw(json.dumps({"detail": "Not authenticated"}), 403)
    server = serve(lambda request: first if first and len(server.posts) == 1 else refusal)

    Eval(cases(4), agent=server.url, checks="contains", concurrency=1).run("run")

    assert (sorted(row["status"] for row in rows("run")), len(server.posts)) == (statuses, len(statuses) or 1)


def test_an_unset_variable_is_blamed_on_no_case(serve):
    with pytest.raises(UsageError, match=r"^The agent's settings use \$\{NOT_SET_HERE\}"):
        Eval(cases(1), agent=serve(str).url, headers={"X": "${NOT_SET_HERE}"}, checks="contains").run("run")


def test_connect_asks_for_the_key_that_a_server_wants(serve, evalmill):
    done = evalmill("connect", serve(lambda request: Raw("No.", 401)).url)

    assert (done.returncode, Path("eval.yaml").exists()) == (3, False)
    assert "--header 'Authorization: Bearer" in done.stderr and "No agent" not in done.stderr


def test_a_run_stops_when_no_reply_can_be_read_and_says_what_to_give(serve, evalmill, sums):
    server = serve(lambda request: {"said": "Paris"})

    done = evalmill("run", sums(50), "--agent", server.url, "--check", "number", "--concurrency", "1")

    assert (done.returncode, len(server.posts) < 25) == (3, True)
    assert "response=PATH" in done.stdout and '{"said":"Paris"}' in done.stdout


def test_connect_learns_the_field_that_fastapi_misses(serve, evalmill, sums):
    missing = Raw(json.dumps({"detail": [{"type": "missing", "loc": ["body", "question"]}]}), 422)
    server = serve(lambda request: {"reply": "Paris"} if "question" in (request.body or ()) else missing)

    Eval(cases(1), agent=server.url, checks="exact").run("refused")
    assert "--adapter-option 'request=" in rows("refused")[0]["error_message"]

    assert evalmill("connect", f"{server.url}/ask").returncode == 0
    evalmill("run", sums(1), "--check", "exact", "--out", "run")
    assert rows("run")[0]["output"] == "Paris"


@pytest.mark.parametrize("options", [{}, {"adapter": "streaming"}, {"adapter_options": {"response": "@"}}])
def test_a_request_that_was_only_accepted_has_no_answer(serve, options):
    Eval(cases(1), agent=serve(lambda request: Raw("Paris", 202)).url, checks="exact", **options).run("run")

    assert "202 Accepted" in rows("run")[0]["error_message"]
