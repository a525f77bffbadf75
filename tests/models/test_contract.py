"""One suite for every transport, over real sockets."""

import asyncio
import copy
import socket
from itertools import count

import pytest

from evalmill.config.limits import LimitSettings
from evalmill.errors import Fault, Halted, Rejected
from evalmill.models import Models, http, rate_limited
from evalmill.standin import Response
from evalmill.standin.exchange import error

pytestmark = pytest.mark.anyio

DIRECT, TRANSLATED, ON_LITELLMS_POOL = "openai/agent", "anthropic/agent", "deepinfra/agent"
on_our_pool = pytest.mark.parametrize("name", [DIRECT, TRANSLATED])
on_all = pytest.mark.parametrize(
    "name", [DIRECT, TRANSLATED, pytest.param(ON_LITELLMS_POOL, marks=pytest.mark.heavy)]
)


@pytest.fixture
def serve(provider, monkeypatch):
    def start(*replies, **options):
        """The replies in turn, and then the last for ever."""
        turns = count()
        script = (lambda _: replies[min(next(turns), len(replies) - 1)]) if replies else None
        server = provider(**{"script": script, **options})
        monkeypatch.setenv("DEEPINFRA_API_BASE", f"{server.url}/v1")
        monkeypatch.setenv("DEEPINFRA_API_KEY", "sk-deepinfra-0123456789")
        return server

    return start


def question(text="What is 1 + 2?", **params):
    return {"messages": [{"role": "user", "content": text}], **params}


async def ask(name, request=None, **settings):
    async with Models(LimitSettings(**settings)) as models:
        return await models.get(name).call(request or question(), "agent")


def completion(name, text, reason, usage=True):
    if name == TRANSLATED:
        content = [{"type": "text", "text": text}] if text else []
        body = {"id": "m", "type": "message", "role": "assistant", "model": "agent", "content": content}
        return Response(
            body=body | {"stop_reason": reason, "usage": {"input_tokens": 5, "output_tokens": 16}}
        )
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
    tokens = {"prompt_tokens": 5, "completion_tokens": 16, "total_tokens": 21} if usage else None
    return Response(body={"id": "c", "model": "agent", "choices": [choice], "usage": tokens})


@on_all
async def test_a_reply_has_text_usage_and_the_users_price(serve, name):
    server, request = serve(), question(max_tokens=50)
    before = copy.deepcopy(request)
    reply = await ask(name, request, prices={name: "2,8"})
    assert reply.message == {"role": "assistant", "content": "The answer is 3."}
    assert (reply.finish_reason, reply.attempts) == ("stop", 1)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (7, 5)
    assert reply.usage.cost_usd == pytest.approx((7 * 2 + 5 * 8) / 1e6)
    assert (server.requests[0]["model"], server.requests[0]["max_tokens"]) == ("agent", 50)
    assert request == before


@on_all
async def test_an_unknown_price_is_not_zero(serve, name):
    serve()
    assert (await ask(name)).usage.cost_usd is None


@pytest.mark.parametrize("name", [DIRECT, ON_LITELLMS_POOL])
async def test_a_reply_without_usage_has_unknown_tokens_and_cost(serve, name):
    serve(completion(name, "Hi", "stop", usage=False))
    usage = (await ask(name, prices={name: "2,8"})).usage
    assert (usage.input_tokens, usage.cost_usd) == (None, None)


@on_all
async def test_tool_calls_come_back_in_openais_form(serve, name):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    serve({"role": "assistant", "content": None, "tool_calls": [call]})
    tool = {
        "type": "function",
        "function": {"name": "add", "parameters": {"type": "object", "properties": {}}},
    }
    reply = await ask(name, question(tools=[tool]))
    assert reply.finish_reason == "tool_calls"
    assert reply.message["tool_calls"][0]["function"] == call["function"]


@pytest.mark.parametrize(
    ("name", "text", "given", "cap", "reason"),
    [
        (DIRECT, "<think>42", "length", 16, "length"),
        (DIRECT, None, "length", 16, "length"),
        (DIRECT, None, "stop", 99, "stop"),
        (DIRECT, "", "stop", 16, "length"),
        (DIRECT, None, "content_filter", 99, "content_filter"),
        (TRANSLATED, "<think>42", "max_tokens", 16, "length"),
        (TRANSLATED, "", "end_turn", 16, "length"),
        (TRANSLATED, "", "end_turn", 99, "stop"),
        (TRANSLATED, "", "refusal", 99, "content_filter"),
    ],
)
async def test_finish_reasons_are_normalised_and_never_retried(serve, name, text, given, cap, reason):
    server = serve(completion(name, text, given))
    reply = await ask(name, question(max_tokens=cap))
    assert (reply.finish_reason, reply.text, len(server.requests)) == (reason, text or "", 1)


