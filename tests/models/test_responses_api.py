"""OpenAI's Responses API as a model's transport."""

import asyncio
import typing

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from evalmill import Eval, UsageError
from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, Rejected, TaskError
from evalmill.models import Models, http
from support.driving import rows, sum_cases
from support.raw_server import CUT, HANG

LUNA, ASKED = "openai/gpt-6-luna", [{"role": "user", "content": "What is 40 + 2?"}]
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
USAGE = {
    "input_tokens": 1000,
    "output_tokens": 30,
    "input_tokens_details": {"cached_tokens": 400},
    "output_tokens_details": {"reasoning_tokens": 20},
}
CHAT = {"choices": [{"message": {"content": "It is 42."}, "finish_reason": "stop"}]}
NO_TOOLS = "Function tools with reasoning_effort are not supported here. Please use /v1/responses instead."


def said(text, **more):
    part = {"type": "output_text", "text": text, "logprobs": more.pop("logprobs", [])}
    return {"type": "message", "role": "assistant", "content": [part], **more}


def thought(name):
    summary = [{"type": "summary_text", "text": "Perhaps 7."}]
    return {"type": "reasoning", "id": f"rs_{name}", "summary": summary, "encrypted_content": name * 9}


def called(name):
    return {"type": "function_call", "call_id": name, "name": "look_up", "arguments": "{}"}


def response(*output, **more):
    return {"status": "completed", "error": None, "model": "m-1", "output": output, "usage": USAGE, **more}


def streamed(whole):
    return [
        {"type": "response.created", "response": {"status": "in_progress", "error": None}},
        {"type": "response.output_text.delta", "delta": "It"},
        *({"type": "response.output_item.done", "item": item} for item in whole["output"]),
        {"type": f"response.{whole['status']}", "response": whole},
    ]


ANSWER = response(thought("z"), said("It is 42."))
either_way = pytest.mark.parametrize("sent", [streamed, dict], ids=["streamed", "whole"])


def both_apis(body):
    return ANSWER if "input" in body else CHAT


def ask(name="openai/responses/m", times=1, lost=None, **params):
    async def main():
        async with Models(LimitSettings(retries=0, timeout=30)) as models:
            models.on_discard = lambda *call: lost is None or lost.append(call)
            return [await models.get(name).call({"messages": ASKED, **params}, "agent") for _ in range(times)]

    return asyncio.run(main())[-1]


def look_up() -> int:
    return 42


@pytest.mark.parametrize(
    ("name", "params", "api"),
    [
        ("gpt-6-luna", {}, "chat"),
        ("gpt-6-luna", {"tools": TOOLS}, "responses"),
        ("gpt-6-luna", {"tools": TOOLS, "reasoning_effort": "none"}, "chat"),
        ("gpt-6-luna", {"reasoning_effort": "high"}, "chat"),
        ("gpt-6-luna", {"reasoning_effort": "max"}, "responses"),
        ("gpt-6-luna", {"reasoning": {"summary": "auto"}}, "responses"),
        ("gpt-5.6", {"tools": TOOLS}, "responses"),
        ("gpt-8.10-next", {"tools": TOOLS}, "responses"),
        ("gpt-5.4", {"tools": TOOLS}, "chat"),
        ("gpt-5.4", {"tools": TOOLS, "reasoning_effort": "low"}, "responses"),
        ("gpt-35-turbo", {"tools": TOOLS}, "chat"),
        ("gpt-oss-120b", {"tools": TOOLS, "reasoning_effort": "low"}, "chat"),
        ("gpt-5.5-pro", {}, "responses"),
        ("responses/local", {}, "responses"),
    ],
)
def test_it_is_chosen_when_the_model_or_its_tools_need_it(raw_server, name, params, api):
    server = raw_server(both_apis)
    assert ask(f"openai/{name}", **params).text == "It is 42."
    assert [path.split("/")[2] for path in server.paths] == [api]
    assert server.requests[0]["model"] == name.removeprefix("responses/")


@pytest.mark.parametrize("missing", [(404, {"error": {"message": "No route."}}), (405, "<html>")])
def test_a_gateway_without_it_is_asked_once(raw_server, missing):
    server = raw_server(lambda body: missing if "input" in body else CHAT)
    assert ask(LUNA, 3, tools=TOOLS).text == "It is 42."
    assert len(server.paths) == 4


def test_a_model_of_unknown_name_follows_the_servers_advice(raw_server):
    server = raw_server(lambda body: ANSWER if "input" in body else (400, {"error": {"message": NO_TOOLS}}))
    assert ask("openai/alias", 3, tools=TOOLS).text == "It is 42."
    assert len(server.paths) == 4


