"""A reply's cost follows the terms that it was served on, and --max-cost allows for the dearest of them."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval, resume
from evalmill.config.limits import LimitSettings
from evalmill.cost import catalog
from evalmill.models import Models, billing
from evalmill.standin import Response
from support.driving import rows, sum_cases, write_cases
from support.hints import take
from support.tool_use import wants

ASTRA, OPUS = "openai/gpt-6-astra", "anthropic/claude-opus-5-5"
TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100}
HOUR_MARK = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]


def cost_of(name, reply=(), usage=(), request=(), **settings):
    model = Models(LimitSettings(**settings)).get(name)
    request = {"messages": [], **dict(request)}
    terms = model.billing.terms(request, model.transport.pack(request) if request["messages"] else b"")
    cost = model.billing.usage({"usage": TOKENS | dict(usage), **dict(reply)}, terms).cost_usd
    if cost is not None and not (reply or "cost" in dict(usage)):
        per_input, per_output = (ceiling := model.billing.ceiling(terms)).dearest(1000)
        assert cost <= 1000 * per_input + 100 * per_output + ceiling.per_call + 1e-12
    return cost


def listed(key, suffix="", row=None):
    row = row or catalog.lookup(key.partition("/")[2]) or catalog.lookup(key)
    return 1000 * row[f"input_cost_per_token{suffix}"] + 100 * row[f"output_cost_per_token{suffix}"]


@pytest.mark.parametrize(
    ("asked", "served", "suffix"),
    [
        (None, None, ""),
        ("fast", None, "_priority"),
        ("fast", "priority", "_priority"),
        ("ultrafast", None, "_ultrafast"),
        (None, "ultrafast", "_ultrafast"),
        ("auto", "flex", "_flex"),
        ("priority", "default", ""),
    ],
)
def test_the_tier_that_served_a_call_sets_its_price(asked, served, suffix):
    reply = {"service_tier": served} if served else {}
    assert cost_of(ASTRA, reply, request={"service_tier": asked}) == pytest.approx(listed(ASTRA, suffix))


def test_a_tier_is_priced_if_the_table_has_it():
    name = "sail/moonshotai/Kimi-K3"
    assert cost_of(name, {"service_tier": "balanced"}) == pytest.approx(listed(name, "_balanced"))
    assert cost_of(ASTRA, {"service_tier": "scale"}) is None
    assert cost_of(OPUS, usage={"service_tier": "priority"}) is None


@pytest.mark.parametrize(
    ("usage", "request_", "factor"),
    [
        ({"speed": "fast", "inference_geo": "us"}, {"speed": "fast"}, 2.2),
        ({"speed": "standard"}, {"speed": "fast"}, 1),
        ({"inference_geo": "us", "service_tier": "standard"}, {}, 1.1),
        ({"inference_geo": "global"}, {}, 1),
    ],
)
def test_speed_and_region_multiply_a_price(usage, request_, factor):
    assert cost_of(OPUS, usage=usage, request=request_) == pytest.approx(factor * listed(OPUS))


def test_a_regional_address_costs_more(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://eu.api.openai.com/v1")  # Priced, and never called.
    assert cost_of(ASTRA) == pytest.approx(1.1 * listed(ASTRA))
    name = "vertex_ai/gemini-3.5-flash"
    assert cost_of(name, request={"vertex_location": "global"}) == pytest.approx(
        listed(name, row=catalog.lookup(name))
    )


@pytest.mark.parametrize(
    ("details", "usd_per_million"),
    [
        ({"cache_creation_token_details": {"ephemeral_1h_input_tokens": 1000}}, 8),
        ({"cache_creation_token_details": {"ephemeral_1h_input_tokens": 500}}, 6.5),
        ({"cache_creation_token_details": {"ephemeral_5m_input_tokens": 1000}}, 5),
        ({}, 8),
    ],
)
def test_cache_writes_are_priced_by_their_lifetime(details, usd_per_million):
    usage = {"prompt_tokens_details": {"cache_write_tokens": 1000, **details}}
    request = {"messages": [{"role": "user", "content": HOUR_MARK}]}
    assert cost_of(OPUS, usage=usage, request=request) == pytest.approx(usd_per_million / 1000 + 0.002)


@pytest.mark.parametrize(
    ("name", "when", "share"),
    [
        ("deepseek/deepseek-flash", "2027-01-04T02:00Z", 1),
        ("deepseek/deepseek-flash", "2027-01-04T04:00Z", 0.5),
        ("deepseek/deepseek-flash", "2027-01-04T06:00Z", 1),
        ("deepseek/deepseek-flash", "2027-01-04T23:59Z", 0.5),
        ("deepseek/deepseek-flash", "2027-01-03T02:00Z", 0.5),
        ("dashscope/deepseek-v4-flash-0731", "2027-01-04T00:00Z", 1),
        ("dashscope/deepseek-v4-flash-0731", "2027-01-04T14:00Z", 0.5),
        ("databricks/databricks-grok-4-6", "2027-02-01T07:59Z", 1),
        ("databricks/databricks-grok-4-6", "2027-02-01T08:00Z", 1.25),
    ],
)
def test_the_hour_and_the_date_set_a_price(monkeypatch, name, when, share):
    monkeypatch.setattr(billing, "time", datetime.fromisoformat(when).timestamp)
    usual = listed(name, row=catalog.describe(*name.split("/")))
    assert cost_of(name) == pytest.approx(share * usual, rel=1e-3)


def test_audio_and_searches_are_priced_or_else_unknown():
    row, asks = catalog.lookup("gpt-audio"), {"modalities": ["audio"]}
    more = 100 * (row["output_cost_per_audio_token"] - row["output_cost_per_token"])
    spoken = {"completion_tokens_details": {"audio_tokens": 100}}
    assert cost_of("openai/gpt-audio", usage=spoken, request=asks) == pytest.approx(
        listed("gpt-audio") + more
    )
    assert cost_of(ASTRA, usage=spoken) is None
    search, twice = {"web_search_options": {}}, {"server_tool_use": {"web_search_requests": 2}}
    assert cost_of(OPUS, usage=twice, request=search) == pytest.approx(listed(OPUS) + 0.02)
    assert cost_of(OPUS, request=search) == pytest.approx(listed(OPUS))
    assert cost_of(ASTRA, usage={"server_tool_use": {"code_interpreter_requests": 1}}) is None
    assert cost_of("perplexity/sonar") is None


@pytest.mark.parametrize(
    ("name", "usage", "cost"),
    [
        ("openrouter/x/y", {"cost": 0.25}, 0.25),
        ("openrouter/x/y:free", {"cost": 0}, 0),
        ("openrouter/x/y", {"cost": 0.25, "cost_details": {"upstream_inference_cost": 2}}, 0.25),
        (
            "openrouter/x/y",
            {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            2.25,
        ),
        ("openrouter/x/y", {"cost": 0, "is_byok": True}, None),
        ("openrouter/x/y", {"cost": -1}, None),
        ("perplexity/sonar", {"cost": {"total_cost": 0.5}}, 0.5),
        ("litellm_proxy/x", {"cost": 0}, None),
    ],
)
def test_a_stated_cost_is_used(name, usage, cost):
    assert cost_of(name, usage=usage) == cost


@pytest.mark.parametrize(("prices", "cost"), [({}, 0.005), ({OPUS: "1,10"}, 0.001)])
def test_a_batch_halves_every_rate(prices, cost):
    usage = TOKENS | {
        "cache_creation_input_tokens": 1000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
    }
    model = Models(LimitSettings(prices=prices)).get(OPUS)
    found = model.billing.usage({"usage": usage, "service_tier": "default"}, billing.IN_BATCH)
    assert found.cost_usd == pytest.approx(cost)


def test_the_users_price_holds_on_any_terms():
    cost = cost_of(ASTRA, {"service_tier": "scale"}, {"cost": 9}, prices={ASTRA: "1,10"})
    assert cost == pytest.approx(0.002)


_KEYS = ["cost", "is_byok", "cost_details", "speed", "service_tier", "server_tool_use", "cache_creation"]
_KEYS += ["web_search_requests", "total_cost", "prompt_tokens_details", "audio_tokens", "inference_geo"]
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
_JSON = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(_KEYS), inner))


@given(st.dictionaries(st.sampled_from(_KEYS), _JSON), _JSON)
def test_any_usage_gives_a_sound_cost_or_none(usage, tier):
    cost = cost_of(OPUS, {"service_tier": tier}, usage)
    assert cost is None or 0 <= cost < 1e8


def billing_at(provider, usd_per_token, usage=lambda usd: {}, **reply):
    """A provider whose replies take up to 200 tokens. Returns the list of what each one cost."""
    bill = []

    def script(asked):
        tokens = min(200, asked.body.get("max_tokens") or asked.body.get("max_completion_tokens") or 200)
        bill.append(10 * usd_per_token[0] + tokens * usd_per_token[1])
        choice = {"message": {"content": "7"}, "finish_reason": "stop" if tokens == 200 else "length"}
        counts = {"prompt_tokens": 10, "completion_tokens": tokens, **usage(bill[-1])}
        return Response(body={"choices": [choice], "usage": counts, **reply}, delay=0.005)

    return provider(script=script), bill


@pytest.mark.parametrize("params", [{}, {"service_tier": "ultrafast"}, {"max_tokens": 200}])
def test_the_cap_holds_at_a_dear_tier_and_a_resume_keeps_its_prices(provider, params):
    _, bill = billing_at(provider, (6e-5, 3e-4), service_tier="ultrafast")
    params = params | {"reasoning_effort": "low"}
    first = Eval(sum_cases(40), model=ASTRA, checks=["number"], params=params, max_cost=0.5).run("run")
    assert 0.4 < sum(bill) <= 0.5
    assert first.summary["spend"]["cost_usd"] == pytest.approx(sum(bill))
    second = resume("run", max_cost=1, prices={"openai/other": "1,2"})
    assert 0.9 < sum(bill) <= 1
    assert second.summary["spend"]["cost_usd"] == pytest.approx(sum(bill))


def test_a_resume_does_not_price_an_unknown_tier_as_the_standard_one(provider):
    billing_at(provider, (0, 0), service_tier="scale")
    Eval(sum_cases(2), model=ASTRA, checks=["number"]).run("run")
    assert resume("run", prices={"openai/other": "1,2"}).summary["spend"]["cost_usd"] is None
    assert [row["cost_usd"] for row in rows("run")] == [None, None]


@pytest.mark.parametrize("cap", [0.004, 0.05])
def test_the_cap_holds_by_stated_costs_alone(provider, monkeypatch, cap):
    server, bill = billing_at(provider, (1e-6, 5e-6), lambda usd: {"cost": usd})
    monkeypatch.setenv("OPENROUTER_BASE_URL", f"{server.url}/v1")
    Eval(sum_cases(100), model="openrouter/some/model", checks=["number", {"max_cost": 1}], max_cost=cap).run(
        "run"
    )
    for _ in range(3):
        summary = resume("run").summary
    assert cap - 0.003 < sum(bill) <= cap
    assert summary["spend"]["cost_usd"] == pytest.approx(sum(bill))


def test_a_cap_refuses_a_tier_with_no_price_and_says_how_to_give_one(provider, evalmill):
    _, bill = billing_at(provider, (1e-6, 5e-6))
    args = ["run", str(write_cases("sums.jsonl", sum_cases(1))), "--model", ASTRA, "--check", "number"]
    args += ["--param", "service_tier=scale", "--max-cost", "1", "--out", "run"]
    refused = evalmill(*args)
    assert (refused.returncode, bill) == (2, [])
    assert evalmill(*take("--price", INPUT="1", OUTPUT="5")(args, refused.stderr)).returncode == 0
    assert rows("run")[0]["cost_usd"] == pytest.approx(sum(bill))


def test_a_malformed_tool_call_is_part_of_its_rows_cost(provider):
    def look_up(page: int) -> str:
        return ""

    server = provider(strict="gemini", script=lambda _: wants(("look_up", "{page")))
    found = Eval(sum_cases(1), model="gemini/gemini-3.8-flash", checks=["number"], tools=[look_up]).run("run")
    bill = pytest.approx(server.stats()["usd"])
    assert [(row["status"], row["cost_usd"]) for row in rows("run")] == [("failed", bill)]
    assert found.summary["spend"]["cost_usd"] == bill
