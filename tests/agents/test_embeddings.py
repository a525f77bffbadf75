"""Embedding calls take the same path as any other model call."""

import json

import pytest

from evalmill import Eval
from evalmill.standin import Response
from support.driving import rows, sum_cases

SMALL = "openai/text-embedding-3-small"


def embedder(model=SMALL, **params):
    async def agent(question, ctx):
        return json.dumps(await ctx.embed(model, [question, "Another text"], **params))

    return agent


def is_near(output, ctx):
    first, second = ctx.embed_sync(SMALL, [output, output])
    return first == second


def anything(output):
    return True


def test_embeddings_are_priced_traced_without_vectors_and_remembered(provider):
    server = provider()
    evaluation = Eval(sum_cases(3), agent=embedder(dimensions=4), checks=[is_near])
    summary = evaluation.run("run").summary
    outputs = [row["output"] for row in rows("run")]
    assert [[len(vector) for vector in json.loads(output)] for output in outputs] == [[4, 4]] * 3
    assert summary["variants"][0]["passed"] == 3
    assert summary["spend"]["cost_usd"] == pytest.approx(summary["spend"]["input_tokens"] * 2e-8)
    calls = [row for row in rows("run", "traces") if row["kind"] == "model_call"]
    assert [(row["role"], row["content"], row["finish_reason"]) for row in calls[:2]] == [
        ("agent", None, "embedding"),
        ("judge", None, "embedding"),
    ]
    evaluation.run("run")
    assert ([row["output"] for row in rows("run")], server.stats()["embeddings_ok"]) == (outputs, 6)


def listing(*vectors):
    found = [{"index": index, "embedding": vector} for index, vector in vectors]
    return Response(body={"data": found, "usage": {"total_tokens": 5}})


@pytest.mark.parametrize(
    "first",
    [
        Response(500),
        Response(429),
        listing((0, [1.0])),
        listing((0, [1.0]), (0, [2.0])),
        listing((0, [1.0]), (1, [None])),
        listing((0, [1.0]), (1, [1.0, 2.0])),
    ],
)
def test_a_failed_or_unsound_reply_is_asked_for_again_and_vectors_keep_their_texts_order(provider, first):
    replies = [listing((1, [0.2]), (0, [0.1])), first]
    provider(script=lambda _: replies.pop())
    Eval(sum_cases(1), agent=embedder(), checks=[anything]).run("run")
    assert [(row["output"], row["input_tokens"]) for row in rows("run")] == [("[[0.1], [0.2]]", 5)]


def test_the_budget_holds_embeddings(provider):
    server = provider()
    options = {"agent": embedder(), "checks": [anything], "prices": {SMALL: "1000,1000"}, "max_cost": 0.3}
    summary = Eval(sum_cases(100), **options).run("run").summary
    assert (summary["stopped"]["kind"], summary["complete"]) == ("budget", False)
    assert 0.1 < summary["spend"]["cost_usd"] <= 0.3
    assert not any("max_tokens" in request for request in server.requests)


def test_embeddings_go_live_in_a_batch_run(provider):
    server = provider()
    assert Eval(sum_cases(2), agent=embedder(), checks=[anything], batch=True).run("run").summary["complete"]
    assert (server.stats()["embeddings_ok"], server.stats()["batches"]) == (2, 0)


@pytest.mark.parametrize("name", ["mistral/mistral-embed", "voyage/voyage-3.5"])
def test_other_providers_embed_through_litellm(provider, monkeypatch, name):
    troubles = [Response(503)]
    server = provider(script=lambda _: troubles.pop() if troubles else None)
    monkeypatch.setenv("OWN_KEY", "key")
    model = {"model": name, "base_url": f"{server.url}/v1", "api_key_env": "OWN_KEY"}
    summary = Eval(sum_cases(1), agent=embedder(model), checks=[anything]).run("run").summary
    assert [len(vector) for vector in json.loads(rows("run")[0]["output"])] == [256, 256]
    assert summary["spend"]["cost_usd"] > 0


def test_a_bad_key_stops_the_run_and_no_texts_cost_nothing(provider):
    async def agent(question, ctx):
        assert await ctx.embed(SMALL, []) == []
        return str(await ctx.embed(SMALL, question))

    server = provider(script=lambda _: Response(401))
    summary = Eval(sum_cases(1), agent=agent, checks=[anything]).run("run").summary
    assert (summary["stopped"]["kind"], len(server.requests)) == ("bad_key", 1)