def test_a_server_that_takes_it_by_neither_api_ends_the_asking(raw_server):
    server = raw_server(
        lambda body: (404, {}) if "input" in body else (400, {"error": {"message": NO_TOOLS}})
    )
    with pytest.raises(TaskError, match="not supported here"):
        ask("openai/alias", tools=TOOLS)
    assert len(server.paths) == 3


def test_a_request_is_translated_into_what_the_sdk_declares(raw_server):
    server, schema = raw_server(both_apis), {"name": "verdict", "schema": {"type": "object"}, "strict": True}
    parts = [
        {"type": "text", "text": "What?", "prompt_cache_breakpoint": {"mode": "explicit"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "AA=="}},
    ]
    ask(
        "openai/responses/gpt-6-luna",
        messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}],
        max_tokens=99,
        reasoning_effort="low",
        verbosity="low",
        response_format={"type": "json_schema", "json_schema": schema},
        tools=TOOLS,
        tool_choice=TOOLS[0],
        n=1,
        stop=None,
        presence_penalty=0,
    )
    [body] = server.requests
    assert body.keys() <= typing.get_type_hints(ResponseCreateParamsStreaming).keys()
    adapter = TypeAdapter(ResponseCreateParamsStreaming)
    checked = adapter.validate_python(body)
    assert [tool["strict"] for tool in checked["tools"]] == [False]
    assert body["input"][1]["content"] == [
        parts[0] | {"type": "input_text"},
        {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": "AA=="},
    ]
    assert body["text"] == {"format": {"type": "json_schema", **schema}, "verbosity": "low"}
    assert (body["max_output_tokens"], body["reasoning"], body["store"]) == (99, {"effort": "low"}, False)
    assert body["tool_choice"] == {"type": "function", "name": "look_up"}


def test_a_parameter_that_it_lacks_stops_the_run_with_nothing_sent(raw_server):
    server = raw_server(both_apis)
    with pytest.raises(UsageError, match="takes no seed"):
        Eval(sum_cases(2), model="openai/gpt-5.5-pro", params={"seed": 0}, checks=["number"]).run("run")
    with pytest.raises(Halted, match="takes no stop"):
        ask(LUNA, tools=TOOLS, stop=["."])
    assert not server.requests


@either_way
def test_it_has_the_models_own_price(raw_server, sent):
    raw_server(lambda _: sent(ANSWER))
    reply = ask("openai/responses/gpt-6-luna")
    assert (reply.usage.cached_tokens, reply.usage.reasoning_tokens, reply.served_model) == (400, 20, "m-1")
    models = Models(LimitSettings(prices={"openai/own": [1, 2]}))
    assert reply.usage.cost_usd == pytest.approx(models.price_of(LUNA).cost(1000, 30, 400, 0, 20))
    assert models.get("openai/responses/own").price_at(None) == models.price_of("openai/own")
    assert (reply.first_token_s is not None) == (sent is streamed)


@either_way
def test_reasoning_goes_back_in_its_place_through_a_tool_loop_and_a_resume(raw_server, sent):
    first = [thought("a"), said("Looking.", phase="commentary"), called("1"), thought("b"), called("2")]
    last = response(
        said("Is it 7?", phase="commentary"), thought("c"), said("It is 42.", phase="final_answer")
    )
    replies = iter([sent(response(*first)), (402, {"error": {"message": "Pay."}}), sent(last)])
    server = raw_server(lambda _: next(replies))
    for _ in range(2):
        Eval([{"input": "?", "expected": "42"}], model=LUNA, tools=[look_up], checks=["number"]).run("run")
    assert [(row["status"], row["output"]) for row in rows("run")] == [("passed", "It is 42.")]
    opening, before, after = server.requests
    assert (opening["store"], opening["include"]) == (False, ["reasoning.encrypted_content"])
    assert before == after
    assert after["input"][1:] == [
        first[0],
        first[1] | {"content": "Looking."},
        *first[2:],
        *({"type": "function_call_output", "call_id": name, "output": "42"} for name in "12"),
    ]


def test_another_model_is_not_sent_what_only_this_api_takes(raw_server):
    server = raw_server(both_apis)
    ask("openai/other", messages=[*ASKED, ask().message, *ASKED])
    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": "It is 42."}


@either_way
@pytest.mark.parametrize(
    ("whole", "reason"),
    [
        (
            response(thought("a"), status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
            "length",
        ),
        (response(called("1"), status="incomplete", incomplete_details=None), "length"),
        (response(status="incomplete", incomplete_details={"reason": "content_filter"}), "content_filter"),
        (response(said("") | {"content": [{"type": "refusal", "refusal": "No."}]}), "content_filter"),
        (response(called("1")), "tool_calls"),
    ],
)
def test_its_endings_are_read_as_finish_reasons(raw_server, sent, whole, reason):
    raw_server(lambda _: sent(whole))
    assert ask().finish_reason == reason


def test_a_server_that_never_says_incomplete_has_cut_a_reply_that_fills_the_cap(raw_server):
    raw_server(lambda _: ANSWER)
    assert [ask(max_tokens=cap).finish_reason for cap in (30, 31)] == ["length", "stop"]
    raw_server(lambda _: ANSWER | {"incomplete_details": None})
    assert ask(max_tokens=30).finish_reason == "stop"


FAILED = response(said("It is 4"), status="failed", error={"code": "server_error", "message": "Oops."})


@pytest.mark.parametrize(
    "reply",
    [
        streamed(ANSWER)[:-1],
        [*streamed(ANSWER)[:-1], b"data: [DONE]\n\n"],
        [*streamed(ANSWER)[:2], CUT],
        [*streamed(ANSWER)[:2], {"type": "error", "code": "rate_limit_exceeded", "message": "Wait."}],
        streamed(FAILED),
        streamed(FAILED | {"usage": None}),
        FAILED,
        ANSWER | {"status": "cancelled"},
        ANSWER | {"status": "in_progress"},
        response(usage=None),
        {"output": 7},
    ],
)
def test_a_response_that_did_not_complete_is_no_answer_and_may_be_billed(raw_server, monkeypatch, reply):
    monkeypatch.setattr("evalmill.models.rate_limited._VERDICT_STEPS", 0)
    raw_server(lambda _: reply)
    with pytest.raises(TaskError) as raised:
        ask(lost=(lost := []))
    assert (len(lost), isinstance(raised.value, Rejected)) == (1, False)


def test_a_prompt_that_is_refused_inside_the_stream_is_not_sent_again(raw_server):
    error = {"type": "invalid_request_error", "code": "context_length_exceeded", "message": "Too long."}
    raw_server(lambda _: [streamed(ANSWER)[0], {"type": "error", "error": error}])
    with pytest.raises(Rejected, match="Too long"):
        ask()


def test_thinking_between_items_is_no_stall(raw_server, monkeypatch):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.3)
    monkeypatch.setattr(http, "_STALLS_IN_TIMEOUT", 1000)
    events, summary = streamed(ANSWER), {"type": "response.reasoning_summary_text.delta", "delta": "Hm"}
    raw_server(lambda _: [events[0], summary, 0.5, *events[1:3], 0.5, *events[3:]])
    assert ask().text == "It is 42."


@pytest.mark.parametrize(
    "last",
    [
        [],
        [{"type": "response.output_text.done"}],
        [{"type": "response.output_item.done", "item": said("It")}],
    ],
)
def test_silence_in_or_after_the_answer_is_a_stall(raw_server, monkeypatch, last):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.1)
    monkeypatch.setattr(http, "_STALLS_IN_TIMEOUT", 1000)
    monkeypatch.setattr("evalmill.models.rate_limited._VERDICT_STEPS", 0)
    raw_server(lambda _: [*streamed(ANSWER)[:2], *last, HANG])
    with pytest.raises(TaskError, match="stopped midway"):
        ask()


