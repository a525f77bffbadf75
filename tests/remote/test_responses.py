"""The Responses API, as the stand-in serves it."""

import json

import pytest

from evalmill import Eval, UsageError, resume
from evalmill.standin import Response
from support.driving import rows

CASE = {"input": "What is 2 + 7?", "expected": "9"}
added = []


def add(a: int, b: int) -> int:
    """Add two numbers."""
    added.append((a, b))
    return a + b


def calls_add(request):
    if request.body["messages"][-1]["role"] == "tool":
        return f"It is {request.prompt}."
    return {"tool_calls": [{"name": "add", "arguments": {"a": 2, "b": 7}}]}


def tool_calls():
    return [
        (row["name"], json.loads(row["arguments"]), row["content"] or row["error"])
        for row in rows("run", "traces")
        if row["kind"] == "tool_call"
    ]


@pytest.mark.parametrize("params", [{}, {"store": False}])
def test_functions_are_run_once_even_across_a_resume(provider, params):
    added.clear()
    failures = [Response(500)]
    server = provider(script=lambda request: failures.pop() if added and failures else calls_add(request))
    options = {"model": "openai/gpt-5.4-mini", "system": "Be brief.", "params": params, "retries": 0}

    assert (
        Eval([CASE], adapter="openai-responses", tools=add, checks="number", **options).run("run").exit_code
        == 3
    )
    assert resume("run").exit_code == 0

    first, _, last = server.requests
    assert (added, tool_calls()) == ([(2, 7)], [("add", {"a": 2, "b": 7}, "9")])
    assert (first["instructions"], first["tools"][0]["name"]) == ("Be brief.", "add")
    assert ("previous_response_id" in last, len(last["input"])) == ((False, 3) if params else (True, 1))
    costs = [row["cost_usd"] for row in rows("run", "traces") if row["kind"] == "model_call"]
    assert len(costs) == 2 and rows("run")[0]["cost_usd"] == pytest.approx(sum(costs))


def test_an_assistants_tools_are_translated_and_traced(provider):
    items = [
        {"type": "file_search_call", "id": "f", "queries": ["sum"], "results": [{"text": "Add them."}]},
        {"type": "code_interpreter_call", "id": "c", "code": "2 + 7", "outputs": [{"logs": "9"}]},
    ]
    server = provider(
        script=lambda request: (
            {"content": "9", "items": items} if "Error" in request.prompt else calls_add(request)
        )
    )
    function = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    assistant = {"model": {"name": "m"}, "instructions": "Help.", "vector_store_ids": ["vs_1"]}
    assistant["tools"] = ["code_interpreter", {"type": "retrieval"}, function]

    run = Eval([CASE], adapter="openai-assistants", adapter_options=assistant, checks="number").run("run")

    assert run.exit_code == 0
    assert server.requests[0]["tools"] == [
        {"type": "code_interpreter", "container": {"type": "auto"}},
        {"type": "file_search", "vector_store_ids": ["vs_1"]},
        {
            "type": "function",
            "name": "add",
            "description": "",
            "parameters": {"type": "object"},
            "strict": False,
        },
    ]
    declared, *hosted = tool_calls()
    assert declared[0] == "add" and "no tool" in declared[2]
    assert hosted == [
        ("file_search", {"queries": ["sum"]}, '[{"text":"Add them."}]'),
        ("code_interpreter", {"input": "2 + 7"}, '[{"logs":"9"}]'),
    ]


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        (lambda request: {"content": "9", "finish_reason": "length"}, "truncated"),
        (lambda request: {"refusal": "No, not 9."}, "refusal"),
        (lambda request: {"tool_calls": [{"name": "add"}]}, "turn_limit"),
    ],
)
def test_an_unfinished_answer_fails(provider, script, kind):
    provider(script=script)

    Eval([CASE], adapter="openai-responses", model="openai/m", checks="number", max_turns=2).run("run")

    assert [(row["status"], row["error_kind"]) for row in rows("run")] == [("failed", kind)]


def test_a_budget_needs_a_price(provider):
    server = provider()

    with pytest.raises(UsageError, match="no known price"):
        Eval([CASE], adapter="openai-responses", model="openai/m", checks="number", max_cost=1).run("run")

    assert not server.requests


def test_openais_own_client_reads_the_stand_in(provider):
    from openai import OpenAI

    provider(script=calls_add)
    with OpenAI(_strict_response_validation=True) as client:
        asked = client.responses.create(model="m", input="Add.")
        result = {"type": "function_call_output", "call_id": asked.output[0].call_id, "output": "9"}
        with client.responses.stream(model="m", input=[result], previous_response_id=asked.id) as stream:
            assert stream.get_final_response().output_text == "It is 9."


@pytest.mark.parametrize(
    ("kinds", "fees"),
    [
        (["code_interpreter", "code_interpreter", "file_search", "web_search", "mcp"], 0.03 + 0.0025 + 0.01),
        (["image_generation"], None),
    ],
)
def test_the_fees_for_hosted_tools_are_part_of_the_cost(provider, kinds, fees):
    items = [{"type": f"{kind}_call", "container_id": "one"} for kind in kinds]
    provider(script=lambda _: {"content": "9", "items": items, "usage": {"prompt_tokens": 1000}})

    Eval([CASE], adapter="openai-responses", model="openai/gpt-5", price="gpt-5=1,1", checks="number").run(
        "run"
    )

    [row] = rows("run")
    assert (row["input_tokens"], row["attempts"]) == (1000, 1)
    assert row["cost_usd"] == (fees and pytest.approx(0.001 + fees))