async def test_a_refusal_is_a_content_filter(serve):
    message = {"role": "assistant", "content": None, "refusal": "No."}
    serve(Response(body={"choices": [{"message": message, "finish_reason": "stop"}]}))
    assert (await ask(DIRECT)).finish_reason == "content_filter"


@pytest.mark.parametrize(
    ("name", "reason"),
    [(DIRECT, "error"), (ON_LITELLMS_POOL, "error"), (TRANSLATED, "schema_enforcement_failed")],
)
async def test_a_reply_that_ends_in_an_error_is_the_providers_fault(serve, name, reason):
    serve(completion(name, "The answer is", reason))
    with pytest.raises(Fault):
        await ask(name, retries=0)


@on_all
@pytest.mark.parametrize(
    "fault",
    [
        error(500, "server_error", "Oops"),
        error(529, "overloaded_error", "Busy"),
        error(
            429, "rate_limit_exceeded", "Limit 250,000, Used 249,900, Requested 546.", {"retry-after-ms": 5}
        ),
        Response(502, "<html>Bad Gateway</html>"),
        Response(200, "<html>Welcome</html>"),
        Response(200, {"choices": []}),
        Response(200, {"error": {"code": 502, "message": "Upstream died"}}),
        Response(drop=True),
        Response(cut=True),
    ],
)
async def test_a_passing_fault_is_retried(serve, name, fault):
    server = serve(fault, None)
    reply = await ask(name)
    assert (reply.text, reply.attempts, len(server.requests)) == ("The answer is 3.", 2, 2)


@pytest.mark.parametrize("name", [DIRECT, TRANSLATED, ON_LITELLMS_POOL])
async def test_three_attempts_are_exactly_three_requests(serve, name):
    server = serve(error(500, "server_error", "Oops"))
    with pytest.raises(Fault, match="HTTP 500: Oops") as caught:
        await ask(name, retries=2)
    assert (caught.value.attempts, len(server.requests)) == (3, 3)


@on_all
@pytest.mark.parametrize(
    ("fault", "trouble", "kind"),
    [
        (error(429, "insufficient_quota", "You exceeded your current quota."), Halted, "no_credit"),
        (error(429, "enforced_spend_limit_reached", "Limit reached."), Halted, "no_credit"),
        (
            error(400, "invalid_request_error", "You have reached your specified API usage limits."),
            Halted,
            "no_credit",
        ),
        (error(400, "invalid_request_error", "Your credit balance is too low."), Halted, "no_credit"),
        (error(402, "billing_error", "Pay."), Halted, "no_credit"),
        (error(401, "authentication_error", "Bad key."), Halted, "bad_key"),
        (error(403, "permission_error", "Not for you."), Halted, "bad_key"),
        (error(404, "not_found_error", "model: agent"), Halted, "unknown_model"),
        (error(400, "context_length_exceeded", "Too much."), Rejected, "too_long"),
        (error(400, "invalid_request_error", "prompt is too long: 9 > 8"), Rejected, "too_long"),
        (error(400, "content_policy_violation", "No."), Rejected, "content_filter"),
        (error(400, "invalid_request_error", "The word rate limit is not allowed."), Rejected, "bad_request"),
        (error(429, "rate_limit_exceeded", "On TPM: Limit 30000, Requested 36278."), Rejected, "too_large"),
    ],
)
async def test_a_lasting_fault_is_sorted_and_never_retried(serve, name, fault, trouble, kind):
    server = serve(fault)
    async with Models(LimitSettings()) as models:
        with pytest.raises(trouble) as caught:
            await models.get(name).call(question(), "agent")
    assert (caught.value.kind, caught.value.attempts, len(server.requests)) == (kind, 1, 1)
    assert bool(models.halted) == (trouble is Halted)


@on_all
@pytest.mark.parametrize("fault", [Response(hang=True), Response(trickle=0.1)])
async def test_a_silent_or_trickling_server_times_out(serve, name, fault):
    serve(fault)
    with pytest.raises(Fault) as caught:
        await ask(name, timeout=0.4, retries=0)
    assert caught.value.kind == "timeout"


@on_our_pool
@pytest.mark.parametrize("fault", [Response(drop=True), Response(cut=True), Response(hang=True)])
async def test_a_request_that_arrived_is_never_taken_for_one_that_did_not(serve, name, fault):
    serve(fault)
    with pytest.raises(Fault) as caught:
        await ask(name, timeout=0.3, retries=0)
    assert caught.value.maybe_done


