"""The stand-in's batch endpoints, with the providers' own SDKs as strict clients."""

import json

import pytest

from evalmill.standin import Response
from support.batching import FOREVER
from support.driving import wait_until


def refuse_two(request):
    return Response(400) if request.prompt == "What is 2 + 1?" else None


def body(number):
    messages = [{"role": "user", "content": f"What is {number} + 1?"}]
    return {"model": "any", "max_tokens": 50, "messages": messages}


@pytest.fixture
def openai_client():
    import openai

    return lambda: openai.OpenAI(max_retries=0, _strict_response_validation=True)


@pytest.fixture
def anthropic_client():
    import anthropic

    return lambda: anthropic.Anthropic(max_retries=0, _strict_response_validation=True)


def submit(client, names):
    lines = (
        {"custom_id": f"n{name}", "method": "POST", "url": "/v1/chat/completions", "body": body(name)}
        for name in names
    )
    content = "".join(json.dumps(line) + "\n" for line in lines).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    assert file.bytes == len(content)
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", metadata={"a": "b"}
    )


def lines_of(client, file_id):
    return {line["custom_id"]: line for line in map(json.loads, client.files.content(file_id).iter_lines())}


def test_openai_sdk_reads_answers_and_errors_from_their_files(provider, openai_client):
    from openai.types.chat import ChatCompletion

    provider(script=refuse_two)
    with openai_client() as client:
        batch_id = submit(client, range(1, 10)).id
        wait_until(lambda: client.batches.retrieve(batch_id).status == "completed")
        batch = client.batches.retrieve(batch_id)
        assert (batch.request_counts.completed, batch.request_counts.failed, batch.metadata) == (
            8,
            1,
            {"a": "b"},
        )
        answers = lines_of(client, batch.output_file_id)
        assert [*answers] != sorted(answers)
        completion = ChatCompletion.model_validate(answers["n3"]["response"]["body"])
        assert completion.choices[0].message.content == "The answer is 4."
        assert lines_of(client, batch.error_file_id)["n2"]["response"]["status_code"] == 400


def test_openai_sdk_sees_expiry_and_a_refused_file(provider, openai_client):
    provider(batch_finishes=3)
    with openai_client() as client:
        batch_id = submit(client, range(5)).id
        wait_until(lambda: client.batches.retrieve(batch_id).status == "expired")
        unfinished = lines_of(client, client.batches.retrieve(batch_id).error_file_id)
        assert [line["error"]["code"] for line in unfinished.values()] == ["batch_expired"] * 2
        refused = submit(client, [1, 1])
        assert (refused.status, refused.errors.data[0].code) == ("failed", "duplicate_custom_id")


def test_openai_sdk_lists_and_cancels(provider, openai_client):
    provider(batch_latency=FOREVER)
    with openai_client() as client:
        ids = [submit(client, [number]).id for number in range(5)]
        assert [batch.id for batch in client.batches.list(limit=2)] == ids[::-1]
        assert client.batches.cancel(ids[0]).status == "cancelling"
        wait_until(lambda: client.batches.retrieve(ids[0]).status == "cancelled")


def requests(numbers):
    return [{"custom_id": f"n{number}", "params": body(number)} for number in numbers]


def test_anthropic_sdk_reads_every_kind_of_result(provider, anthropic_client):
    provider(script=refuse_two, batch_finishes=4)
    with anthropic_client() as client:
        batches = client.messages.batches
        whole, cut = (batches.create(requests=requests(part)).id for part in (range(1, 5), range(10, 16)))
        wait_until(lambda: all(batches.retrieve(one).processing_status == "ended" for one in (whole, cut)))
        results = {entry.custom_id: entry.result for entry in batches.results(whole)}
        assert results["n3"].message.content[0].text == "The answer is 4."
        assert results["n2"].error.error.type == "invalid_request_error"
        assert (
            sorted(entry.result.type for entry in batches.results(cut)) == ["expired"] * 2 + ["succeeded"] * 4
        )
        assert batches.retrieve(cut).request_counts.expired == 2


def test_anthropic_sdk_lists_cancels_and_is_refused_a_bad_id(provider, anthropic_client):
    import anthropic

    provider(batch_latency=FOREVER)
    with anthropic_client() as client:
        batches = client.messages.batches
        ids = [batches.create(requests=requests([number])).id for number in range(5)]
        assert [batch.id for batch in batches.list(limit=2)] == ids[::-1]
        assert batches.cancel(ids[0]).processing_status == "canceling"
        wait_until(lambda: batches.retrieve(ids[0]).processing_status == "ended")
        assert [entry.result.type for entry in batches.results(ids[0])] == ["canceled"]
        with pytest.raises(anthropic.BadRequestError):
            batches.create(requests=[{"custom_id": "a/b", "params": body(1)}])
