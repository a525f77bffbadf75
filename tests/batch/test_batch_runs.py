"""Whole runs through batches: answers, prices, gathering, and what providers refuse."""

import asyncio
import json
import threading
from collections import Counter
from pathlib import Path

import pytest

from evalmill import Eval, SimulatedTool, SimulatedUser, UsageError
from evalmill.batch import admission, dispatch, state
from evalmill.batch.anthropic import Anthropic
from evalmill.batch.openai import OpenAI
from evalmill.models.http import MAX_REPLY_BYTES
from evalmill.standin import Response
from evalmill.standin.server import KEY
from evalmill.store.manifest import read_manifest
from support.batching import (
    CLAUDE,
    FOREVER,
    GPT,
    both,
    first,
    intercept,
    is_creation,
    is_download,
    records,
    sizes,
)
from support.driving import rows, stable_rows, sum_cases, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(state, "_FIRST_POLL_S", 0.02)
    monkeypatch.setattr("evalmill.batch.batch.SHOWS_WITHIN_S", 0.3)


def run(count=20, out="run", **options):
    return Eval(sum_cases(count), **{"checks": ["number"], "batch": True, **options}).run(out)


def failure(status, code, message="No."):
    return Response(status, {"error": {"type": code, "code": code, "message": message}})


@both
def test_a_judged_run_gives_the_ordinary_table_at_half_the_price(provider, model):
    server = provider()
    options = {"model": model, "checks": ["number", "judge"], "system": "Be brief.", "max_tokens": 99}
    run(30, "batched", **options)
    assert sizes(server) == [30, 30]
    in_batches = [body for body in server.requests if "messages" in body]
    run(30, "plain", batch=False, **options)
    ordinary = [body for body in server.requests if "messages" in body][60:]
    ordinary = [{name: body[name] for name in body if not name.startswith("stream")} for body in ordinary]
    assert sorted(json.dumps(body, sort_keys=True) for body in in_batches) == sorted(
        json.dumps(body, sort_keys=True) for body in ordinary
    )
    for batched, plain in zip(stable_rows("batched"), stable_rows("plain"), strict=True):
        for cost in ("cost_usd", "judge_cost_usd"):
            assert batched.pop(cost) == pytest.approx(plain.pop(cost) / 2)
        assert batched == plain
    assert {row["latency_s"] for row in rows("batched") + rows("batched", "traces")} == {None}
    assert not records("batched")


def test_a_given_price_is_halved_and_an_unknown_one_stays_unknown(provider):
    provider()
    run(1, "given", model="openai/mine", prices={"openai/mine": "2,8"})
    [row] = rows("given")
    assert row["cost_usd"] == pytest.approx((row["input_tokens"] + 4 * row["output_tokens"]) / 1e6)
    assert run(1, "unknown", model="openai/mine").summary["spend"]["cost_usd"] is None


@both
def test_an_expired_batch_keeps_its_finished_part_matched_by_id(provider, model):
    server = provider(batch_finishes=80)
    run(100, model=model)
    assert (sizes(server), server.stats()["agent_repeats"]) == ([100, 20], 0)
    for row in rows("run"):
        first_term = int(row["task_id"].removeprefix("sum-"))
        assert row["status"] == ("passed" if first_term % 5 else "failed")
    assert Counter(row["attempts"] for row in rows("run")) == {1: 80, 2: 20}


def test_batches_that_never_finish_end_in_errors_not_scores(provider):
    server = provider(batch_finishes=0)
    run(3, model=GPT)
    assert sizes(server) == [3] * 4
    assert {(row["status"], row["error_kind"], row["score"]) for row in rows("run")} == {
        ("error", "batch_expired", None)
    }


@both
def test_each_request_s_error_is_sorted_as_an_ordinary_call_s(provider, model):
    tries = Counter()

    def script(request):
        number = int(request.prompt.split()[2])
        tries[number] += 1
        return {
            1: failure(400, "context_length_exceeded", f"The prompt is too long for {KEY}."),
            2: Response(500),
            3: Response(529) if tries[3] == 1 else None,
            4: {"content": "The answer is", "finish_reason": "length"},
            6: {"content": "{", "finish_reason": "schema_enforcement_failed"} if tries[6] == 1 else None,
        }.get(number)

    provider(script=script)
    summary = run(7, model=model, retries=2).summary
    assert [(row["status"], row["error_kind"]) for row in rows("run")[1:]] == [
        ("error", "too_long"),
        ("error", "provider_error"),
        ("passed", None),
        ("failed", "truncated"),
        ("failed", None),
        ("passed", None),
    ]
    assert tries == {0: 1, 1: 1, 2: 3, 3: 2, 4: 1, 5: 1, 6: 2}
    assert summary["spend"]["calls"] == 6  # The broken reply was billed too.
    assert KEY not in rows("run")[1]["error_message"]


