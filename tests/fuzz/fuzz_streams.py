"""What agents and providers send: streams, replies, headers and files of batch results."""

import json
import math
import random
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from zlib import crc32

import msgspec
from msgspec.structs import replace

from evalmill import Task
from evalmill._util.jsonio import encode, plain
from evalmill.batch.api import UNREADABLE, read_results
from evalmill.batch.openai import OpenAI
from evalmill.cost.prices import Price
from evalmill.errors import TaskError
from evalmill.execute.replies.data import objects
from evalmill.execute.replies.responses import read_response
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.crewai import CrewAI
from evalmill.http_agents.events import events_in
from evalmill.http_agents.langgraph import LangGraph
from evalmill.http_agents.langserve import LangServe
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import STATE_KEYS, read_reply
from evalmill.http_agents.streams import read_stream
from evalmill.http_agents.templates import ReplyPaths
from evalmill.http_agents.turn import TurnRequest
from evalmill.http_agents.usage import usage_in
from evalmill.models.decoding import NOT_JSON, decoded
from evalmill.models.faults import sort_status
from evalmill.models.headers import read_quotas, retry_after
from evalmill.models.replies import decode, read_completion, read_usage
from evalmill.records import Reply
from fuzz.targets import target

ASK = TurnRequest("q", {}, [], Task("q"), "thread")
CHAIN, GRAPH, CREW = (kind("http://host/stream", AdapterOptions()) for kind in (LangServe, LangGraph, CrewAI))
PATHS = ReplyPaths({"output": "data.text", "tool_calls": "steps", "cost": "bill", "session_id": "id"})
PRICE, KEY = Price.parse("m", "1,2"), "sk-fuzz-0123456789"
ODD = (
    None,
    True,
    0,
    -1,
    1.5,
    1e308,
    10**30,
    math.inf,
    math.nan,
    "",
    "a",
    "7",
    "\ud800",
    [],
    {},
    [[]],
    [{}],
    {"a": 1},
)

