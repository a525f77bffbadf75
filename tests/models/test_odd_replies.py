"""A provider's reply with parts of the wrong type, size or depth."""

import json

import pytest

from evalmill import Eval
from evalmill.models.decoding import MAX_DEPTH
from evalmill.models.http import MAX_REPLY_BYTES
from evalmill.standin import Response
from support.driving import rows, sum_cases


def reply(message="", choice="", usage=""):
    counts = f'"prompt_tokens": 9, "completion_tokens": 2{usage}'
    return f'{{"choices": [{{"message": {{"content": "7"{message}}}{choice}}}], "usage": {{{counts}}}}}'


def nested(depth):
    return reply(message=f', "reasoning_details": {"[" * (depth - 4)}{"]" * (depth - 4)}')


def test_an_odd_reply_costs_at_most_its_own_task(provider, evalmill, tmp_path):
    cached = ', "prompt_tokens_details": {"cached_tokens": %s}'
    expected = {
        reply(choice=', "finish_reason": 0'): ("passed", 9),
        reply(choice=', "finish_reason": []'): ("passed", 9),
        reply(usage=cached % "1e30"): ("passed", None),
        reply(usage=cached % "1e999"): ("passed", None),
        nested(MAX_DEPTH): ("passed", 9),
        nested(MAX_DEPTH + 1): ("bad_reply", None),
        nested(1010): ("bad_reply", None),
        reply().ljust(MAX_REPLY_BYTES): ("passed", 9),
        reply().ljust(MAX_REPLY_BYTES + 1): ("reply_too_large", None),
    }
    bodies = [*expected]
    provider(script=lambda request: Response(body=bodies[int(request.prompt)]))
    cases = (json.dumps({"input": str(number), "expected": "7"}) for number in range(len(bodies)))
    (tmp_path / "cases.jsonl").write_text("\n".join(cases))

    evalmill(
        "run", "cases.jsonl", "--model", "openai/m", "--check", "exact", "--retries", "0", "--out", "run"
    )

    found = sorted(rows("run"), key=lambda row: row["input"])
    assert [(row["error_kind"] or row["status"], row["input_tokens"]) for row in found] == [
        *expected.values()
    ]


@pytest.mark.parametrize(("tokens", "output"), [(0, "The answer is 8."), (9, "[Error: upstream 503]")])
def test_a_gateways_failure_in_place_of_an_answer_is_retried_unless_a_model_wrote_it(
    provider, tokens, output
):
    choice = {"message": {"role": "assistant", "content": "[Error: upstream 503]"}, "finish_reason": "stop"}
    first = iter(
        [Response(body={"choices": [choice], "usage": {"prompt_tokens": 0, "completion_tokens": tokens}})]
    )
    provider(script=lambda request: next(first, None))
    [row] = rows(Eval(sum_cases(1), model="openai/agent", check="number").run().path)
    assert row["output"] == output
