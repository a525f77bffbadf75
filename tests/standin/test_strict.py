"""What each strict provider refuses, and how else it differs."""

import json
import urllib.error
import urllib.request

import pytest

from evalmill.standin import StandIn
from evalmill.standin.exchange import KEY

USER = {"role": "user", "content": "What is 2 + 3?"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "5"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
USED = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "5"}]}
ASKED = {"role": "user", "parts": [{"text": "What is 2 + 3?"}]}
CALLED = {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]}
ANSWERED = {"role": "user", "parts": [{"function_response": {"name": "f", "response": {"content": "5"}}}]}
MARKED = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
THINKS = {"type": "enabled", "budget_tokens": 1024}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "s", "strict": True, "schema": {"properties": {"a": {}}}},
}
USUAL = {
    "openai": ("/chat/completions", {"model": "gpt-6-luna", "messages": [USER]}),
    "responses": ("/responses", {"model": "gpt-6-luna", "input": [USER]}),
    "anthropic": ("/messages", {"model": "claude-haiku-4-5", "messages": [USER], "max_tokens": 2000}),
    "gemini": ("/models/gemini-3.8-flash:generateContent", {"contents": [ASKED]}),
    "vllm": ("/chat/completions", {"model": "qwen", "messages": [USER]}),
    "ollama": ("/chat/completions", {"model": "qwen", "messages": [USER]}),
    "openrouter": ("/chat/completions", {"model": "a/b", "messages": [USER]}),
    "deepseek": ("/chat/completions", {"model": "deepseek-flash", "messages": [USER]}),
    "groq": ("/chat/completions", {"model": "openai/gpt-oss-20b", "messages": [USER]}),
}


@pytest.fixture
def ask(provider):
    """Sends a provider's usual request with these changes, and gives the status and the body."""

    def ask(name, changes=None, key=KEY, **options):
        ask.server = provider(strict=name.replace("responses", "openai"), **options)
        path, usual = USUAL[name]
        body = {field: value for field, value in (usual | (changes or {})).items() if value is not None}
        headers = {"anthropic-version": "2023-06-01", "authorization": f"Bearer {key}"}
        request = urllib.request.Request(ask.server.url + path, json.dumps(body).encode(), headers)
        try:
            reply = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply)

    return ask


