"""The stand-in as the providers' own SDKs read it."""

import json

import anthropic
import openai
import pytest

from evalmill.standin import Response

SUM = [{"role": "user", "content": "What is 2 + 3?"}]
VERDICT = {
    "type": "object",
    "properties": {"reasoning": {"type": "string"}, "score": {"type": "number", "maximum": 1}},
}
CALLS = {
    "content": "Looking.",
    "tool_calls": [
        {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"q": "é"}'}},
        {"name": "clock", "arguments": {"zone": "UTC"}},
    ],
}


def chat(messages=SUM, **params):
    with openai.OpenAI(max_retries=0) as client:
        return client.chat.completions.create(model="m", messages=messages, **params)


def message(messages=SUM, **params):
    with anthropic.Anthropic(max_retries=0) as client:
        return client.messages.create(model="m", max_tokens=50, messages=messages, **params)


def test_both_formats_answer_a_sum(provider):
    provider()
    ours, theirs = chat(), message()
    openai.types.chat.ChatCompletion.model_validate(ours.to_dict())
    anthropic.types.Message.model_validate(theirs.to_dict())
    assert ours.choices[0].message.content == theirs.content[0].text == "The answer is 5."
    assert (ours.choices[0].finish_reason, theirs.stop_reason) == ("stop", "end_turn")
    assert ours.usage.prompt_tokens == theirs.usage.input_tokens == 7
    assert ours.usage.total_tokens == 7 + theirs.usage.output_tokens


def test_scripted_tool_calls_are_rendered_in_both_formats(provider):
    provider(script=lambda request: CALLS)
    wanted = [("find", {"q": "é"}), ("clock", {"zone": "UTC"})]
    [choice], theirs = chat().choices, message()
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == wanted
    assert [(block.name, block.input) for block in theirs.content[1:]] == wanted
    assert calls[0].id == theirs.content[1].id == "a" != calls[1].id
    assert (choice.finish_reason, theirs.stop_reason) == ("tool_calls", "tool_use")


def test_streams_carry_the_same_reply(provider):
    provider(script=lambda request: CALLS)
    with openai.OpenAI() as client, client.chat.completions.stream(model="m", messages=SUM) as stream:
        ours = stream.get_final_completion().choices[0].message
    with (
        anthropic.Anthropic() as client,
        client.messages.stream(model="m", max_tokens=9, messages=SUM) as stream,
    ):
        theirs = stream.get_final_message()
    assert ours.content == theirs.content[0].text == "Looking."
    assert json.loads(ours.tool_calls[1].function.arguments) == theirs.content[2].input == {"zone": "UTC"}
    assert theirs.stop_reason == "tool_use"


def test_finish_reason_and_usage_are_translated(provider):
    usage = {"prompt_tokens": 100, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 60}}
    provider(script=lambda request: {"content": "Cut o", "finish_reason": "length", "usage": usage})
    ours, theirs = chat(), message()
    assert (ours.choices[0].finish_reason, ours.usage.total_tokens) == ("length", 109)
    assert ours.usage.prompt_tokens_details.cached_tokens == theirs.usage.cache_read_input_tokens == 60
    assert (theirs.stop_reason, theirs.usage.input_tokens, theirs.usage.output_tokens) == (
        "max_tokens",
        40,
        9,
    )


def test_errors_are_ones_that_the_sdks_know(provider):
    provider(credit=0)
    with pytest.raises(openai.RateLimitError) as refusal:
        chat()
    assert refusal.value.code == "insufficient_quota"
    provider(script=lambda request: Response(401))
    with pytest.raises(anthropic.AuthenticationError):
        message()


def test_any_model_gives_a_verdict_when_asked_for_one(provider):
    server = provider()
    ask = 'Reply as {"reasoning": "...", "score": 0 to 1}.'
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
    tool = {
        "tools": [{"name": "grade", "input_schema": VERDICT}],
        "tool_choice": {"type": "tool", "name": "grade"},
    }
    verdicts = [
        json.loads(chat(response_format=schema).choices[0].message.content),
        json.loads(chat([{"role": "system", "content": ask}, *SUM]).choices[0].message.content),
        json.loads(message(system=ask).content[0].text),
        json.loads(
            message(output_config={"format": {"type": "json_schema", "schema": VERDICT}}).content[0].text
        ),
        message(**tool).content[0].input,
    ]
    assert all(verdict["score"] == 1 and "stand-in" in verdict["reasoning"] for verdict in verdicts)
    assert (server.stats()["judge_ok"], server.stats()["agent_ok"]) == (5, 0)


def test_an_agent_with_tools_is_not_taken_for_a_judge(provider):
    provider()
    reply = chat(tools=[{"type": "function", "function": {"name": "grade", "parameters": VERDICT}}])
    assert reply.choices[0].message.content == "The answer is 5."