def test_running_out_of_credit_keeps_the_replies_and_leaves_the_rest_pending(provider):
    server = provider(credit=12)
    [variant] = run(model=GPT).summary["variants"]
    assert (variant["pending"], variant["errors"], sizes(server)) == (8, 0, [20])


@pytest.mark.parametrize(("api", "model"), [(OpenAI, GPT), (Anthropic, CLAUDE)])
def test_batches_are_split_to_the_limits_and_are_open_together(provider, monkeypatch, api, model):
    monkeypatch.setattr(api, "max_requests", 8)
    monkeypatch.setattr(api, "max_bytes", 10_000)
    server = provider(batch_latency=FOREVER)
    cases = [*sum_cases(20), *({"input": f"{n} {'x' * n}", "expected": "1"} for n in (6000, 6001, 20_000))]
    uploads = first(0, lambda request: request.method == "POST", None)
    intercept(server, uploads)
    releaser = threading.Thread(
        target=lambda: (wait_until(lambda: len(sizes(server)) == 4), server.batches.release())
    )
    releaser.start()
    Eval(cases, model=model, checks=["number"], batch=True).run("run")
    releaser.join()
    assert sorted(sizes(server)) == [1, 5, 8, 8]
    assert max(len(request.raw) for request in uploads.seen) < 10_000
    assert [row["error_kind"] for row in rows("run") if row["status"] == "error"] == ["too_long"]


def test_a_queue_limit_is_learnt_from_refusals(provider):
    server = provider(batch_queue=12, batch_latency=0.05)
    assert run(40, model=GPT, retries=0).summary["complete"]
    assert sizes(server) == [10] * 4


def test_a_request_that_spoils_its_batch_is_left_out_of_the_next(provider):
    server = provider()
    refusal = failure(400, "invalid_request_error", "requests.2.params.messages: not valid")
    intercept(server, first(1, is_creation, refusal))
    run(5, model=CLAUDE, retries=0)
    assert sizes(server) == [4]
    assert [row["task_id"] for row in rows("run") if row["error_kind"] == "bad_request"] == ["sum-2"]


def test_thousands_of_tasks_make_one_batch_for_each_stage(provider):
    server = provider()
    assert run(3000, model=GPT, checks=["judge"]).summary["complete"]
    assert sizes(server) == [3000, 3000]


@pytest.mark.parametrize(("bound", "value"), [("MAX_TASKS", 10), ("MAX_BYTES", 780)])
def test_only_so_many_tasks_wait(provider, monkeypatch, bound, value):
    monkeypatch.setattr(admission, bound, value)
    server = provider()
    assert run(30, model=GPT).summary["complete"]
    assert max(sizes(server)) == 10


def add_up(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@both
def test_each_round_of_a_tool_loop_is_one_batch(provider, model):
    def script(request):
        if len(request.body["messages"]) == 1:
            arguments = {"a": int(request.prompt.split()[2]), "b": 7}
            return {"tool_calls": [{"name": "add_up", "arguments": arguments}]}
        return f"It is {request.prompt}."

    server = provider(script=script)
    [variant] = run(100, model=model, tools=[add_up]).summary["variants"]
    assert (variant["passed"], sizes(server)) == (100, [100, 100])


def test_simulated_users_and_tools_wait_in_batches_too(provider):
    def script(request):
        if request.model == "agent" and len(request.body["messages"]) == 1:
            return {"tool_calls": [{"name": "weather"}]}
        return {"agent": "It is 7.", "tool": "Sunny.", "user": "<END>"}[request.model]

    server, tools = (
        provider(script=script, batch_latency=0.1),
        [SimulatedTool("openai/tool", "weather", "Today's.")],
    )
    summary = run(
        model="openai/agent", tools=tools, user=SimulatedUser("openai/user"), tool_timeout=0.05
    ).summary
    assert (summary["variants"][0]["passed"], sizes(server)) == (1, [20] * 4)


def test_litellm_s_renamed_tools_and_json_mode_are_undone_in_the_reply(provider):
    provider(
        script=lambda request: {
            "tool_calls": [{"name": request.body["tools"][0]["name"], "arguments": {"a": 1}}]
        }
    )
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "math/add.up", "parameters": schema}}]
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}

    async def agent(task, ctx):
        called, formed = await asyncio.gather(
            ctx.chat(CLAUDE, task.input, tools=tools),
            ctx.chat("anthropic/old", task.input, response_format=form),
        )
        return [called.message["tool_calls"][0]["function"]["name"], json.loads(formed.text)]

    run(1, agent=agent)
    assert json.loads(rows("run")[0]["output"]) == ["math/add.up", {"a": 1}]


