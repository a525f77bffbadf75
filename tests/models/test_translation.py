"""Anthropic and Gemini are sent what `litellm.acompletion` sends, and their replies are read as it reads them."""

import copy
import json
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalmill.config.limits import LimitSettings
from evalmill.errors import Fault, Rejected, UsageError
from evalmill.models import Models
from evalmill.models.anthropic import AnthropicTranslation
from evalmill.models.gemini import GeminiTranslation
from evalmill.models.litellm_library import as_completion, load_litellm
from evalmill.models.replies import FIRST_TOKEN_S
from support.recording import recording, sse

pytestmark = pytest.mark.anyio

CLAUDE, GEMINI = "anthropic/claude-haiku-4-5", "gemini/gemini-3.1-pro-preview"
MODELS = [CLAUDE, "anthropic/claude-opus-5-5", "anthropic/unlisted", GEMINI, "gemini/unlisted"]
KEY = "sk-test-0123456789"
MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("add", "x.y/z")]
PIXEL = "data:image/png;base64,iVBORw0KGgo="


def user(content='Say "é"\n'):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


LOOP = [
    user(),
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm.",
        "thinking_blocks": [
            {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
            {"type": "redacted_thinking", "data": "c2VjcmV0"},
        ],
        "tool_calls": [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}}
            for id_, name in [("call_1__thought__c2ln", "add"), ("call:2", "x.y/z")]
        ],
    },
    {"role": "tool", "tool_call_id": "call_1__thought__c2ln", "content": "2"},
    {"role": "tool", "tool_call_id": "call:2", "content": "", **MARK},
]
REQUESTS = [
    {"messages": [user()]},
    {"messages": [user(" ")], "max_tokens": 9, "temperature": 1, "stop": ["a", "b"]},
    {"messages": [user()], "max_completion_tokens": 9, "top_p": 0.5, "top_k": 3, "user": "me", "n": 1},
    {"messages": [user()], "seed": 1, "logprobs": True, "top_logprobs": 2},
    {"messages": [{"role": "system", "content": "Be brief."}, user("a"), user("b")], "service_tier": "auto"},
    {"messages": [{"role": "developer", "content": "Be brief."}, user()], "service_tier": "flex"},
    {"messages": [user(), {"role": "assistant", "content": "A"}, {"role": "system", "content": "B"}, user()]},
    {"messages": [user(), {"role": "assistant", "content": "It is ", "prefix": True}]},
    {"messages": [{"role": "system", "content": [text("Rules.", **MARK)]}, user() | MARK]},
    {"messages": [user([text("Long.", cache_control={"type": "ephemeral", "ttl": "1h"}), text("So?")])]},
    {"messages": [user()], **MARK},
    {"messages": [user([text("See:"), {"type": "image_url", "image_url": {"url": PIXEL}}])]},
    {"messages": [user([{"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0="}}])]},
    {"messages": [user()], "tools": [TOOLS[0], TOOLS[1] | MARK], "parallel_tool_calls": False},
    {
        "messages": [user()],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "x.y/z"}},
    },
    {"messages": [user()], "tools": TOOLS, "tool_choice": {"type": "auto"}},
    {"messages": LOOP, "tools": TOOLS, "reasoning_effort": "low"},
    {"messages": [*LOOP, user()], "tools": TOOLS, "thinking": {"type": "enabled", "budgetTokens": 2000}},
    {"messages": LOOP},
    {"messages": [user()], "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
    {"messages": [user()], "reasoning_effort": "none", "speed": "fast"},
    {"messages": [user()], "response_format": {"type": "json_object"}},
    {
        "messages": [user()],
        "response_format": {"type": "json_schema", "json_schema": {"name": "v", "schema": SCHEMA}},
    },
    {"messages": [user()], "extra_headers": {"x-team": "evals"}, "extra_body": {"odd": 1}},
]
CLAUDES_USAGE = {
    "input_tokens": 5,
    "output_tokens": 16,
    "cache_read_input_tokens": 100,
    "cache_creation_input_tokens": 30,
    "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20},
    "output_tokens_details": {"thinking_tokens": 7},
    "service_tier": "priority",
}
GEMINIS_USAGE = {
    "promptTokenCount": 135,
    "cachedContentTokenCount": 100,
    "candidatesTokenCount": 9,
    "thoughtsTokenCount": 7,
    "totalTokenCount": 151,
}


