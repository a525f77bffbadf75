"""The stand-in caches and bills by the providers' published rules."""

import json
import urllib.request

import pytest

from evalmill.standin import Response
from evalmill.standin.table import rows

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-6-luna"
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def text(tokens, letter="a", mark=None):
    return {"type": "text", "text": letter * 4 * tokens} | ({"cache_control": mark} if mark else {})


def usage(server, path, parts, headers=None, timeout=30, **fields):
    body = {"messages": [{"role": "user", "content": parts}], **fields}
    request = urllib.request.Request(f"{server.url}/v1/{path}", json.dumps(body).encode(), headers or {})
    with urllib.request.urlopen(request, timeout=timeout) as reply:
        return json.load(reply)["usage"]


def claude(server, *parts, model=CLAUDE, **fields):
    """The tokens read and written."""
    used = usage(server, "messages", parts, model=model, **fields)
    return used["cache_read_input_tokens"], used["cache_creation_input_tokens"]


def gpt(server, *parts, model=GPT, **fields):
    details = usage(server, "chat/completions", parts, model=model, **fields)["prompt_tokens_details"]
    return details["cached_tokens"], details.get("cache_write_tokens", 0)


@pytest.fixture
def server(provider):
    return provider(caching=True)


def test_anthropic_caches_only_up_to_a_mark(server):
    assert claude(server, text(2000)) == claude(server, text(2000)) == (0, 0)
    assert claude(server, text(2000, mark=MARK), text(50, "b")) == (0, 2000)
    assert claude(server, text(2000, mark=MARK), text(50, "c")) == (2000, 0)
    assert claude(server, text(2000), text(50, "c"), cache_control=MARK) == (2000, 50)


def test_a_shared_start_that_nobody_marked_is_not_read(server):
    assert claude(server, text(2000), text(9, "b", MARK)) == claude(server, text(2000), text(9, "c", MARK))


@pytest.mark.parametrize(
    ("model", "least"), [(CLAUDE, 1024), ("claude-haiku-4-5", 4096), ("claude-opus-5-5", 512)]
)
def test_the_least_length_is_the_models_own(server, model, least):
    assert claude(server, text(least - 1, mark=MARK), model=model) == (0, 0)
    assert claude(server, text(least, mark=MARK), model=model) == (0, least)


def test_a_change_loses_what_comes_after_it(server):
    fields = {"system": [text(2000, mark=MARK)], "tools": [{"name": "a", "input_schema": {}}]}
    _, written = claude(server, text(100, mark=MARK), **fields)
    assert claude(server, text(100, mark=MARK), **fields, tool_choice={"type": "any"}) == (written - 100, 100)
    assert claude(server, text(100, mark=MARK), **fields | {"tools": [{"name": "b"}]})[0] == 0


@pytest.mark.parametrize(
    ("added", "read"),
    [([text(1)] * 18, 2000), ([text(1)] * 19, 0), ([{"type": "tool_result", "content": "x"}] * 30, 2000)],
)
def test_a_mark_looks_back_twenty_positions(server, added, read):
    claude(server, text(2000, mark=MARK))
    assert claude(server, text(2000), *added, text(1, mark=MARK))[0] == read


def test_an_entry_lasts_five_minutes_from_its_last_use_or_an_hour(server):
    def after(seconds):
        server.age_cache(seconds)
        return claude(server, text(2000, mark=HOUR), text(500, "b", MARK))

    assert [*map(after, (0, 290, 290, 310, 3610))] == [
        (0, 2500),
        (2500, 0),
        (2500, 0),
        (2000, 500),
        (0, 2500),
    ]


def test_an_entry_cannot_be_read_before_its_reply_begins(provider):
    replies = [None, None, Response(delay=3600)]
    server = provider(caching=True, script=lambda _: replies.pop())
    with pytest.raises(TimeoutError):
        claude(server, text(2000, mark=MARK), timeout=0.2)
    assert [claude(server, text(2000, mark=MARK)) for _ in range(2)] == [(0, 2000), (2000, 0)]


def test_the_bill_has_each_kind_of_token_at_its_own_rate(server):
    for _ in range(2):
        claude(server, text(2000, mark=HOUR), text(500, "b", MARK), text(96, "c"))
    row, stats = rows()[CLAUDE], server.stats()
    inputs = 200 + 2000 * 2 + 500 * 1.25 + 2500 * 0.1
    wanted = inputs * row["input_cost_per_token"] + stats["output_tokens"] * row["output_cost_per_token"]
    assert stats["usd"] == pytest.approx(wanted)
    assert (stats["cache_write_1h_tokens"], stats["cache_write_tokens"]) == (2000, 500)


@pytest.mark.parametrize(
    ("tokens", "fields", "headers", "rate"),
    [
        (1000, {}, {}, ""),
        (1000, {"service_tier": "flex"}, {}, "_flex"),
        (1000, {"service_tier": "fast"}, {}, "_priority"),
        (1000, {}, {"x-batch-id": "1"}, "_batches"),
        (272_000, {}, {}, ""),
        (272_001, {}, {}, "_above_272k_tokens"),
    ],
)
def test_the_bill_follows_the_tier_and_the_prompts_size(provider, tokens, fields, headers, rate):
    server = provider(script=lambda _: {"content": "", "usage": {"prompt_tokens": tokens}})
    usage(server, "chat/completions", "Hi", headers, model=GPT, **fields)
    assert server.stats()["usd"] == pytest.approx(tokens * rows()[GPT][f"input_cost_per_token{rate}"])


def test_older_openai_models_cache_any_prefix_in_steps(server):
    assert gpt(server, text(1400), text(300, "b"), model="gpt-5.4") == (0, 0)
    assert gpt(server, text(1400), text(300, "c"), model="gpt-5.4") == (1280, 0)
    assert gpt(server, text(1000), text(700, "d"), model="gpt-5.4") == (0, 0)


def test_newer_openai_models_cache_at_breakpoints_and_charge_for_it(server):
    assert gpt(server, text(1400), text(100, "b")) == gpt(server, text(1400), text(100, "c")) == (0, 1500)
    assert gpt(server, text(1400), text(100, "b"), text(20, "d")) == (1500, 20)
    shared = text(1400) | {"prompt_cache_breakpoint": {"mode": "explicit"}}
    assert gpt(server, shared, text(100, "e"), prompt_cache_options={"mode": "explicit"}) == (0, 1400)
    assert gpt(server, shared, text(100, "f")) == (1400, 100)