COUNTS = {"input_tokens": 9, "output_tokens": 2, "input_token_details": {"cache_read": 1}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"type": "human", "content": "q"},
    {"type": "ai", "content": "", "tool_calls": [{"id": "c", "name": "f", "args": {}}]},
    {"type": "tool", "tool_call_id": "c", "content": "r", "status": "error"},
    {"id": ["AIMessage"], "kwargs": {"content": [{"type": "text", "text": "a"}], "usage_metadata": COUNTS}},
]
COMPLETION = {
    "choices": [
        {"message": {"role": "assistant", "content": "a", "tool_calls": [CALL]}, "finish_reason": "stop"}
    ],
    "usage": {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 1},
    },
}
REPLIES = [
    {"output": "a", "steps": [{"tool": "f", "parameters": {}, "latency": 5, "cost": 1}], "tokens": COUNTS},
    {"messages": MESSAGES, "thread_id": "t", "metadata": {"cost": 1, "model": "m"}},
    {"result": {"raw": "a", "tasks_output": [{"id": "t", "agent": "x", "execution_time": 1}]}, "error": None},
    {"data": {"text": "a"}, "steps": [[{"tool": "f", "tool_input": "x"}, "r"]], "bill": 1, "id": "s"},
    {
        "status": "incomplete",
        "output": [
            {"type": "function_call", "name": "f", "call_id": "c", "arguments": "{}"},
            {"type": "file_search_call", "id": "s", "queries": ["q"], "error": None},
            {"type": "message", "content": [{"type": "output_text", "text": "a"}, {"refusal": "No."}]},
        ],
        "usage": COUNTS,
    },
    COMPLETION,
]
CHUNK = {"type": "AIMessageChunk", "content": "a", "usage_metadata": COUNTS}
STREAMS = [
    [
        {"type": "tool_call", "data": {"name": "f", "args": {}, "id": "c"}},
        {"type": "tool_result", "data": {"result": "r", "id": "c"}},
        {"type": "token", "data": {"token": "é\u2028"}},
        {"type": "usage", "data": COUNTS},
        {"type": "final_message", "data": {"text": "a", "cost": 1, "session_id": "s"}},
    ],
    [
        {"model": "m", "choices": [{"delta": {"role": "assistant", "tool_calls": [CALL | {"index": 0}]}}]},
        {"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}], "usage": COUNTS},
    ],
    [{"type": "message_start", "message": {}}, {"delta": {"text": "a"}}, {"type": "message_stop"}],
    [{"node": {"messages": MESSAGES}}, {"messages": MESSAGES}, {"type": "error", "cost": 1}],
    [CHUNK, CHUNK | {"tool_call_chunks": [{"index": 0, "name": "f", "args": "{}", "id": "c"}]}],
    [{"answer": "a"}, {"answer": "ab", "sources": [1]}, "text", 7],
]
WORDS = """
"type" "event" "data" "role" "user" "tool" "status" "failed" "error" "cost" "usage" "messages" "content" "delta"
"choices" "tool_calls" "index" "output" "result" "values" "updates" "done" "step_failed" "metadata" "__interrupt__"
"""
WORDS += r" data: event: id: retry: [DONE] NaN 1e999 \ud800 null [[[[[[[[ ]]]]]]]] " + "\ufeff"


def finished(coroutine):
    """Nothing here waits, so no event loop is needed."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("It waited.")


def cut_up(data):
    """Whole, byte by byte, and at places that the data decides."""
    chance = random.Random(crc32(data))
    cuts = [0, *sorted(chance.randint(0, len(data)) for _ in range(6)), len(data)]
    singly = [data[at : at + 1] for at in range(min(len(data), 40))]
    return [
        [data],
        [*singly, data[40:]],
        [data[start:end] for start, end in pairwise(cuts)],
    ]


def bent(data, value):
    """With a few parts replaced by values of other types, which changing bytes seldom achieves."""
    chance = random.Random(crc32(data))

    def bend(part):
        if chance.random() < 0.04:
            return chance.choice(ODD)
        if isinstance(part, dict):
            return {key: bend(item) for key, item in part.items()}
        return [*map(bend, part)] if isinstance(part, list) else part

    return bend(value)


def outcome(read):
    """An answer that comes back from the checkpoint as it went in, or else a named fault."""
    try:
        answer = replace(read(), first_token_s=None)
    except TaskError as trouble:
        return trouble.kind, trouble.message
    stored = encode(answer)
    assert msgspec.convert(msgspec.json.decode(stored), TurnReply).output == answer.output
    plain([[call.arguments, call.result] for call in answer.tool_calls])
    for usage in (call.usage for call in answer.calls):
        assert all(figure is None or 0 <= figure < math.inf for figure in msgspec.structs.astuple(usage))
    return stored


READERS = (
    lambda events: read_stream(events, "q", None),
    lambda events: read_stream(events, "q", PATHS),
    lambda events: CHAIN.read_events(events, ASK),
    lambda events: GRAPH._read_run(events, ASK),
)


def read_in(reader, *chunks):
    return outcome(lambda: finished(reader(events_in(*chunks))))


def framed(told, frame="data: {}\n\n"):
    return "".join(frame.format(json.dumps(event)) for event in told).encode()


def as_chain(told):
    return framed(told, "event: data\r\ndata: {}\r\n\r\n") + b"event: end\r\n\r\n"


@target(
    [
        *(framed(told, frame) for told in STREAMS for frame in ("{}\n", ": hi\rdata: {}\r\r")),
        *map(as_chain, STREAMS[3:]),
        framed([{"messages": MESSAGES}], "event: values\ndata: {}\n\n"),
        "\ufeff\ndata: Hé\ndata: llo\n\ndata: [DONE]\n\n",
        "Plain\r\n\r\ntext",
        json.dumps(REPLIES[0], indent=1),
    ],
    WORDS,
)
def streams(data):
    """However the bytes are cut, each adapter reads the same."""
    for reader in READERS:
        assert len({read_in(reader, *chunks) for chunks in cut_up(data)}) == 1


@target([json.dumps(told) for told in STREAMS], WORDS)
def stream_events(data):
    """Any events at all, and the same from server-sent events as from JSON Lines."""
    told = decoded(data)
    if not isinstance(told, list):
        return
    told = bent(data, told)
    if not isinstance(told, list):
        return
    events = objects(told)
    assert read_in(READERS[0], framed(events)) == read_in(READERS[0], framed(events, "{}\n"))
    read_in(READERS[1], framed(told))
    read_in(READERS[2], as_chain(told))
    read_in(READERS[3], framed(told, "event: updates\ndata: {}\n\n"))
    outcome(lambda: TurnReply(calls=usage_in(objects(decoded(json.dumps(events))))))


@target(["It is|é| 42", '{"error|": 1}|\n\ndata: [DONE]'], "| \ufeff \u2028 [DONE] data: Error:", longest=256)
def stream_tokens(data):
    """What went into the tokens comes out as the answer."""
    tokens = data.decode(errors="ignore").split("|")
    wrappings = (
        lambda text: {"type": "token", "data": {"token": text}},
        lambda text: {"event": "message", "answer": text},
    )
    for frame in ("{}\r\n", "data:{}\r\r"):
        for wrap in wrappings:
            body = "".join(frame.format(json.dumps(wrap(text), ensure_ascii=False)) for text in tokens)
            assert finished(READERS[0](events_in(*cut_up(body.encode())[2]))).output == "".join(tokens)
    assert finished(READERS[2](events_in(as_chain(tokens)))).output == "".join(tokens)


@target([json.dumps(reply) for reply in REPLIES], WORDS)
def agent_replies(data):
    if (given := decoded(data)) is NOT_JSON:
        return
    for reply in (given, decoded(json.dumps(bent(data, given)).encode())):
        for read in (partial(read_reply, query="q"), _as_state, _by_paths, _as_chain, _as_crew, _as_response):
            outcome(partial(read, reply))


def _as_state(reply):
    return read_reply(reply, "q", STATE_KEYS)


def _by_paths(reply):
    return PATHS.read(reply, "q")


def _as_chain(reply):
    return CHAIN.read(reply, ASK)


def _as_crew(reply):
    return CREW.read(reply, ASK)


def _as_response(reply):
    if not (isinstance(reply, dict) and isinstance(reply.get("output"), list)):
        return TurnReply()
    answer, functions = read_response(reply, "m", set())
    return replace(answer, tool_calls=answer.tool_calls + functions)


@target(
    [
        json.dumps(COMPLETION),
        json.dumps({"error": {"code": 429, "message": f"Limit 5, Requested 9 for {KEY}"}}),
        json.dumps({"choices": [{"message": {"content": [{"text": "a"}], "refusal": "No."}}]}),
    ],
    f"{WORDS} {KEY} Limit Requested",
)
def provider_replies(data):
    """A reply that can be stored, with sound figures, or else a named fault that shows no key."""
    for status in (400, 403, 429, 500):
        assert KEY not in sort_status(status, data.decode(errors="replace"), secrets=[KEY]).message
    given = decoded(data)
    for body in (data, *([] if given is NOT_JSON else [json.dumps(bent(data, given)).encode()])):
        try:
            parsed = decode(body, [KEY])
            usage = PRICE.applied(read_usage(parsed))
            reply = read_completion(parsed, usage, 5, [KEY])
        except TaskError as trouble:
            assert KEY not in trouble.message
            continue
        assert msgspec.json.decode(encode(reply), type=Reply).text == reply.text
        assert all(figure is None or 0 <= figure < 1 << 62 for figure in msgspec.structs.astuple(usage))


HEADERS = [
    *(f"x-ratelimit-{field}-tokens" for field in ("limit", "remaining", "reset")),
    *(f"anthropic-ratelimit-requests-{field}" for field in ("limit", "remaining", "reset")),
    *("retry-after", "date", "retry-after-ms"),
]


@target(
    [
        "60|59|6m0.5s|50|0|2030-01-01T00:00:00Z|Wed, 21 Oct 2015 07:28:00 GMT|Wed, 21 Oct 2015 07:27:00 +0100",
        "1e3|0|20ms||||1.5||250",
        "||||||0001-01-01T00:00:00+01:00|9999-12-31",
    ],
    "| nan inf -1 1e999 ms GMT +2359 9999",
    longest=512,
)
def provider_headers(data):
    headers = dict(zip(HEADERS, data.decode("latin-1").split("|"), strict=False))
    figures = [retry_after(headers), *(figure for reading in read_quotas(headers) for figure in reading[1:])]
    assert all(figure is None or 0 <= figure < math.inf for figure in figures)


async def _results(chunks):
    async def given():
        for chunk in chunks:
            yield chunk

    found = []
    try:
        async for name, result in read_results(given(), ()):
            found.append((name, result.kind if isinstance(result, TaskError) else encode(result)))
    except TaskError as trouble:
        found.append((None, trouble.kind))
    return found


RESULT = json.dumps({"custom_id": "sound", "response": {"status_code": 200, "body": COMPLETION}}).encode()


@target([RESULT + b"\r\n\n" + RESULT, b'{"custom_id": "a", "error": {"code": "\xff"}}\n[]\n'], WORDS)
def batch_results(data):
    """The same however the file is cut, and no damage costs a sound line beside it."""
    first, *others = (finished(_results(chunks)) for chunks in cut_up(data))
    assert all(other == first for other in others)
    found = finished(_results([RESULT, b"\n", data, b"\n", RESULT]))
    assert found[0] == found[-1] == ("sound", encode(json.loads(RESULT))) and len(found) > 1


MESSAGE = {
    "id": "m",
    "model": "m",
    "content": [
        {"type": "text", "text": "a"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}},
    ],
    "stop_reason": "max_tokens",
    "usage": {"input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 1},
}
STATUS = {
    "id": "b",
    "created_at": 1,
    "status": "failed",
    "request_counts": {"total": 2, "completed": 1, "failed": 1},
    "errors": {"data": [{"code": "invalid", "message": "No.", "line": 1}]},
}


@target(
    [
        RESULT,
        json.dumps(STATUS),
        json.dumps({"response": {"status_code": 429, "body": {}}, "error": {"code": "batch_expired"}}),
        json.dumps({"result": {"type": "succeeded", "message": MESSAGE}}),
        json.dumps({"result": {"type": "errored", "error": {"error": {"type": "billing_error"}}}}),
    ],
    WORDS,
)
def batch_replies(data):
    """A status or a result is read, or else fails in one of the ways that its caller takes for a bad reply."""
    from evalmill.batch.anthropic import Anthropic

    if (given := decoded(data)) is NOT_JSON:
        return
    reply = decoded(json.dumps(bent(data, given)).encode())
    for kind in (OpenAI, Anthropic):
        api = kind(SimpleNamespace(secrets=()), None, 0, None)
        with suppress(*UNREADABLE):
            status = api.read_status(reply)
            assert [*map(type, status[:5])] == [str, float, int, int, bool]
        with suppress(TaskError, *UNREADABLE):
            api.read_result(reply, "{}")