def test_a_batch_cancelled_at_the_provider_keeps_its_finished_part(provider):
    server = provider(batch_latency=FOREVER, batch_finishes=15)

    def cancel_at_first_poll(request):
        if request.path.endswith("batch_standin0"):
            request.method, request.path = "POST", f"{request.path}/cancel"
        elif request.path.endswith("batch_standin1"):
            server.batches.release()

    intercept(server, cancel_at_first_poll)
    assert run(model=GPT).summary["complete"]
    assert (sizes(server), server.stats()["agent_repeats"]) == ([20, 5], 0)


def test_a_plan_uses_batch_prices_and_asks_the_provider_nothing(provider, evalmill, sums):
    server, asked = provider(), first(0, lambda _: True, None)
    intercept(server, asked)
    plain, batched = (
        json.loads(evalmill("plan", sums(9), "--model", GPT, "--check", "number", "--json", *more).stdout)
        for more in ([], ["--batch"])
    )
    assert (batched["cost_usd"], asked.seen) == (pytest.approx(plain["cost_usd"] / 2), [])


def test_waiting_is_not_work_and_concurrency_still_limits_work(provider):
    server, working = provider(batch_latency=2.5), Counter()

    async def work():
        working["now"] += 1
        working["most"] = max(working["most"], working["now"])
        await asyncio.sleep(0.01)
        working["now"] -= 1

    async def agent(task, ctx):
        await work()
        replies = await asyncio.gather(ctx.chat(GPT, task.input), ctx.chat(GPT, task.input))
        await work()
        return replies[1].text

    [variant] = run(40, agent=agent, concurrency=3, timeout=2).summary["variants"]
    assert (variant["passed"], sizes(server), working["most"]) == (32, [80], 3)


def test_sync_agents_wait_in_a_bounded_number_of_threads(provider, monkeypatch):
    monkeypatch.setattr(admission, "MAX_THREADS", 40)
    server = provider()
    assert run(100, agent=lambda input, ctx: ctx.chat_sync(GPT, input).text, concurrency=4).summary[
        "complete"
    ]
    assert 40 <= max(sizes(server)) <= 44


def test_tasks_that_hold_each_other_up_do_not_hang(provider, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_IDLE_S", 0.1)
    server, lock = provider(), asyncio.Lock()

    async def agent(task, ctx):
        async with lock:
            return (await ctx.chat(GPT, task.input)).text

    assert run(2, agent=agent).summary["complete"]
    assert sizes(server) == [1, 1]


def test_open_environments_bound_a_batch(provider, capsys):
    server = provider()
    assert run(20, model=GPT, environment=lambda task: {}, max_environments=10).summary["complete"]
    assert sizes(server) == [10, 10]
    assert "--max-environments" in capsys.readouterr().err


def test_the_budget_holds_and_a_reply_cut_by_its_cap_is_counted_but_not_scored(provider):
    def script(request):
        cap = request.body.get("max_tokens")
        if "is 1 +" in request.prompt and cap and cap < 5000:
            usage = {"prompt_tokens": 9, "completion_tokens": cap}
            return {"content": "The", "finish_reason": "length", "usage": usage}
        return None

    server = provider(script=script)
    summary = run(10, model=GPT, max_cost=0.04).summary
    assert (summary["variants"][0]["passed"], summary["spend"]["calls"], sizes(server)) == (8, 11, [10, 1])
    assert not read_manifest(Path("run")).unrecorded_usd
    summary = run(
        40, "poor", model="openai/mine", prices={"mine": "0,1000"}, max_tokens=10, max_cost=0.03
    ).summary
    assert 0.02 < summary["spend"]["cost_usd"] <= 0.03
    assert summary["variants"][0]["pending"]


@both
@pytest.mark.parametrize("fault", [{"drop": True}, {"status": 502}, {"cut": True}], ids=str)
def test_a_batch_whose_confirmation_is_lost_is_found_not_sent_again(provider, model, fault):
    server = provider()
    intercept(server, first(1, is_creation, fault))
    assert run(model=model).summary["complete"]
    assert sizes(server) == [20]


@both
@pytest.mark.parametrize(
    "fault", [Response(drop=True), Response(429, headers={"retry-after": "0.1"})], ids=["lost", "429"]
)
def test_a_batch_that_never_arrived_is_sent_again(provider, model, fault):
    server = provider()
    intercept(server, first(1, is_creation, fault))
    assert run(model=model).summary["complete"]
    assert sizes(server) == [20]


@both
def test_broken_polls_and_downloads_lose_and_repeat_nothing(provider, model):
    server = provider(pad=500)
    polls = first(2, lambda request: "batch_standin" in request.path.rpartition("/")[2], Response(503))
    downloads = first(2, is_download, {"cut": True})
    intercept(server, lambda request: polls(request) or downloads(request))
    summary = run(300, model=model).summary
    assert (summary["complete"], summary["spend"]["calls"], sizes(server)) == (True, 300, [300])
    assert len(downloads.seen) == 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(failure(401, "invalid_api_key", f"Not {KEY}."), "bad_key"), (Response(503), "outage")],
)
def test_a_provider_that_takes_nothing_halts_the_run_with_its_tasks_pending(provider, fault, kind):
    intercept(provider(), lambda _: fault)
    [variant] = run(model=GPT, max_outage=0.2).summary["variants"]
    manifest = Path("run/manifest.json").read_text()
    assert (variant["pending"], json.loads(manifest)["invocations"][-1]["stopped"]["kind"]) == (20, kind)
    assert (KEY in manifest, records("run")) == (False, [])