@pytest.mark.parametrize(
    ("name", "changes", "status", "says"),
    [
        ("openai", {"model": "gpt-5-mini"}, 404, "deprecated"),
        ("openai", {"model": "gpt-6-lunar"}, 404, "does not exist"),
        ("openai", {"model": "gpt-5.5-pro"}, 404, "v1/responses"),
        ("openai", {"tools": TOOLS}, 400, "Function tools"),
        ("openai", {"tools": TOOLS, "model": "gpt-5.4", "reasoning_effort": "low"}, 400, "Function tools"),
        ("openai", {"temperature": 0}, 400, "'temperature' does not support 0"),
        ("openai", {"logprobs": True}, 400, "'logprobs'"),
        ("openai", {"max_tokens": 9}, 400, "max_completion_tokens"),
        ("openai", {"model": "gpt-6.2-sol", "reasoning_effort": "none"}, 400, "'none'"),
        ("openai", {"temprature": 1}, 400, "'temprature'"),
        ("openai", {"stream_options": {"include_usage": True}}, 400, "stream_options"),
        ("openai", {"response_format": SCHEMA}, 400, "additionalProperties"),
        ("openai", {"model": "gpt-5.4", "prompt_cache_options": {"mode": "explicit"}}, 400, "prompt_cache"),
        ("openai", {"messages": [USER, RESULT]}, 400, "role 'tool'"),
        ("openai", {"messages": [USER, CALL, USER]}, 400, "response messages: c"),
        ("responses", {"temperature": 0}, 400, "'temperature'"),
        ("responses", {"seed": 1}, 400, "'seed'"),
        ("responses", {"tools": TOOLS}, 400, "tools.function"),
        ("responses", {"max_output_tokens": 1}, 400, ">= 16"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
            400,
            "'text'",
        ),
        (
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            400,
            "No tool",
        ),
        ("responses", {"input": [USER, {"type": "reasoning", "id": "rs_1"}]}, 400, "following item"),
        ("anthropic", {"model": "claude-sonnet-4-5"}, 404, "model: "),
        ("anthropic", {"max_tokens": None}, 400, "Field required"),
        ("anthropic", {"max_tokens": 64_001}, 400, "64000"),
        ("anthropic", {"seed": 1}, 400, "seed: Extra"),
        ("anthropic", {"model": "claude-opus-5-5", "temperature": 0}, 400, "`temperature`"),
        ("anthropic", {"model": "claude-opus-5-5", "tool_choice": {"type": "any"}}, 400, "tool_choice"),
        ("anthropic", {"system": [MARKED] * 4, "cache_control": {"type": "ephemeral"}}, 400, "Found 5"),
        ("anthropic", {"system": [MARKED], "cache_control": {"type": "ephemeral", "ttl": "1h"}}, 400, "ttl"),
        ("anthropic", {"messages": [USER, USED]}, 400, "unexpected `tool_use_id`"),
        ("anthropic", {"messages": [USER, USE, USER]}, 400, "without `tool_result`"),
        ("anthropic", {"messages": [USER, USE, USED], "thinking": THINKS}, 400, "thinking block"),
        ("anthropic", {"system": "word" * 200_001}, 400, "too long"),
        ("gemini", {"contents": [ASKED, CALLED, ANSWERED]}, 400, "thought_signature"),
        ("gemini", {"contents": [ASKED, ANSWERED]}, 400, "function response parts"),
        ("gemini", {"temperature": 0}, 400, "Unknown name"),
        ("vllm", {"max_tokens": 32_768}, 400, "maximum context length"),
        ("deepseek", {"response_format": SCHEMA}, 400, "unavailable"),
        ("deepseek", {"messages": [USER, CALL, RESULT]}, 400, "reasoning_content"),
        ("groq", {"messages": [USER | {"reasoning_content": "a"}]}, 400, "unsupported"),
    ],
)
def test_it_refuses(ask, name, changes, status, says):
    got, body = ask(name, changes)
    assert (got, ask.server.stats()["refused"], ask.server.stats()["usd"]) == (status, 1, 0)
    assert says in body["error"]["message"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in USUAL),
        (
            "openai",
            {"tools": TOOLS, "reasoning_effort": "none", "temperature": 0, "messages": [USER, CALL, RESULT]},
        ),
        ("openai", {"tools": TOOLS, "model": "gpt-5.4", "temperature": 0}),
        ("anthropic", {"messages": [USER, USE, USED], "temperature": 0, "system": [MARKED] * 4}),
        (
            "anthropic",
            {"messages": [USER, USE, USED, USER], "thinking": THINKS, "model": "claude-sonnet-4-6"},
        ),
        ("gemini", {"contents": [ASKED, CALLED, ANSWERED, ASKED]}),
        ("vllm", {"messages": [USER, CALL | {"reasoning": "Hm."}, RESULT]}),
    ],
)
def test_it_accepts(ask, name, changes):
    status, body = ask(name, changes)
    assert (status, ask.server.stats()["reasoning_dropped"]) == (200, 0), body


@pytest.mark.parametrize(
    ("name", "key", "options", "status", "holds"),
    [
        ("openai", "", {}, 401, "provide an API key"),
        ("openai", "other", {}, 401, "invalid_api_key"),
        ("anthropic", "other", {}, 401, "authentication_error"),
        ("gemini", "other", {}, 400, "API_KEY_INVALID"),
        ("vllm", "", {}, 200, '"reasoning": '),
        ("gemini", KEY, {"credit": 0}, 429, "PerDay"),
        ("gemini", KEY, {"credit": 0}, 429, '"retryDelay": "1s"'),
        ("openrouter", KEY, {"slots": 0}, 402, "in_flight_budget_exhausted"),
        ("openrouter", KEY, {}, 200, '"cost": '),
        ("groq", KEY, {"slots": 0}, 498, "capacity_exceeded"),
    ],
)
def test_keys_limits_and_fields_are_the_providers_own(ask, name, key, options, status, holds):
    got, body = ask(name, key=key, **options)
    assert (got, holds in json.dumps(body)) == (status, True)


def test_a_malformed_call_is_reported_as_gemini_and_groq_do(ask):
    def script(request):
        return {"tool_calls": [{"name": "f", "arguments": "{oops"}]}

    assert ask("gemini", script=script)[1]["candidates"][0]["finishReason"] == "MALFORMED_FUNCTION_CALL"
    status, body = ask("groq", {"tools": TOOLS}, script=script)
    assert (status, body["error"]["code"]) == (400, "tool_use_failed")


def test_ollama_cuts_the_start_of_a_long_prompt_and_says_nothing(ask):
    status, body = ask("ollama", {"messages": [USER, {"role": "user", "content": "word " * 9000}]})
    assert (status, body["usage"]["prompt_tokens"]) == (200, 4096)


def test_reasoning_that_does_not_come_back_is_counted_where_it_is_not_refused(ask):
    status, _ = ask("vllm", {"messages": [USER, CALL, RESULT]})
    assert (status, ask.server.stats()["reasoning_dropped"]) == (200, 1)


def test_an_unknown_provider_is_told_the_known_ones():
    with pytest.raises(ValueError, match="openai, anthropic"):
        StandIn(strict="opnai")
