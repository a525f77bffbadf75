"""Streamed chat completions: joining them, those that break off, and servers that will not stream."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval
from evalmill.config.limits import LimitSettings
from evalmill.errors import Rejected, TaskError
from evalmill.models import Models, endpoint, http
from evalmill.models.chat_stream import ChatAssembler
from evalmill.models.lines import LAST_CHUNK
from support.driving import rows, sum_cases
from support.raw_server import CUT, HANG, framed

USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
DONE = b"data: [DONE]\n\n"
COUNTED = {"choices": [], "usage": USAGE}
ASKED = {"messages": [{"role": "user", "content": "What is 40 + 2?"}]}
WHOLE = {"choices": [{"message": {"content": "It is 42."}, "finish_reason": "stop"}], "usage": USAGE}


def delta(finish_reason=None, logprobs=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish_reason, "logprobs": logprobs}
    return {"model": "m-1", "choices": [choice]}


BEGUN = [delta(role="assistant", content=""), delta(content="It is 4")]
STREAM = [*BEGUN, delta(content="2."), delta("stop"), COUNTED, DONE]


def honouring(body):
    return STREAM if body.get("stream") else WHOLE


def ask(times=1, request=ASKED, lost=None, **settings):
    """The replies to calls made one after another."""

    async def main():
        async with Models(LimitSettings(**settings)) as models:
            models.on_discard = lambda *call: lost is None or lost.append(call)
            return [await models.get("openai/m").call(request, "agent") for _ in range(times)]

    return asyncio.run(main())


def joined(*steps):
    assembler = ChatAssembler(())
    for step in (*steps, LAST_CHUNK):
        assembler.feed(framed(step))
    return assembler.result()


@pytest.mark.parametrize(
    "steps",
    [
        STREAM,
        STREAM[:-1],
        [*STREAM[:-1], CUT],
        [*STREAM, HANG],
        [*STREAM, b"data: {not json\n\n"],
        [b"\xef\xbb\xbf\n: PROCESSING\n\n", b"event: ping\ndata: alive\n\n", *STREAM],
        [bytes([byte]) for byte in b"".join(map(framed, STREAM)).replace(b"\n", b"\r\n")],
        [{"choices": [], "model": "", "prompt_filter_results": []}, *STREAM],
        [*BEGUN, delta("stop", content="2.") | {"usage": USAGE}],
        [*BEGUN, delta(content="2."), COUNTED, delta("stop"), DONE],
        [*BEGUN, delta(content="2."), delta("stop") | {"x_groq": {"usage": USAGE}}, b"data:[DONE]"],
        [delta(reasoning="Is it 7?"), *STREAM[:4], delta(content="") | {"usage": USAGE, "error": None}, DONE],
        [delta(content=[{"type": "thinking", "thinking": [{"text": "7?"}]}]), *STREAM],
    ],
)
def test_a_stream_gives_the_whole_reply_with_its_usage(raw_server, steps):
    server = raw_server(lambda _: steps)
    [reply] = ask()
    assert (reply.text, reply.finish_reason, reply.served_model) == ("It is 42.", "stop", "m-1")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (9, 3)
    assert 0 < reply.first_token_s <= reply.latency_s
    assert [body["stream_options"] for body in server.requests] == [{"include_usage": True}]


def test_the_first_token_is_the_first_output_and_not_the_first_event(raw_server):
    raw_server(lambda _: [BEGUN[0], b": waiting\n\n", 0.2, *STREAM[1:]])
    assert ask()[0].first_token_s >= 0.2


BROKEN = [
    BEGUN,
    [*BEGUN, DONE],
    [*BEGUN, COUNTED, DONE],
    [*BEGUN, CUT],
    [*BEGUN, HANG],
    [*BEGUN, delta("stop"), CUT],
    [*BEGUN, b'data: {"choices": [{"del'],
    [*BEGUN, b"data: <html>\n\n", *STREAM[3:]],
    [*BEGUN, {"choices": "none"}, *STREAM[3:]],
    [*BEGUN, {"error": {"message": "Upstream died.", "code": 400}}, *STREAM[3:]],
    [*BEGUN, {"error": "Upstream died."}, DONE],
    [*BEGUN, {"object": "error", "message": "Engine died.", "code": 500}, *STREAM[3:]],
    [*BEGUN, b"event: error\ndata: overloaded\n\n", *STREAM[3:]],
    [*BEGUN, b'error: {"code": 500, "message": "Slot failed."}\n\n', DONE],
    [*BEGUN, {"choices": [{"delta": {}, "error": {"code": 429}}]}, *STREAM[3:]],
    [*BEGUN, delta("error"), DONE],
    [*BEGUN, delta("abort"), delta("stop"), DONE],
    [b": PROCESSING\n\n"],
    [DONE],
]


def test_a_stream_that_breaks_off_is_asked_again_and_never_scored(raw_server):
    replies = iter([[*BEGUN, CUT], STREAM])
    raw_server(lambda _: next(replies))
    Eval([{"input": "?", "expected": "42"}], model="openai/m", checks=["number"]).run("run")
    assert [(row["output"], row["attempts"]) for row in rows("run")] == [("It is 42.", 2)]


@pytest.mark.parametrize("steps", BROKEN)
def test_what_broke_off_is_no_answer_and_its_cost_is_unknown(raw_server, monkeypatch, steps):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.1)
    monkeypatch.setattr("evalmill.models.rate_limited._VERDICT_STEPS", 0)
    raw_server(lambda _: steps)
    with pytest.raises(TaskError) as raised:
        ask(lost=(lost := []), retries=0, timeout=2)
    assert lost == [("openai/m", "agent", None)]
    assert (raised.value.kind == "stalled") == (steps[-1] is HANG)


def test_a_tool_call_that_the_provider_cannot_read_is_the_models_failure(raw_server):
    error = {"error": {"message": "Failed to parse tool call arguments.", "code": "tool_use_failed"}}
    raw_server(lambda _: [delta(reasoning="I will call it."), error])
    Eval([{"input": "?", "expected": "42"}], model="openai/m", checks=["number"]).run("run")
    assert [(row["status"], row["attempts"]) for row in rows("run")] == [("failed", 1)]


def test_an_error_before_any_output_is_read_as_its_status_would_be(raw_server):
    server = raw_server(lambda _: [{"error": {"message": "Over the context length.", "code": 400}}, DONE])
    with pytest.raises(Rejected) as raised:
        ask()
    assert (raised.value.kind, len(server.requests)) == ("too_long", 1)


@pytest.mark.parametrize(
    "steps",
    [[0.6, *STREAM], [BEGUN[0], 0.6, *STREAM[1:]], [*BEGUN, *[0.02, b": busy\n\n"] * 30, *STREAM[2:]]],
    ids=["queue", "unseen reasoning", "keep-alive"],
)
def test_waiting_that_a_sound_reply_needs_is_no_stall(raw_server, monkeypatch, steps):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.3)
    monkeypatch.setattr(http, "_STALLS_IN_TIMEOUT", 1000)
    raw_server(lambda _: steps)
    assert ask(timeout=30)[0].attempts == 1


def test_a_longer_timeout_waits_out_a_stall_as_its_error_says(raw_server, monkeypatch):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.1)
    monkeypatch.setattr(http, "_STALLS_IN_TIMEOUT", 100)
    raw_server(lambda _: [*BEGUN, 1.5, *STREAM[2:]])
    evaluation = Eval(
        [{"input": "What is 40 + 2?", "expected": "42"}], model="openai/m", check="number", retries=0
    )
    [row] = rows(evaluation.run("run", timeout=10).path)
    assert (row["status"], "A longer --timeout" in row["error_message"]) == ("error", True)
    [row] = rows(evaluation.run("run", timeout=1000).path)
    assert (row["status"], row["output"]) == ("passed", "It is 42.")


def test_a_reply_that_always_pauses_is_waited_for_on_a_later_try(raw_server, monkeypatch):
    monkeypatch.setattr(http, "_LEAST_STALL_S", 0.15)
    monkeypatch.setattr(http, "_STALLS_IN_TIMEOUT", 1000)
    raw_server(lambda _: [*BEGUN, 0.5, *STREAM[2:]])
    assert ask(timeout=30)[0].text == "It is 42."


def test_the_size_limit_is_on_the_reply_and_not_on_its_envelopes(raw_server, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 20_000)
    raw_server(lambda _: [*[delta(content="a")] * 1000, *STREAM[3:]])
    assert ask()[0].text == "a" * 1000
    raw_server(lambda _: [*[delta(content="a" * 1000)] * 100, *STREAM[3:]])
    with pytest.raises(TaskError, match="over"):
        ask()


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("stream", (400, {"error": {"message": "Your organization must be verified to stream this model."}})),
        ("stream", (501, "Streaming is not implemented")),
        ("stream", (500, {"error": "This backend does not support streaming"})),
        ("stream", (400, {"error": {"message": "Unsupported value.", "param": "stream"}})),
        ("stream_options", (400, {"error": {"message": "Unknown parameter: 'stream_options'."}})),
        (
            "stream_options",
            (422, {"detail": [{"loc": ["body", "stream_options"], "type": "extra_forbidden"}]}),
        ),
    ],
)
def test_a_refusal_to_stream_costs_one_request(raw_server, field, refusal):
    server = raw_server(lambda body: refusal if field in body else honouring(body))
    assert {(reply.text, reply.usage.output_tokens, reply.attempts) for reply in ask(4)} == {
        ("It is 42.", 3, 1)
    }
    assert len(server.requests) == 5


def test_calls_that_start_together_meet_that_refusal_once(raw_server, monkeypatch):
    monkeypatch.setattr("evalmill.models.model._HEAD_START_S", 30)
    server = raw_server(lambda body: (400, "No streaming.") if "stream" in body else WHOLE)
    Eval(sum_cases(40), model="openai/m", checks=["number"], concurrency=32).run("run")
    assert len(server.requests) == 41


def test_a_bad_request_that_mentions_streams_does_not_end_streaming(raw_server):
    server = raw_server(lambda body: (400, f"Bad: {body} stream") if "top_k" in body else honouring(body))

    async def main():
        async with Models(LimitSettings()) as models:
            with pytest.raises(Rejected):
                await models.get("openai/m").call(ASKED | {"top_k": -1}, "agent")
            await models.get("openai/m").call(ASKED, "agent")

    asyncio.run(main())
    assert server.requests[-1]["stream"]


@pytest.mark.parametrize(
    "steps", [[*STREAM[:4], DONE], [*STREAM[:3], COUNTED, DONE]], ids=["usage", "reason"]
)
def test_a_server_whose_streams_lack_something_is_asked_for_whole_replies(raw_server, steps):
    server = raw_server(lambda body: steps if body.get("stream") else WHOLE)
    assert ask(3)[-1].usage.output_tokens == 3
    assert sum("stream" in body for body in server.requests) == 1


@pytest.mark.parametrize("reply", [WHOLE, "\n \n" + json.dumps(WHOLE, indent=1), STREAM])
def test_a_server_may_pay_no_heed_to_whether_a_stream_was_asked_for(raw_server, monkeypatch, reply):
    monkeypatch.setattr(endpoint, "QUICK_REPLIES", 1)
    raw_server(lambda _: reply)
    assert {(each.text, each.usage.output_tokens) for each in ask(3)} == {("It is 42.", 3)}


def test_quick_replies_are_read_whole_until_a_proxy_cuts_one(raw_server, monkeypatch):
    monkeypatch.setattr(endpoint, "QUICK_REPLIES", 2)
    monkeypatch.setattr(endpoint, "QUICK_S", 60)
    server = raw_server(lambda body: (524, "<html>") if len(server.requests) == 4 else honouring(body))
    ask(8)
    assert ["stream" in body for body in server.requests] == [True, True, False, False, *[True] * 5]


@pytest.mark.parametrize(
    ("replies", "is_read_whole"),
    [
        ([(0.1, 9)] * 32, True),
        ([(0.1, 9)] * 31 + [(1, 9)] + [(0.1, 9)] * 31, False),
        ([(0.1, 9)] * 32 + [(3, 0)], False),
        ([(5, 100)] * 100, False),
        ([(5, 500)] * 100 + [(19, 0)], True),
        ([(5, 500)] * 100 + [(21, 0)], False),
        ([(30, 5000)] * 100, False),
    ],
)
def test_replies_are_read_whole_only_while_they_are_quick_or_many_and_short(
    monkeypatch, replies, is_read_whole
):
    monkeypatch.setattr(endpoint, "monotonic", lambda: 0)
    times = endpoint.ReplyTimes()
    for seconds, events in replies:
        times.add(seconds, events)
    assert bool(times.whole_within_s) == is_read_whole


def test_behind_a_proxy_that_cuts_a_server_without_stream_options_still_streams(raw_server):
    def script(body):
        if "stream_options" in body:
            return 400, "Unknown field stream_options"
        return STREAM if body.get("stream") else (524, "<html>")

    raw_server(script)
    assert [reply.attempts for reply in ask(2)] == [2, 1]


def call(index=None, id=None, name=None, arguments=None, **more):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}


@pytest.mark.parametrize(
    "parts",
    [
        [call(0, "a", "f", ""), call(1, "b", "g", "{"), call(0, arguments='{"x":1}'), call(1, arguments="}")],
        [call(0, "a", "f", '{"x":1}'), call(0, "b", "g", "{}")],
        [call(None, "a", "f", '{"x":'), call(arguments="1}"), call(None, "b", "g", "{}")],
        [call(0, "a", "f", '{"x":'), call(0, "a", "f", "1}"), call(1, "b", "g", {})],
    ],
)
def test_tool_calls_are_joined_however_they_are_numbered(parts):
    [choice] = joined(*(delta(tool_calls=[part]) for part in parts), delta("tool_calls"), DONE)["choices"]
    assert choice["message"]["tool_calls"] == [
        {"type": "function", "id": "a", "function": {"name": "f", "arguments": '{"x":1}'}},
        {"type": "function", "id": "b", "function": {"name": "g", "arguments": "{}"}},
    ]


def test_signed_reasoning_is_joined_as_it_must_be_sent_back():
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "xyz", "index": 0}
    parts = [text | {"text": "Let "}, text | {"text": "me."}, text | {"signature": "s"}, sealed, sealed]
    signed = call(0, "a", "f", "{}", extra_content={"google": {"thought_signature": "t"}})
    steps = [*(delta(reasoning_details=[part]) for part in parts), delta("stop", tool_calls=[signed]), DONE]
    message = joined(*steps)["choices"][0]["message"]
    assert message["reasoning_details"] == [text | {"text": "Let me.", "signature": "s"}, sealed, sealed]
    assert message["tool_calls"][0]["extra_content"] == signed["extra_content"]


@given(
    st.lists(st.text(min_size=1), min_size=1), st.integers(1, 90), st.sampled_from([b"\n", b"\r", b"\r\n"])
)
def test_any_text_survives_any_cutting_into_chunks(pieces, size, newline):
    events = [json.dumps(delta(content=piece), ensure_ascii=False).encode() for piece in pieces]
    body = b"".join(map(framed, [*(b"data: %b\n\n" % event for event in events), *STREAM[3:]]))
    body = body.replace(b"\n", newline)
    completion = joined(*(body[start : start + size] for start in range(0, len(body), size)))
    assert completion["choices"][0]["message"]["content"] == "".join(pieces)


KEYS = st.sampled_from(
    [
        "choices",
        "delta",
        "content",
        "tool_calls",
        "function",
        "name",
        "index",
        "usage",
        "error",
        "finish_reason",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.integers(0, 500) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.lists(ANY_JSON | ANY_JSON.map(lambda inner: {"choices": [{"delta": inner}]}), max_size=4))
def test_odd_events_give_a_reply_or_a_fault(events):
    try:
        outcome = joined(*events, *STREAM[3:])
    except TaskError as fault:
        outcome = fault
    assert isinstance(outcome, dict | TaskError)


TOKENS = [{"token": text, "logprob": -0.5, "top_logprobs": []} for text in ("It is 4", "2.")]


@pytest.mark.parametrize("streams", [True, False])
def test_log_probabilities_are_kept_through_a_resume(raw_server, streams):
    steps = [delta(None, {"content": [token]}, content=token["token"]) for token in TOKENS] + STREAM[3:]
    whole = WHOLE | {"choices": [WHOLE["choices"][0] | {"logprobs": {"content": TOKENS}}]}
    server, seen = raw_server(lambda _: steps if streams else whole), []

    async def agent(task, ctx):
        seen.append(reply := await ctx.chat("openai/m", task.input, logprobs=True))
        if len(seen) == 1:
            raise TaskError("interrupted", "After the call.")
        return reply.text

    for _ in range(2):
        Eval([{"input": "?", "expected": "42"}], agent=agent, checks=["number"]).run("run")
    assert [(reply.logprobs, reply.from_cache) for reply in seen] == [(TOKENS, False), (TOKENS, True)]
    assert [body["logprobs"] for body in server.requests] == [True]
    [traced] = (row for row in rows("run", "traces") if row["kind"] == "model_call")
    assert (json.loads(traced["logprobs"]), traced["first_token_s"] is not None) == (TOKENS, streams)


def test_log_probabilities_never_spell_out_a_key(raw_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-Zq81Lw02Xv93Tk47")
    pieces = [{"token": text, "logprob": 0} for text in ("sk-Zq81L", "w02Xv93Tk47")]
    raw_server(lambda _: [delta("stop", {"content": pieces}, content="sk-Zq81Lw02Xv93Tk47"), COUNTED])
    assert ask()[0].logprobs is None


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("streams", [True, False])
def test_reasoning_comes_back_in_a_tool_loop_and_stays_out_of_the_answer(raw_server, key, streams):
    def script(body):
        message = {key: "So not 7.", "content": "It is 42."}
        if len(body["messages"]) == 1:
            message = {key: "I need 7 tools.", "tool_calls": [call(0, "a", "look_up", "{}")]}
        whole = {"choices": [{"message": message, "finish_reason": "stop"}]}
        return [delta(**message), *STREAM[3:]] if streams else whole

    def look_up() -> int:
        return 42

    server = raw_server(script)
    Eval([{"input": "?", "expected": "42"}], model="openai/m", tools=[look_up], checks=["number"]).run("run")
    assert server.requests[1]["messages"][1][key] == "I need 7 tools."
    assert [(row["status"], row["output"]) for row in rows("run")] == [("passed", "It is 42.")]
