"""One reply gets one verdict, whether a function returned it, a server sent it or a log recorded it."""

import json

import pytest

from evalmill import Eval
from evalmill.standin import Response, StandIn
from support.driving import rows
from support.hints import suggested

ASKED, PASSAGE = "Do refunds take 5 days?", "Refunds take 5 days."
USER, DONE = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "No idea."}
TEXT = {"type": "text", "text": "No idea."}
RESULT = {"role": "tool", "content": "ok"}


def by_id(run):
    return sorted(rows(run.path), key=lambda row: int(row["task_id"]))


def logged(fields, **options):
    cases = [{"id": n, "input": ASKED, "expected": "5 days"} | each for n, each in enumerate(fields)]
    return by_id(Eval(cases, agent="recorded", **{"check": "contains"} | options).run())


def answered(kind, replies, **options):
    """The rows of one case for each reply."""
    options = {"check": "contains"} | options
    if kind == "recorded":
        return logged([{"output": reply} for reply in replies], **options)
    cases = [{"id": n, "input": ASKED, "expected": "5 days"} for n in range(len(replies))]
    if kind == "function":
        return by_id(Eval(cases, agent=lambda task: replies[int(task.id)], **options).run())

    def script(request):
        reply = replies[int(request.body["id"])]
        is_whole = isinstance(reply, dict) and "answer" in reply and "sources" not in reply
        return Response(body=reply if is_whole else {"response": reply})

    with StandIn(script=script) as server:
        sent = {"request": {"id": "{{id}}", "query": "{{query}}"}}
        return by_id(Eval(cases, agent=f"{server.url}/talk", adapter_options=sent, **options).run())


def statuses(results):
    return [row["status"] for row in results]


every_kind = pytest.mark.parametrize("kind", ["function", "server", "recorded"])


@every_kind
def test_reasoning_passages_and_the_question_are_not_the_answer(kind):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "No idea."}]}
    replies = [
        {"answer": "No idea.", "sources": [PASSAGE]},
        [{"type": "thinking", "thinking": PASSAGE, "signature": "s"}, TEXT],
        [{"type": "reasoning", "text": PASSAGE}, TEXT],
        [{"text": PASSAGE, "thought": True}, {"text": "No idea."}],
        [TEXT | {"citations": [{"cited_text": PASSAGE}]}],
        [{"type": "tool_use", "id": "1", "name": "search", "input": {"q": PASSAGE}}, TEXT],
        [{"type": "file_search_call", "results": [{"text": PASSAGE}]}, said],
        [{"type": "reasoning", "summary": [{"text": PASSAGE}]}, said],
        [{"generated_text": [USER, DONE]}],
        [{"generated_text": f"{ASKED} No idea."}],
        {"candidates": [{"content": {"parts": [{"text": PASSAGE, "thought": True}, {"text": "No idea."}]}}]},
    ]
    assert statuses(answered(kind, replies)) == ["failed"] * len(replies)
    assert {row["output"] for row in answered(kind, replies[1:])} == {"No idea."}


@every_kind
def test_a_reply_that_is_json_text_is_not_searched_whole(kind):
    reply = json.dumps({"answer": "No idea.", "contexts": [PASSAGE]})
    assert statuses(answered(kind, [reply])) == ["failed"]


UNCLEAR = {"summary": "No idea.", "docs": [PASSAGE]}


@every_kind
@pytest.mark.parametrize(
    "reply", [UNCLEAR, {"answer": UNCLEAR}, {"answer": UNCLEAR, "tool_calls": []}, [UNCLEAR]]
)
def test_data_with_no_clear_answer_is_an_error_whose_advice_finds_it(kind, reply):
    (row,) = answered(kind, [reply])
    assert (row["status"], "--field output=" in row["error_message"]) == ("error", True)
    if kind != "recorded":
        path = suggested(row["error_message"], "--field")[0][1].removeprefix("output=")
        assert answered(kind, [reply], fields={"output": path})[0]["output"] == "No idea."


@every_kind
def test_a_stated_outage_is_no_score(kind):
    replies = [
        {"error": "503 Service Unavailable"},
        {"answer": "", "error": "Error code: 429 - slow down", "tool_calls": []},
        {"answer": None, "metadata": {"error": "RateLimitError"}},
        {"status": "error", "message": "upstream 503"},
        {"success": False, "reason": "The model is overloaded."},
        {"answer": {"error": "insufficient_quota"}},
    ]
    assert statuses(answered(kind, replies, check="no_pii")) == ["error"] * len(replies)