@either_way
def test_log_probabilities_are_asked_for_and_kept(raw_server, sent):
    tokens = [{"token": "42", "logprob": -0.1, "bytes": [52, 50], "top_logprobs": []}]
    server = raw_server(lambda _: sent(response(said("42", logprobs=tokens))))
    assert ask(logprobs=True, top_logprobs=2).logprobs == tokens
    [body] = server.requests
    assert ("message.output_text.logprobs" in body["include"], body["top_logprobs"]) == (True, 2)


def test_each_api_has_batches_of_its_own_at_the_batch_price(provider, monkeypatch):
    monkeypatch.setattr("evalmill.batch.state._FIRST_POLL_S", 0.02)
    paths = set()
    provider(script=lambda request: paths.add((request.path, bool(request.body.get("tools")))))

    async def agent(task, ctx):
        return (await ctx.chat(LUNA, task.input, **{"tools": TOOLS} if task.id < "sum-2" else {})).text

    Eval(sum_cases(4), agent=agent, checks=["number"], batch=True).run("batched")
    assert paths == {("/v1/responses", True), ("/v1/chat/completions", False)}
    Eval(sum_cases(4), agent=agent, checks=["number"]).run("live")
    for batched, live in zip(rows("batched"), rows("live"), strict=True):
        assert (batched["output"], batched["cost_usd"]) == (
            live["output"],
            pytest.approx(live["cost_usd"] / 2),
        )