def claudes_reply(tool=None, reason=None):
    content = [{"type": "thinking", "thinking": "Hm, hm.", "signature": "c2ln"}, text("It is 3.")]
    if tool:
        content.append({"type": "tool_use", "id": "toolu_1", "name": tool, "input": {"a": 2**70}})
    reason = reason or ("tool_use" if tool else "end_turn")
    return {"id": "m", "model": "served", "content": content, "stop_reason": reason, "usage": CLAUDES_USAGE}


def claudes_events(reply):
    usage = reply["usage"] | {"output_tokens": 1}
    yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None, "usage": usage}}
    for index, block in enumerate(reply["content"]):
        kind = block["type"]
        field, name = ("partial_json", "input_json") if kind == "tool_use" else (kind, kind)
        whole = block.get(field) or json.dumps(block["input"])
        blank = {"input": {}} if kind == "tool_use" else dict.fromkeys(block.keys() - {"type"}, "")
        deltas = [{"type": f"{name}_delta", field: piece} for piece in ("", whole[:3], whole[3:])]
        if kind == "thinking":
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": block | blank}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield from ({"type": "content_block_stop", "index": index}, {"type": "ping"})
    totals = {"output_tokens": 16, "input_tokens": None}
    yield {"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}, "usage": totals}
    yield {"type": "message_stop"}


def geminis_reply(tool=None, reason="STOP"):
    parts = [{"text": "Hm, hm.", "thought": True}, {"text": "It is 3.", "thoughtSignature": "c2ln"}]
    if tool:
        parts.append(
            {"functionCall": {"id": "c1", "name": tool, "args": {"a": 1}}, "thoughtSignature": "eA=="}
        )
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": reason}
    return {"candidates": [candidate], "usageMetadata": GEMINIS_USAGE, "modelVersion": "served"}


def geminis_events(reply):
    [candidate] = reply["candidates"]
    pieces = []
    for part in candidate["content"]["parts"]:
        if words := part.get("text"):
            unsigned = {name: part[name] for name in part.keys() - {"thoughtSignature"}}
            pieces += [unsigned | {"text": words[:3]}, unsigned | {"text": words[3:]}]
        pieces.append(part | {"text": ""} if words else part)
    for piece in pieces:
        yield {"candidates": [{"content": {"parts": [piece]}}], "usageMetadata": {"promptTokenCount": 135}}
    yield reply | {"candidates": [candidate | {"content": {"parts": [{"text": ""}]}}]}


def reply_to(seen):
    """A whole reply, and its events. It calls the last tool on offer."""
    tools = json.loads(seen.body).get("tools") or [{}]
    if "enerateContent" in seen.path:
        reply = geminis_reply(tools[-1].get("function_declarations", [{}])[-1].get("name"))
        return reply, [*geminis_events(reply)]
    reply = claudes_reply(tools[-1].get("name"))
    return reply, [*claudes_events(reply)]


def answer(seen):
    reply, events = reply_to(seen)
    return sse(events) if seen.wants_stream else reply


@pytest.fixture
def serve(monkeypatch):
    with ExitStack() as stack:

        def start(*answers):
            """The answers in turn, and then the usual one."""
            waiting = [*answers]
            url, seen = stack.enter_context(
                recording(lambda one: (waiting.pop(0) if waiting else answer)(one))
            )
            monkeypatch.setenv("NO_PROXY", "127.0.0.1")
            for prefix in ("ANTHROPIC", "GEMINI"):
                monkeypatch.setenv(f"{prefix}_API_BASE", url)
                monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
            return seen

        yield start


async def ask(name, retries=2, **params):
    async with Models(LimitSettings(retries=retries)) as models:
        return await models.get(name).call({"messages": [user()], **params}, "agent")


def unstreamed(seen):
    """The request, but for the wish for a stream and the HTTP client's own headers."""
    ours = {"host", "user-agent", "accept-encoding", "connection", "content-length"}
    headers = {"accept": "*/*"} | {name: seen.headers[name] for name in seen.headers.keys() - ours}
    headers["anthropic-beta"] = sorted(headers.get("anthropic-beta", "").split(","))
    path = seen.path.replace(":streamGenerateContent?alt=sse", ":generateContent")
    return path, headers, seen.body.replace(b',"stream":true', b"")


@pytest.mark.parametrize("name", MODELS)
async def test_the_bytes_headers_and_completion_are_those_of_acompletion(serve, name):
    seen, litellm, compared = serve(), load_litellm(), 0
    async with Models(LimitSettings()) as models:
        transport = models.get(name).transport
        for request in REQUESTS:
            await transport.open()  # Anew, since quick replies turn streams off.
            try:
                response = await litellm.acompletion(name, **copy.deepcopy(request), max_retries=0)
            except litellm.BadRequestError:
                with pytest.raises(Rejected):
                    await transport.send(transport.pack(request))
                continue
            theirs = seen[-1]
            for _ in range(2):  # The second may come from a template.
                completion, _ = await transport.send(transport.pack(request))
                assert unstreamed(seen[-1]) == unstreamed(theirs)
                assert completion.pop(FIRST_TOKEN_S) > 0
                assert completion == as_completion(response, reply_to(theirs)[0])
            compared += 1
    await litellm.close_litellm_async_clients()
    assert compared > len(REQUESTS) * 2 / 3


@settings(max_examples=60)
@given(
    st.text() | st.sampled_from(["\u200b", " a ", "<think>a</think>", "https://x.test/a.png", PIXEL, "\\1"])
)
async def test_a_template_gives_what_translating_the_text_itself_does(words):
    for translation in (
        AnthropicTranslation("claude-haiku-4-5", KEY, "http://x"),
        GeminiTranslation("g", KEY, ""),
    ):
        request = {"messages": [{"role": "system", "content": "Be brief."}, user(words)]}
        in_full = await translation._translate(*translation._mapped(copy.deepcopy(request)))
        assert await translation.request(request) == in_full


@pytest.mark.parametrize("name", [CLAUDE, GEMINI])
async def test_what_prices_depend_on_is_kept(serve, name):
    serve()
    async with Models(LimitSettings()) as models:
        model = models.get(name)
        usage = (await model.call({"messages": [user()]}, "agent")).usage
        completion, _ = await model.send(model.transport.pack({"messages": [user()]}))
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens) == (
        135,
        16,
        100,
        7,
    )
    if name == GEMINI:
        assert completion["service_tier"] == "flex"
    else:
        writes = completion["usage"]["prompt_tokens_details"]["cache_creation_token_details"]
        assert (writes["ephemeral_1h_input_tokens"], completion["usage"]["service_tier"]) == (20, "priority")