def test_polling_backs_off():
    waited, polls = 0, 0
    while waited < 3600:
        assert state.poll_wait(waited) <= max(0.2, waited / 8)
        waited, polls = waited + state.poll_wait(waited), polls + 1
    assert polls < 130


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "standin/agent"}, "cannot call standin/agent"),
        ({"model": GPT, "judge_model": "ollama/llama3", "checks": ["judge"]}, "cannot call ollama/llama3"),
        ({"model": GPT}, "has no batch API"),
        ({"model": CLAUDE}, "has no batch API"),
        ({"model": GPT, "ray": True}, "--ray"),
        ({"model": GPT, "checks": [{"max_latency": 3}]}, "no latency"),
    ],
)
def test_what_has_no_batch_api_is_refused_with_nothing_spent(provider, options, words):
    server = provider(no_batches=True)
    with pytest.raises(UsageError, match=words):
        run(**options)
    assert (server.stats()["requests"], Path("run").exists()) == (0, False)


def test_a_model_that_an_agent_names_later_halts_the_run(provider):
    server = provider(no_batches=True)

    async def agent(task, ctx):
        return (await ctx.chat(GPT, task.input)).text

    [variant] = run(agent=agent).summary["variants"]
    stopped = json.loads(Path("run/manifest.json").read_text())["invocations"][-1]["stopped"]
    assert (variant["pending"], server.stats()["requests"]) == (20, 0)
    assert "has no batch API" in stopped["message"]


def spoil_results(server, change):
    """The first file of results that is downloaded goes through `change`, as a list of lines."""
    files, seen = server.batches.files, []

    def spoilt(request):
        if is_download(request) and not seen:
            seen.append(request)
            return {"body": b"".join(change(files[request.path.split("/")[-2]].splitlines(keepends=True)))}
        return None

    intercept(server, spoilt)


def test_results_that_stop_within_a_line_are_downloaded_again_and_not_paid_for_again(provider):
    server = provider()
    spoil_results(server, lambda lines: [lines[0], lines[1][:9]])

    assert (run(5, model=GPT).summary["complete"], sizes(server)) == (True, [5])


@pytest.mark.parametrize(("over", "kinds"), [(0, []), (1, ["reply_too_large"])])
def test_a_result_over_the_size_limit_costs_only_its_own_task(provider, evalmill, sums, over, kinds):
    server = provider()
    spoil_results(server, lambda lines: [lines[0].strip().ljust(MAX_REPLY_BYTES + over), b"\n", *lines[1:]])

    evalmill("run", sums(5), "--model", GPT, "--check", "number", "--batch", "--out", "run")

    assert ([row["error_kind"] for row in rows("run") if row["status"] == "error"], sizes(server)) == (
        kinds,
        [5],
    )
    assert len(rows("run")) == 5