@on_all
async def test_a_refused_connection_halts(serve, name, monkeypatch):
    monkeypatch.setattr(rate_limited, "FIRST_CONTACT_SECONDS", 0.1)
    serve()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "DEEPINFRA_API_BASE"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(Halted, match="never answered"):
            await ask(name, retries=0)


@on_our_pool
async def test_an_oversized_reply_is_refused_once(serve, name, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1 << 16)
    server = serve("x" * (2 << 16), "x" * 60_000)
    with pytest.raises(Fault, match="The reply is over"):
        await ask(name)
    assert len(server.requests) == 1
    assert len((await ask(name)).text) == 60_000


@on_our_pool
async def test_a_key_does_not_follow_a_redirect(serve, name):
    elsewhere = serve()
    serve(Response(307, "", {"location": f"{elsewhere.url}/v1/chat/completions"}))
    with pytest.raises(Halted, match="redirects are not followed"):
        await ask(name)
    assert not elsewhere.requests


@on_all
@pytest.mark.parametrize("key", ["sk-0123456789abcdef", "hunter2", "zq"])
async def test_an_echoed_key_is_masked_however_short(serve, name, key, monkeypatch):
    serve(error(401, "authentication_error", f"Incorrect API key provided: {key}."))
    for prefix in ("OPENAI", "ANTHROPIC", "DEEPINFRA"):
        monkeypatch.setenv(f"{prefix}_API_KEY", key)
    with pytest.raises(Halted, match="Incorrect API key") as caught:
        await ask(name)
    assert key not in caught.value.message


@on_our_pool
async def test_lone_surrogates_are_scrubbed_both_ways(serve, name):
    body = (
        rb'{"id":"m","role":"assistant","model":"agent","content":[{"type":"text","text":"b\ud835"}],'
        rb'"stop_reason":"end_turn","usage":{"input_tokens":1,"output_tokens":1},'
        rb'"choices":[{"message":{"content":"b\ud835"},"finish_reason":"stop"}]}'
    )
    prompts = []
    serve(script=lambda request: prompts.append(request.prompt) or Response(body=body))
    assert (await ask(name, question("a\ud835"))).text == "b\ufffd"
    assert prompts == ["a\ufffd"]


@on_all
async def test_a_local_server_needs_no_key_and_limits_are_read_from_its_headers(serve, name, monkeypatch):
    serve(rpm=6000, tpm=90_000)
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    async with Models(LimitSettings()) as models:
        models.get(name).verify({})
        await models.get(name).call(question(), "agent")
    assert sorted(bucket.per_minute for bucket in models.channel(name).pacer.buckets.values()) == [
        6000,
        90_000,
    ]


@pytest.mark.parametrize("name", [DIRECT, "hosted_vllm/agent", TRANSLATED])
async def test_the_server_sees_the_whole_concurrency_at_once(serve, name, monkeypatch):
    server = serve(Response(hang=True))
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", f"{server.url}/v1")
    async with Models(LimitSettings(concurrency=256)) as models:
        calls = [asyncio.create_task(models.get(name).call(question(), "agent")) for _ in range(300)]
        async with asyncio.timeout(60):
            while server.stats()["requests"] < 256:
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    assert server.stats()["requests"] == 256


@on_all
async def test_closing_the_pools_mid_run_loses_no_call(serve, name):
    serve(latency=0.2, spread=0)
    async with Models(LimitSettings(concurrency=8)) as models:
        await models.get(name).call(question(), "agent")
        calls = asyncio.gather(*(models.get(name).call(question(), "agent") for _ in range(16)))
        await asyncio.sleep(0.1)
        await models.http.close()
        if name != DIRECT:
            import litellm

            await litellm.close_litellm_async_clients()
            litellm.in_memory_llm_clients_cache.flush_cache()
        assert {reply.text for reply in await calls} == {"The answer is 3."}


@on_our_pool
async def test_tokens_are_reserved_before_a_call_and_settled_after_it(serve, name):
    server = serve(latency=0.05, spread=0, pad=70)
    async with Models(LimitSettings(tpm=10_000)) as models, asyncio.timeout(40):
        await asyncio.gather(*(models.get(name).call(question(max_tokens=4000), "agent") for _ in range(12)))
        with pytest.raises(Rejected, match="--tpm"):
            await models.get(name).call(question("word " * 20_000), "agent")
    assert server.stats()["peak_in_flight"] == 2