@pytest.mark.parametrize("name", [CLAUDE, GEMINI])
async def test_a_stream_that_is_cut_anywhere_is_no_answer(serve, name):
    seen = serve()
    await ask(name, tools=TOOLS)
    whole = sse(reply_to(seen[0])[1])
    last = whole.rindex(b"data: ", 0, whole.index(b'"message_delta"' if name == CLAUDE else b"finishReason"))
    cuts = [*range(0, last, 41), last, last + 60]
    serve(*(lambda _, cut=cut: whole[:cut] for cut in cuts))
    async with Models(LimitSettings()) as models:
        transport = models.get(name).transport
        await transport.open()
        for _ in cuts:
            with pytest.raises(Fault):
                await transport.send(transport.pack({"messages": [user()]}))


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
UNAVAILABLE = {"error": {"code": 503, "status": "UNAVAILABLE", "message": "Overloaded"}}


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (CLAUDE, lambda events: [OVERLOADED]),
        (CLAUDE, lambda events: [*events[:3], OVERLOADED]),
        (CLAUDE, lambda events: events[:4] + events),
        (CLAUDE, lambda events: events[1:]),
        (CLAUDE, lambda events: events[:-5] + events[-4:]),
        (CLAUDE, lambda events: events[:-4] + events[-2:]),
        (CLAUDE, lambda events: events[:-2] + events[-1:]),
        (GEMINI, lambda events: [UNAVAILABLE]),
        (GEMINI, lambda events: [*events[:3], UNAVAILABLE]),
    ],
)
async def test_a_stream_that_holds_an_error_or_lacks_a_piece_is_asked_again(serve, name, spoil):
    serve(lambda seen: sse(spoil(reply_to(seen)[1])))
    reply = await ask(name, tools=TOOLS)
    assert (reply.text, reply.finish_reason, reply.attempts) == ("It is 3.", "tool_calls", 2)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        *((name, lambda seen: reply_to(seen)[0]) for name in (CLAUDE, GEMINI)),
        *(
            (name, lambda _: (400, {"error": {"message": "stream is not supported"}}))
            for name in (CLAUDE, GEMINI)
        ),
        (GEMINI, lambda seen: reply_to(seen)[1]),
    ],
)
async def test_a_server_that_ignores_or_refuses_streams_still_answers(serve, name, first):
    serve(first)
    reply = await ask(name)
    assert (reply.text, reply.usage.output_tokens, reply.attempts) == ("It is 3.", 16, 1)


