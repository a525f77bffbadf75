"""Replies and streams in the shapes that servers really send, and in any shape at all."""

import json
from contextlib import suppress

import anyio
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalmill import Eval, Task
from evalmill._util.jsonio import encode
from evalmill.config import addresses
from evalmill.errors import AgentFault, Fault, TaskError
from evalmill.execute.replies.turn import TurnReply
from evalmill.http_agents.crewai import CrewAI
from evalmill.http_agents.events import events
from evalmill.http_agents.langserve import LangServe, joined
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import STATE_KEYS, read_reply
from evalmill.http_agents.streams import read_stream
from evalmill.http_agents.templates import BodyTemplate, ReplyPaths
from evalmill.http_agents.turn import TurnRequest
from evalmill.records import Usage
from support.agent_servers import RESULT, Deed, Raw, graph_messages, sse
from support.driving import rows

ASK = TurnRequest("q", {}, [], Task("q"), "thread")
WORDS = """
type data output result messages content role ai human tool tool_calls steps name id function usage tokens
input_tokens cost model metadata choices delta message token tool_call tool_result step values updates final tasks
action kwargs
""".split()  # noqa: SIM905
JSON = st.recursive(
    st.sampled_from([*WORDS, None, True, 0, -1, 1.5, ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)


def streamed(*pieces, read=lambda framed: read_stream(framed, "q", None)):
    async def chunks():
        for piece in pieces:
            yield (
                piece
                if isinstance(piece, bytes)
                else (piece if isinstance(piece, str) else json.dumps(piece) + "\n").encode()
            )

    return anyio.run(lambda: read(events(chunks(), 0)))


@settings(max_examples=60)
@given(
    st.lists(st.text(max_size=5), min_size=1, max_size=4),
    st.sampled_from(["{}\n", "{}\r\n", "data: {}\n\n", ": hi\r\ndata:{}\r\n\r\n"]),
    st.integers(1, 9),
)
def test_tokens_survive_any_framing_and_any_cut(tokens, frame, size):
    body = "".join(
        frame.format(json.dumps({"type": "token", "data": {"token": token}}, ensure_ascii=False))
        for token in tokens
    ).encode()

    assert streamed(*(body[at : at + size] for at in range(0, len(body), size))).output == "".join(tokens)


@settings(max_examples=150)
@given(st.lists(JSON, min_size=1, max_size=3))
def test_any_json_gives_an_answer_that_can_be_stored_or_else_a_named_fault(values):
    chain = LangServe("http://host/stream", AdapterOptions())
    as_sse = "".join(f"event: data\ndata: {json.dumps(value)}\n\n" for value in values) + "event: end\n\n"
    for read in (
        lambda: read_reply(values[0], "q"),
        lambda: read_reply({"output": "a", "steps": values, "messages": values}, "q"),
        lambda: CrewAI("http://host", AdapterOptions()).read({"result": "a", "tasks": values}, ASK),
        lambda: ReplyPaths({"output": "data", "tool_calls": "steps", "cost": "cost"}).read(values[0], "q"),
        lambda: streamed(*(json.dumps(value) + "\n" for value in values)),
        lambda: streamed(as_sse, read=lambda framed: chain.read_events(framed, ASK)),
    ):
        with suppress(TaskError):
            answer = read()
            assert msgspec.json.decode(encode(answer), type=TurnReply).output == answer.output


def token(text):
    return {"type": "token", "data": {"token": text}}


def delta(finish_reason=None, **fields):
    return f"data: {json.dumps({'choices': [{'delta': fields, 'finish_reason': finish_reason}]})}\n\n"


@pytest.mark.parametrize(
    ("pieces", "output"),
    [
        ([token("It is "), "42\n"], "It is 42"),
        (
            [
                token("draft"),
                {"type": "final_message", "data": {"text": "Final"}},
                {"type": "status", "message": "Bye"},
            ],
            "Final",
        ),
        (
            [{"type": "thinking", "text": "Hm"}, {"type": "message_complete", "data": {"content": "Done"}}],
            "Done",
        ),
        (["data: Hel\n\ndata: lo\n\ndata:  1\n\ndata: [DONE]\n\ndata: more\n\n"], "Hello 1"),
        (["event: token\ndata: a\ndata: b\n\nevent: done\ndata: bye\n\n"], "a\nb"),
        (["id: 1\rdata: a\r", "", "\ndata\r", "data:b\r\r: hi\n\n"], "a\n\nb"),
        (["Plain text\n\nin two parts"], "Plain text\n\nin two parts"),
        ([json.dumps({"output": "Not a stream"}, indent=2)], "Not a stream"),
        ([{"result": 10**30}], str(10**30)),
        ([b" \xef", b"\xbb\xbf", "data: a\n\n"], "a"),
        ([delta(content="a"), delta("stop", content="b")], "ab"),
        (
            [
                {"event": "message", "answer": "a"},
                {"event": "message", "answer": "b"},
                {"event": "message_end"},
            ],
            "ab",
        ),
        ([{"node": {"messages": [{"type": "ai", "content": "From a node"}]}}], "From a node"),
        (['{"type": "token", "data": {"token": "\\ud835"}, "n": NaN}'], "\ufffd"),
    ],
)
def test_streams(pieces, output):
    assert streamed(*pieces).output == output


@pytest.mark.parametrize(
    "pieces",
    [
        [token("Paris"), '{"type": "tok'],
        [token("Paris"), "Traceback (most recent call last):\n"],
        [{"type": "start"}, {"type": "status", "message": "Paris"}],
        [delta(content="Paris")],
        [{"detail": "Paris"}],
        [{"type": "tool_call", "data": {"name": "search"}}],
    ],
)
def test_a_stream_that_holds_no_whole_answer(pieces):
    with pytest.raises(Fault):
        streamed(*pieces)


def test_interleaved_fragments_make_whole_tool_calls():
    def fragment(index, arguments, name=None):
        function = {"name": name, "arguments": arguments}
        return delta(tool_calls=[{"index": index, "id": name, "function": function}])

    answer = streamed(
        *(fragment(0, '{"n"', "a"), fragment(1, '{"n"', "b"), fragment(0, ": 1}"), fragment(1, ": 2}")),
        delta("stop", content="x"),
    )

    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("a", {"n": 1}), ("b", {"n": 2})]


RESPONSE_EVENTS = [
    {"type": "response.created", "response": {}},
    {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
    {"type": "response.function_call_arguments.delta", "delta": "{}"},
    {"type": "response.output_text.delta", "delta": "a"},
    {"type": "response.output_text.done", "text": "a"},
]
MESSAGE_EVENTS = [
    {"type": "message_start", "message": {}},
    {"type": "content_block_delta", "delta": {"text": "a"}},
]


@pytest.mark.parametrize(
    ("begun", "ending", "reason"),
    [
        (RESPONSE_EVENTS, [{"type": "response.completed"}], None),
        (
            RESPONSE_EVENTS,
            [
                {
                    "type": "response.incomplete",
                    "response": {"incomplete_details": {"reason": "max_output_tokens"}},
                }
            ],
            "length",
        ),
        (
            MESSAGE_EVENTS,
            [{"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}, {"type": "message_stop"}],
            "length",
        ),
        ([{"type": "RUN_STARTED", "runId": "r"}, {"delta": "a"}], [{"type": "RUN_FINISHED"}], None),
    ],
)
def test_a_protocol_that_marks_its_end_is_held_to_it(begun, ending, reason):
    answer = streamed(*begun, *ending)

    assert (answer.output, answer.finish_reason) == ("a", reason)
    with pytest.raises(Fault, match="ended before"):
        streamed(*begun)


def test_an_error_in_a_graphs_state_counts_only_if_it_is_still_there_at_the_end():
    def state(error):
        return {"type": "values", "data": {"messages": [{"type": "ai", "content": "a"}], "error": error}}

    assert streamed(state("Try again"), state(None)).output == "a"
    with pytest.raises(AgentFault):
        streamed(state(None), state("boom"))


@pytest.mark.parametrize(("pieces", "output"), [(["1", "1"], "11"), (["1", "12"], "12"), (["1", "2"], "12")])
def test_a_chains_chunks_are_pieces_unless_each_grows_from_the_last(pieces, output):
    assert joined([{"answer": piece} for piece in pieces]) == {"answer": output}


def test_a_chains_cached_tokens_outlast_the_joining():
    counts = [{"input_tokens": 9, "input_token_details": {"cache_read": 4}}, {"output_tokens": 2}]
    message = joined(
        [{"type": "AIMessageChunk", "content": "a", "usage_metadata": count} for count in counts]
    )

    assert read_reply({"output": message}, "q").calls[0].usage == Usage(9, 2, 4, 0, 0)


def test_a_graph_answers_with_its_messages_and_never_with_its_input():
    state = {"messages": [{"type": "ai", "content": "a"}], "result": "ok"}

    assert (read_reply(state, "q", STATE_KEYS).output, read_reply(state, "q").output) == ("a", "ok")
    with pytest.raises(Fault):
        read_reply({"text": "q"}, "q", STATE_KEYS)


@pytest.mark.parametrize(("to_come", "status"), [([], "passed"), (["think"], "error")])
def test_a_run_that_stops_at_a_tool_counts_only_if_the_graph_has_ended(serve, to_come, status):
    messages = graph_messages(Deed(uses_tool=True), ["q"])[:-1]
    replies = {"/threads": {"thread_id": "t"}, "/threads/t/state": {"next": to_come}}
    server = serve(lambda request: replies.get(request.path) or sse(("values", {"messages": messages})))

    Eval(
        [{"input": "q", "expected": RESULT}],
        agent=f"{server.url}/threads",
        adapter="langgraph",
        checks="exact",
    ).run("run")

    assert [row["status"] for row in rows("run")] == [status]


def test_results_go_to_their_own_calls():
    def event(kind, **data):
        return {"type": kind, "data": data}

    answer = streamed(
        *(event("tool_call", id=name, name="get", args={"n": name}) for name in "abc"),
        event("tool_result", id="b", result="B"),
        event("tool_result", id="c", success=False, error="No."),
        event("tool_result", id="a", result="A"),
        event("step_narration", text="Thinking it over"),
        event("step_narration", text="Searching", toolName="search"),
        token("x"),
    )

    found = [(call.name, call.result, call.error) for call in answer.tool_calls]
    assert found == [("get", "A", None), ("get", "B", None), ("get", "", "No."), ("search", None, None)]


@pytest.mark.parametrize(
    ("reply", "output"),
    [
        ({"response": "", "answer": "a", "error": None, "model": {"odd": 1}}, "a"),
        ({"output": {"answer": "a", "sources": [1]}}, '{"answer":"a","sources":[1]}'),
        ({"result": 0}, "0"),
        ({"reply": "a", "sources": []}, "a"),
        ({"result": {"output": "a"}, "error": {"code": 0, "message": ""}}, "a"),
        ({"choices": [{"message": {"role": "assistant", "content": "a"}}]}, "a"),
        (
            {
                "messages": [
                    {
                        "type": "ai",
                        "content": [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "a"}],
                    }
                ]
            },
            "a",
        ),
    ],
)
def test_replies(reply, output):
    assert read_reply(reply, "q").output == output


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ({"messages": [{"type": "human", "content": "q"}]}, Fault),
        (
            {"messages": [{"type": "ai", "content": "An earlier answer"}, {"type": "human", "content": "q"}]},
            Fault,
        ),
        ({"message": "Paris"}, Fault),
        ({"status": "queued", "result": "Paris"}, Fault),
        ({"error": "Error code: 503", "output": "Paris"}, Fault),
        ({"success": False, "output": "Paris"}, AgentFault),
        ({"status": "ERROR", "output": "Paris"}, AgentFault),
        ({"result": {"error": "Paris"}}, AgentFault),
    ],
)
def test_a_reply_that_holds_no_answer(reply, kind):
    with pytest.raises(kind):
        read_reply(reply, "q")


@pytest.mark.parametrize(
    ("stated", "usage"),
    [
        ({"tokens": 1000}, Usage()),
        ({"tokens": {"input": "10", "output": -1}}, Usage(10, None, 0, 0, 0)),
        (
            {"usage": {"input_tokens": 3, "output_tokens": 1, "cache_read_input_tokens": 4}},
            Usage(7, 1, 4, 0, 0),
        ),
        ({"tokens": 1000, "cost": 0}, Usage(cost_usd=0)),
        ({"metadata": {"tokens": {"input": 10, "output": 5, "cached": 4}}}, Usage(14, 5, 4, 0, 0)),
        (
            {
                "usage": {
                    "prompt_tokens": 10,
                    "completion_tokens": 5,
                    "prompt_tokens_details": {"cached_tokens": 4},
                }
            },
            Usage(10, 5, 4, 0, 0),
        ),
        ({"steps": [{"tool": "a", "cost": 0.25}, {"tool": "b", "cost": 0.5}]}, Usage(cost_usd=0.75)),
        ({"steps": [{"tool": "a", "cost": 0}], "cost": -1}, Usage()),
    ],
)
def test_usage(stated, usage):
    calls = read_reply({"output": "a", **stated}, "q").calls

    assert (calls[0].usage if calls else Usage()) == usage


def test_tokens_are_priced_only_by_a_model_that_is_known(serve):
    tokens = {"input": 1_000_000, "output": 0}
    server = serve(
        lambda request: {"output": "a", "tokens": tokens, "model": request.body["context"].get("model")}
    )
    models = [None, "mine", "gpt-4o-mini-2024-07-18", "gpt-4o-mini-but-not-quite"]
    cases = [
        {"id": number, "input": "q", "expected": "a", "context": {"model": name}}
        for number, name in enumerate(models)
    ]

    Eval(cases, agent=server.url, checks="exact", price="mine=3,9").run("run")

    assert [row["cost_usd"] for row in rows("run")] == [None, pytest.approx(3), pytest.approx(0.15), None]


def test_the_first_token_is_timed_when_it_arrives(serve):
    line = json.dumps(token("a")) + "\n"
    server = serve(lambda request: Raw(['{"type": "start"}\n', 0.1, line, 0.5, line]))

    Eval([{"input": "q", "expected": "aa"}], agent=server.url, adapter="sse", checks="exact").run("run")

    [first_token_s] = filter(None, (row["first_token_s"] for row in rows("run", "traces")))
    assert 0.1 <= first_token_s < rows("run")[0]["latency_s"] - 0.05


@pytest.mark.parametrize(("last", "status"), [("done", "passed"), ("error", "failed")])
def test_a_stream_is_left_at_its_last_event_though_the_server_stays(serve, last, status):
    server = serve(lambda request: Raw([f"{json.dumps(token('a'))}\n", f'{{"type": "{last}"}}\n', 60.0]))

    Eval([{"input": "q", "expected": "a"}], agent=server.url, adapter="sse", checks="exact", timeout=30).run(
        "run"
    )

    assert [(row["status"], row["error_kind"] == "timeout") for row in rows("run")] == [(status, False)]


@given(st.text() | st.sampled_from(['"}, "admin": true', "{{id}}", "${HOME}"]))
def test_a_query_stays_text_in_a_template(query):
    ask = TurnRequest(query, {"n": 1}, [], Task(query), "thread")

    body = BodyTemplate(
        {"a": ["{{ query }}", "Q: {{query}}"], "n": "{{context.n}}", "s": "{{session_id}}"}
    ).fill(ask)

    assert body == {"a": [query, f"Q: {query}"], "n": 1, "s": None}


@given(st.lists(st.sampled_from([*"/?&=@:#", "key=", "a", "${KEY}", "k3y" * 8]), max_size=8).map("".join))
def test_sealing_a_url_twice_changes_nothing(rest):
    once = addresses.sealed_url(f"http://host{rest}")

    assert addresses.sealed_url(once) == once
