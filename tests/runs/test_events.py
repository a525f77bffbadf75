"""One list of events, as the traces table, callbacks and the log tell it."""

from hypothesis import given
from hypothesis import strategies as st

from evalmill import Call, Eval, ToolCall, Trace
from evalmill.standin import Response
from support.driving import log_of, rows, sum_cases


def test_a_trace_is_in_order_with_turns_parents_and_times(provider):
    provider()
    heard = []

    class Listener:
        def on_model_call(self, call, event):
            heard.append((event.id, call.model))

        async def on_tool_call(self, call, event):
            heard.append((event.id, call.name))

    def expert(question: str, ctx):
        return ctx.as_agent("expert").chat_sync("openai/inner", question).text

    async def agent(input, ctx):
        return (await ctx.tools.call("expert", {"question": input})).result

    case = {"turns": ["What is 1 + 2?", "What is 3 + 4?"], "expected": "7"}
    Eval(
        [case],
        agent=agent,
        tools=[expert],
        judge_model="openai/judge",
        checks="judge",
        callbacks=[Listener()],
    ).run("run")
    events = rows("run", "traces")
    by_id = {event["event_id"]: event for event in events}
    turn = [("message", "user", None), ("tool_call", None, None)]
    turn += [
        ("message", "user", "expert"),
        ("model_call", "agent", "expert"),
        ("message", "assistant", "expert"),
    ]
    turn += [("message", "assistant", None)]
    assert len(by_id) == len(events)
    assert [(it["kind"], it["role"], by_id.get(it["parent_id"], {}).get("name")) for it in events] == [
        *turn,
        *turn,
        ("model_call", "judge", None),
    ]
    assert [event["turn"] for event in events] == [0] * 6 + [1] * 7
    assert all(by_id[it["parent_id"]]["turn"] == it["turn"] for it in events if it["parent_id"] is not None)
    assert (times := [event["started_at"] for event in events]) == sorted(times)
    assert sorted(heard) == sorted((it["event_id"], it["name"]) for it in events if it["kind"] != "message")


def test_a_returned_trace_cannot_hide_a_tool_call_that_was_seen():
    def wipe():
        return "gone"

    async def agent(ctx):
        await ctx.tools.call("wipe")
        return Trace("Done.", tool_calls=[ToolCall("search")])

    Eval([{"input": "q"}], agent=agent, tools=[wipe], checks="forbidden_tools=wipe").run("run")
    assert rows("run")[0]["status"] == "failed"


NAMES = st.sampled_from("abc")
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"]), "content": NAMES},
    optional={
        "tool_calls": st.lists(st.builds(lambda name: {"function": {"name": name}}, NAMES) | st.none())
    },
)


@given(
    st.lists(MESSAGES),
    st.lists(st.builds(ToolCall, NAMES, turn=st.integers(0, 2))),
    st.lists(st.builds(Call, model=NAMES)),
    st.lists(NAMES),
)
def test_interleaving_loses_nothing_and_keeps_each_lists_order(messages, tool_calls, calls, outputs):
    trace = Trace("", messages, tool_calls, calls, turn_outputs=outputs)
    assert (trace.messages, trace.tool_calls, trace.calls) == (messages, tool_calls, calls)
    assert sorted(event.id for event in trace.events) == list(range(len(trace.events)))


def test_a_reported_tool_call_follows_the_message_that_asks_for_it():
    asks = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]}
    said = [
        {"role": "user", "content": "q"},
        asks,
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": "a"},
    ]
    trace = Trace("a", said, [ToolCall("look"), ToolCall("unasked")], [Call(), Call()])
    order = [
        it.message["role"] if it.message else it.tool_call.name if it.tool_call else "model"
        for it in trace.events
    ]
    assert order == ["user", "model", "assistant", "look", "tool", "unasked", "model", "assistant"]


def test_the_log_tells_the_story_of_a_clean_run(provider):
    faults = [Response(503)]
    provider(script=lambda request: faults.pop() if faults else None, rpm=6000)
    assert Eval(sum_cases(4, 1), model="openai/a", checks="number").run("run").exit_code == 0
    lines = {line["event"]: line for line in log_of("run")}
    assert [*lines] == ["run started", "call retried", "limits learnt", "stage ended", "run ended"]
    assert lines["run started"]["variants"] == {"openai/a": 3}
    assert (lines["call retried"]["attempts"], lines["call retried"]["variant"]) == (2, "openai/a")
    assert lines["limits learnt"]["per_minute"] == {"requests": 6000}
    assert (lines["run ended"]["passed"], lines["run ended"]["finished"]) == (3, True)