@pytest.mark.parametrize("tool", ["add", "json_tool_call"])
async def test_a_tool_call_or_verdict_that_the_cap_cuts_is_a_length(serve, tool):
    events = [*claudes_events(claudes_reply(tool, "max_tokens"))]
    serve(lambda _: sse(events[:-5] + events[-2:]))
    reply = await ask("anthropic/unlisted", response_format=REQUESTS[-2]["response_format"])
    assert (reply.finish_reason, reply.attempts) == ("length", 1)


@pytest.mark.parametrize("params", [{}, {"extra_headers": {"x-team": "evals"}}])
async def test_geminis_reasons_reach_the_reader(serve, params):
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 3}}
    malformed = {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}], "usageMetadata": GEMINIS_USAGE}
    serve(lambda _: sse([blocked]), lambda _: sse([malformed]))
    async with Models(LimitSettings()) as models:
        model, request = models.get(GEMINI), {"messages": [user()], **params}
        assert (await model.call(request, "agent")).finish_reason == "content_filter"
        completion, _ = await model.send(model.transport.pack(request))
    assert completion["choices"][0]["native_finish_reason"] == "MALFORMED_FUNCTION_CALL"


async def test_a_reply_that_gemini_gives_in_two_calls_is_one(serve):
    first = geminis_reply(reason="CONTINUATION")
    first["candidates"][0]["continuationToken"] = "more"
    seen = serve(lambda _: sse(geminis_events(first)))
    reply = await ask(GEMINI, max_tokens=500_000)
    assert (reply.text, reply.finish_reason, reply.usage.output_tokens) == ("It is 3.It is 3.", "stop", 32)
    assert json.loads(seen[1].body)["continuationToken"] == "more"


async def test_every_stop_sequence_is_sent(serve):
    seen = serve()
    await ask(CLAUDE, stop=[*"abcde"])
    assert json.loads(seen[0].body)["stop_sequences"] == [*"abcde"]


@pytest.mark.parametrize(
    "name", ["vertex_ai/gemini-3.8-flash", "vertex_ai/claude-haiku-4-5", "azure_ai/claude-haiku-4-5"]
)
async def test_these_apis_stream_at_other_hosts_too(monkeypatch, name):
    load_litellm()
    from litellm.llms.vertex_ai.vertex_llm_base import VertexBase

    async def token(*_, **__):
        return "token", "project"

    monkeypatch.setitem(sys.modules, "google.auth", None)  # So that nothing looks for real credentials.
    monkeypatch.setattr(VertexBase, "get_access_token_async", token)
    monkeypatch.setattr(VertexBase, "get_access_token", lambda *_, **__: ("token", "project"))
    with recording(answer) as (url, seen):
        for prefix in ("VERTEX_AI", "AZURE_AI"):
            monkeypatch.setenv(f"{prefix}_API_BASE", url)
        monkeypatch.setenv("AZURE_AI_API_KEY", KEY)
        reply = await ask(name)
    assert (reply.text, reply.usage.output_tokens) == ("It is 3.", 16)
    assert [(one.wants_stream, ":stream" in one.path) for one in seen] == [(True, name.startswith("vertex"))]


def test_stop_sequences_that_acompletion_would_drop_are_refused(monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", KEY)
    with pytest.raises(UsageError, match="first 4"):
        Models(LimitSettings()).get("mistral/agent").verify({"stop": [*"abcde"]})


@pytest.mark.parametrize("params", [{}, {"extra_headers": {"x-team": "evals"}}])
async def test_geminis_own_variable_comes_before_googles(serve, monkeypatch, params):
    seen = serve()
    monkeypatch.setenv("GOOGLE_API_KEY", "google-0123456789")
    await ask(GEMINI, **params)
    monkeypatch.delenv("GEMINI_API_KEY")
    await ask(GEMINI, **params)
    assert [one.headers["x-goog-api-key"] for one in seen] == [KEY, "google-0123456789"]
