"""The providers' own SDKs, with their validation on, read all that the strict stand-in sends."""

import json
import math

import anthropic
import openai
import pytest

from evalmill.standin import Response

GPT, CLAUDE = "gpt-6-luna", "claude-opus-5-5"
SUM = [{"role": "user", "content": "What is 2 + 3?"}]
ANSWER, ARGUMENTS = "The answer is 5.", {"q": "a long é 😀 query"}
FUNCTION = {"name": "find", "parameters": {"type": "object"}}


def calls_once(request):
    if len(request.body["messages"]) == 1:
        return {"content": "Looking.", "tool_calls": [{"name": "find", "arguments": ARGUMENTS}] * 2}
    return ANSWER


@pytest.fixture
def gpt(provider):
    def start(**options):
        server = provider(strict="openai", **options)
        return server, openai.OpenAI(max_retries=0, _strict_response_validation=True)

    return start


@pytest.fixture
def claude(provider):
    def start(**options):
        server = provider(strict="anthropic", **options)
        return server, anthropic.Anthropic(max_retries=0, _strict_response_validation=True)

    return start


def finished(stream, final):
    with stream as events:
        return getattr(events, final)()


@pytest.fixture(params=["whole", "streamed"])
def get(request):
    """Gets the final reply from an SDK's resource, in one piece or from its stream."""

    def get(resource, final, **params):
        if request.param == "whole":
            return resource.create(**params)
        return finished(resource.stream(**params), f"get_final_{final}")

    return get


def test_chat_with_tools_and_log_probabilities(gpt, get):
    _, client = gpt(script=calls_once)
    params = {"model": GPT, "reasoning_effort": "none", "logprobs": True, "top_logprobs": 3}
    [choice] = get(client.chat.completions, "completion", messages=SUM, **params).choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [ARGUMENTS] * 2
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content == "Looking."
    for each in choice.logprobs.content:
        assert len(each.top_logprobs) == 3
        assert 0.5 < math.exp(each.logprob) < sum(math.exp(other.logprob) for other in each.top_logprobs) < 1


@pytest.mark.parametrize("asks", [True, False])
def test_a_chat_stream_has_usage_only_when_asked(gpt, asks):
    _, client = gpt()
    options = {"include_usage": asks}
    chunks = [*client.chat.completions.create(model=GPT, messages=SUM, stream=True, stream_options=options)]
    assert [bool(chunk.usage) for chunk in chunks] == [False] * 6 + [True] * asks


def test_a_responses_tool_loop_with_reasoning(gpt, get):
    server, client = gpt(script=calls_once)
    params = {"model": GPT, "store": False, "reasoning": {"summary": "auto"}}
    first = get(client.responses, "response", input=SUM, **params)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert first.usage.output_tokens > first.usage.output_tokens_details.reasoning_tokens > 0
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "5"} for call in first.output[2:]
    ]
    back = [item.model_dump(exclude_none=True) for item in first.output]
    assert get(client.responses, "response", input=[*SUM, *back, *results], **params).output_text == ANSWER
    assert server.stats()["reasoning_dropped"] == 0
    with pytest.raises(openai.BadRequestError, match="required 'reasoning' item"):
        get(client.responses, "response", input=[*SUM, *back[1:], *results], **params)
    bare = [{name: value for name, value in call.items() if name != "id"} for call in back[2:]]
    get(client.responses, "response", input=[*SUM, *bare, *results], **params)
    assert server.stats()["reasoning_dropped"] == 1


@pytest.mark.parametrize("message", [{"refusal": "I will not."}, {"content": "word " * 50}])
def test_responses_that_refuse_or_run_out(gpt, message):
    _, client = gpt(script=lambda _: message)
    params = {
        "max_output_tokens": 16,
        "reasoning": {"effort": "none"},
        "include": ["message.output_text.logprobs"],
    }
    *_, last = client.responses.create(model=GPT, input="Hi", stream=True, **params)
    assert last.type == ("response.completed" if "refusal" in message else "response.incomplete")
    assert last.response.usage.output_tokens <= 16


def test_embeddings_are_close_for_similar_texts_in_both_encodings(gpt):
    _, client = gpt()
    texts = ["The cat sat on the mat.", "A cat sits on the mat", "Quarterly revenue grew."]
    params = {"model": "text-embedding-3-small", "input": texts, "dimensions": 64}
    cat, similar, other = (
        row.embedding for row in client.embeddings.create(**params, encoding_format="float").data
    )
    # The SDK asks for base64 unless told, and its validation knows only floats.
    with openai.OpenAI() as lenient:
        assert lenient.embeddings.create(**params).data[0].embedding == cat
    assert (len(cat), math.hypot(*cat)) == (64, pytest.approx(1))
    assert math.dist(cat, similar) < 1 < math.dist(cat, other)


def test_a_messages_tool_loop_with_thinking(claude, get):
    server, client = claude(script=calls_once)
    params = {"model": CLAUDE, "max_tokens": 500}
    first = get(client.messages, "message", messages=SUM, **params)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert first.content[2].input == ARGUMENTS
    assert first.usage.output_tokens == server.stats()["output_tokens"]
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "5"} for block in first.content[2:]
    ]
    messages = [*SUM, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert get(client.messages, "message", messages=messages, **params).content[1].text == ANSWER
    assert server.stats()["reasoning_dropped"] == 0
    first.content[0].thinking += "!"
    with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
        get(client.messages, "message", messages=messages, **params)


def test_an_error_midway_reaches_each_sdk(gpt, claude):
    _, client = gpt(script=lambda _: Response(error="It broke."))
    with pytest.raises(openai.APIError, match="It broke"):
        [*client.chat.completions.create(model=GPT, messages=SUM, stream=True)]
    *_, last = client.responses.create(model=GPT, input=SUM, stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")
    _, client = claude(script=lambda _: Response(error="It broke."))
    with pytest.raises(anthropic.APIError, match="It broke"):
        [*client.messages.create(model=CLAUDE, max_tokens=99, messages=SUM, stream=True)]


@pytest.mark.parametrize("options", [{"credit": 0}, {"slots": 0}, {"script": lambda _: Response(529)}])
def test_errors_have_each_providers_form(gpt, claude, options):
    with pytest.raises(openai.APIStatusError) as refusal:
        gpt(**options)[1].responses.create(model=GPT, input=SUM)
    openai.types.ErrorObject.model_validate(refusal.value.body)
    with pytest.raises(anthropic.APIStatusError) as refusal:
        claude(**options)[1].messages.create(model=CLAUDE, max_tokens=99, messages=SUM)
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)


def test_anthropics_output_quota_counts_what_was_written_and_not_the_cap(claude):
    _, client = claude(otpm=40, burst=60)
    params = {"model": CLAUDE, "max_tokens": 20_000, "messages": SUM}
    for _ in range(3):
        reply = client.messages.with_raw_response.create(**params)
    assert reply.headers["anthropic-ratelimit-output-tokens-limit"] == "40"
    with pytest.raises(anthropic.RateLimitError):
        client.messages.create(**params)


def test_a_model_can_be_looked_up_for_free(gpt):
    server, client = gpt(script=lambda _: pytest.fail("The script saw it."))
    assert client.models.retrieve(GPT).id == GPT
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-5-mini")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.retrieve(GPT)
    assert server.stats()["requests"] == server.stats()["refused"] == 0
