"""Prices and the budget."""

import asyncio

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill.config.limits import LimitSettings
from evalmill.cost import catalog
from evalmill.cost.prices import Price
from evalmill.errors import Halted, UsageError
from evalmill.models import Models
from evalmill.models.replies import read_usage
from evalmill.standin import Response

NAME = "openai/agent"
ASKED = {"messages": [{"role": "user", "content": "What is 1 + 2?"}]}


def test_cached_and_reasoning_tokens_are_parts_of_the_totals():
    details = {
        "prompt_tokens_details": {"cached_tokens": 800},
        "completion_tokens_details": {"reasoning_tokens": 300},
    }
    usage = read_usage({"usage": {"prompt_tokens": 1000, "completion_tokens": 500, **details}})
    usage = Price.parse(NAME, "2,8,0.5").applied(usage)
    assert (usage.cached_tokens, usage.reasoning_tokens) == (800, 300)
    assert usage.cost_usd == pytest.approx(0.0048)


@pytest.mark.anyio
async def test_anthropics_cache_writes_are_added_to_the_input(provider):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 12_304, "output_tokens": 550}
    body = {
        "model": "agent",
        "content": [{"type": "text", "text": "3"}],
        "stop_reason": "end_turn",
        "usage": usage,
    }
    provider(script=lambda _: Response(body=body))
    async with Models(LimitSettings(prices={"agent": [3, 15, 0.3, 3.75]})) as models:
        reply = await models.get("anthropic/agent").call(ASKED, "agent")
    assert (reply.usage.input_tokens, reply.usage.cache_write_tokens) == (12_307, 12_304)
    assert reply.usage.cost_usd == pytest.approx(0.054399)


def test_long_prompts_and_service_tiers_have_their_own_prices():
    row = {"input_cost_per_token": 1, "output_cost_per_token": 10, "input_cost_per_token_flex": 0.5}
    row |= {"input_cost_per_token_above_200k_tokens": 2, "output_cost_per_token_above_200k_tokens": 15}
    assert Price.listed(row).cost(200_000, 1) == 200_010
    assert Price.listed(row).cost(200_001, 1) == 400_017
    assert Price.listed(row, "flex").cost(100, 1) == 60
    assert Price.listed({"input_cost_per_token": 1}) is None


def test_a_row_is_found_by_its_key_or_through_its_alias():
    rows = {key: orjson.loads(bytes(row)) for key, row in catalog._read_table().items()}
    for key in [*list(rows)[::100], list(rows)[-1]]:
        row = rows[key]
        while "alias_of" in row:
            row = rows[row["alias_of"]]
        assert catalog.lookup(key) == row


def test_a_self_hosted_namesake_does_not_get_the_providers_price():
    assert Price.listed(catalog.describe("anthropic", "claude-haiku-4-5"))
    assert catalog.describe("hosted_vllm", "claude-haiku-4-5") == {}


@pytest.mark.parametrize("route", ["converse", "invoke"])
def test_bedrocks_route_is_no_part_of_a_models_name(route):
    assert Price.listed(catalog.describe("bedrock", f"{route}/amazon.nova-lite-v1:0"))


@pytest.mark.parametrize("given", ["2", "2,x", "-1,2", "nan,1", "1,2,3,4,5", 3, None])
def test_a_malformed_price_is_refused(given):
    with pytest.raises(UsageError, match="INPUT,OUTPUT"):
        Models(LimitSettings(prices={NAME: given}))


def test_a_cap_refuses_an_unpriced_model(provider):
    provider()
    with pytest.raises(UsageError, match="--price openai/agent="):
        Models(LimitSettings(max_cost=1)).get(NAME).verify({})


tokens = st.integers(0, 10**6)


@given(tokens, tokens, st.floats(0, 1), st.floats(0, 1), st.lists(st.floats(0, 100), min_size=2, max_size=4))
def test_no_split_of_tokens_costs_more_than_the_dearest_rates(
    tokens_in, tokens_out, cached, reasoning, figures
):
    price, cached = Price.parse(NAME, figures), int(tokens_in * cached)
    per_input, per_output = price.dearest(tokens_in)
    cost = price.cost(tokens_in, tokens_out, cached, (tokens_in - cached) // 2, int(tokens_out * reasoning))
    assert 0 <= cost <= (tokens_in * per_input + tokens_out * per_output) * (1 + 1e-9) + 1e-300


def spend(provider, lengths, request, earlier=0.0, workers=50):
    """Call until a budget of $1 halts, at $100 a million output tokens. Returns replies, the bill and the waste."""
    billed, replies, discarded = [], [], []

    def script(asked):
        wanted = lengths(len(billed))
        billed.append(min(wanted, asked.body.get("max_tokens") or wanted))
        choice = {"message": {"content": "3"}, "finish_reason": "length" if billed[-1] < wanted else "stop"}
        usage = {"prompt_tokens": 7, "completion_tokens": billed[-1]}
        return Response(body={"choices": [choice], "usage": usage}, delay=0.002)

    async def work(model, role):
        with pytest.raises(Halted, match="--max-cost"):
            while True:
                replies.append(await model.call(request, role))

    async def main():
        async with Models(LimitSettings(max_cost=1, prices={NAME: "0,100"}, concurrency=workers)) as models:
            models.count_spent(earlier)
            models.on_discard = lambda model, role, usage: discarded.append(usage.cost_usd)
            await asyncio.gather(*(work(models.get(NAME), ["agent", "judge"][n % 2]) for n in range(workers)))

    provider(script=script)
    asyncio.run(main())
    return replies, sum(billed) / 10_000, sum(discarded)


@pytest.mark.parametrize(("earlier", "calls"), [(0, 10), (0.35, 6), (1, 0)])
def test_bounded_calls_stop_at_the_cap(provider, earlier, calls):
    replies, bill, _ = spend(provider, lambda _: 1000, ASKED | {"max_tokens": 1000}, earlier)
    assert (len(replies), bill) == (calls, pytest.approx(calls / 10))


def test_unbounded_calls_use_most_of_the_budget_and_never_more(provider):
    replies, bill, waste = spend(provider, lambda _: 50, ASKED)
    assert 0.99 <= bill <= 1
    assert sum(reply.usage.cost_usd for reply in replies) + waste == pytest.approx(bill)


def test_a_reply_cut_off_by_the_budget_is_never_returned(provider):
    replies, bill, waste = spend(provider, lambda n: 900 if n % 40 == 39 else 20 if n < 100 else 10**6, ASKED)
    assert bill <= 1
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert waste == pytest.approx(bill - sum(reply.usage.cost_usd for reply in replies))
    assert waste > 0
