"""Replies that lack their counts, or end for a reason that is no stop, give no wrong cost or verdict."""

import pytest

from evalmill import Eval, UsageError
from evalmill.standin import Response
from evalmill.standin.exchange import KEY
from support.driving import rows, sum_cases

GEMINI = "gemini/gemini-3-flash-preview"


@pytest.fixture
def provider(provider, monkeypatch):
    def start(**options):
        server = provider(**options)
        monkeypatch.setenv("GEMINI_API_BASE", f"{server.url}/v1beta")
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        return server

    return start


def gemini(reason="STOP", **counts):
    candidate = {"content": {"role": "model", "parts": [{"text": "8"}]}, "finishReason": reason}
    return {
        "candidates": [candidate],
        "usageMetadata": {"promptTokenCount": 9, "totalTokenCount": 9} | counts,
    }


def look(text: str):
    return text


def only_row(model):
    [row] = rows(Eval(sum_cases(1), model=model, check="number", retries=1, max_outage=1).run().path)
    return row


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (GEMINI, gemini()),
        (
            "openai/gpt-6-luna",
            {
                "choices": [{"message": {"role": "assistant", "content": "8"}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 9, "completion_tokens": 0},
            },
        ),
        (
            "anthropic/claude-sonnet-5",
            {"model": "m", "content": [{"type": "text", "text": "8"}], "stop_reason": "end_turn"},
        ),
    ],
)
def test_an_answer_whose_output_was_not_counted_is_scored_at_an_unknown_cost(provider, model, body):
    server = provider(script=lambda request: Response(body=body))
    row = only_row(model)
    assert (row["output"], row["status"] != "error", row["cost_usd"], len(server.requests)) == (
        "8",
        True,
        None,
        1,
    )


@pytest.mark.parametrize("reason", ["MISSING_THOUGHT_SIGNATURE", "MALFORMED_RESPONSE", "OTHER"])
def test_a_reply_that_the_provider_ended_is_not_scored(provider, reason):
    provider(script=lambda request: Response(body=gemini(reason, candidatesTokenCount=1)))
    row = only_row(GEMINI)
    assert (row["status"], reason in row["error_message"]) == ("error", True)


def test_a_lost_reply_to_a_long_prompt_counts_as_dearer_than_the_short_ones_before_it(provider):
    provider(script=lambda request: Response(cut=True) if len(request.prompt) > 1000 else None)
    cases = [*sum_cases(2), {"input": "x " * 20_000, "expected": "1"}]
    options = {
        "prices": {"openai/m": "10,10"},
        "max_tokens": 20,
        "concurrency": 1,
        "retries": 0,
        "max_outage": 1,
    }
    spend = Eval(cases, model="openai/m", check="number", max_cost=5, **options).run().summary["spend"]
    assert spend["assumed_usd"] / spend["lost_requests"] == pytest.approx(10_000 * 10e-6, rel=0.3)


def test_a_parameter_that_tools_rule_out_is_refused_before_the_run(provider):
    server = provider()
    with pytest.raises(UsageError, match="takes no seed"):
        Eval(sum_cases(1), model="openai/gpt-6-luna", tools=[look], params={"seed": 1}, check="number").run()
    assert not server.requests