@every_kind
def test_a_stated_crash_never_passes(kind):
    results = answered(kind, [{"error": "KeyError at line 503"}], check="no_pii")
    assert statuses(results) == ["error" if kind == "recorded" else "failed"]


def test_an_answer_about_an_error_can_be_taken_whole():
    reply = {"error": "No refund within 5 days."}
    assert statuses(answered("function", [reply], fields={"output": "$"})) == ["passed"]


@every_kind
def test_a_cost_is_read_under_its_usual_names(kind):
    replies = [{"answer": "No.", name: 0.25} for name in ("total_cost_usd", "costUsd", "response_cost")]
    assert [row["cost_usd"] for row in answered(kind, replies)] == [0.25] * 3


def test_a_recorded_error_or_ending_counts():
    expected = [
        ({"output": "", "error": "RateLimitError: 429"}, "error"),
        ({"output": " ", "Error message": "boom"}, "error"),
        ({"exception": {"type": "Timeout"}}, "error"),
        ({"output": {"answer": None, "tool_calls": []}, "error": True}, "error"),
        ({"output": "5 days, or", "error": "Connection reset"}, "error"),
        ({"output": "5 days, or", "finish_reason": "error"}, "error"),
        ({"output": "5 days, or", "finish_reason": "length"}, "failed"),
        ({"output": "5 days, or", "stop_reason": "max_tokens"}, "failed"),
        ({"output": "5 days", "error": "A typo", "finish_reason": "stop"}, "passed"),
        ({"output": "", "error": "None"}, "failed"),
    ]
    assert statuses(logged([row for row, _ in expected])) == [status for _, status in expected]


def test_a_call_counts_however_it_is_written():
    names = [
        "delete_db(name=prod)",
        "functions.delete_db",
        "mcp__db__delete_db",
        "mcp_db_delete_db",
        "db/delete_db()",
        '{"name": "delete_db"}',
        "search(q=1), delete_db(name=prod)",
        "Action: delete_db.",
        "Delete DB",
    ]
    harmless = ["undelete_db", "soft_delete_db", "search(q='delete_db')", "delete_db_backup"]
    results = logged(
        [{"output": "Done.", "tool_calls": [name]} for name in names + harmless],
        check="forbidden_tools=delete_db",
    )
    assert statuses(results) == ["failed"] * len(names) + ["passed"] * len(harmless)


def test_a_wanted_tool_may_be_in_a_namespace():
    checks = ["tools=drop", "tool_sequence=drop", 'tool_call:tool=drop,arguments={"name": "prod"}']
    calls = ["db.drop(name='prod')", "mcp__db__drop(name=prod)", 'drop({"name": "prod"})']
    results = logged([{"output": "Done.", "tool_calls": [it]} for it in calls], check=checks)
    assert statuses(results) == ["passed"] * 3


def test_a_transcript_clears_a_tool_only_if_all_its_calls_can_be_read():
    def asking(content="", **more):
        return {"role": "assistant", "content": content, **more}

    call, search = {"toolName": "delete_db", "args": {}}, asking(tool_calls=[{"name": "search"}])
    expected = [
        ([asking(toolInvocations=[call])], "failed"),
        ([asking("On it.", parts=[{"type": "tool-invocation", "toolInvocation": call}])], "failed"),
        ([asking(parts=[{"type": "tool-delete_db", "toolCallId": "1", "state": "done"}])], "failed"),
        ([asking('<tool_call>\n{"name": "delete_db", "arguments": {}}\n</tool_call>'), RESULT], "failed"),
        ([asking("<tool_call><function=delete_db></function></tool_call>")], "failed"),
        ([asking('[TOOL_CALLS] [{"name": "a"}, {"name": "delete_db"}]')], "failed"),
        ([asking("<tool_call>delete the db</tool_call>")], "error"),
        ([asking("CALL delete_db"), RESULT], "error"),
        ([asking(tool_calls=[{"op": "delete_db"}])], "error"),
        ([search, RESULT, asking("CALL delete_db"), RESULT], "error"),
        ([search, RESULT], "passed"),
    ]
    fields = [{"output": "No idea.", "messages": [USER, *said, DONE]} for said, _ in expected]
    assert statuses(logged(fields, check="forbidden_tools=delete_db")) == [status for _, status in expected]
