"""A check of each provider itself, for a few cents: `pytest -m live`. It skips those whose key is not set."""

import os

import pytest

from evalmill import Eval
from support.driving import rows

MODELS = {
    "openai": "gpt-6-luna",
    "anthropic": "claude-haiku-5-5",
    "gemini": "gemini-3.5-flash-lite",
    "openrouter": "openai/gpt-6.2-sol",
    "deepseek": "deepseek-flash",
    "groq": "openai/gpt-oss-20b",
}
MAX_COST = 0.03
# Read on import, since each test starts with the keys removed.
KEYS = {name: os.environ.get(f"{name.upper()}_API_KEY") for name in MODELS}
CODE = "4817"


def door_code(room: str) -> str:
    """Look up the code of a room's door."""
    return CODE


def check_provider(name):
    model = f"{name}/{os.environ.get(f'EVALMILL_LIVE_{name.upper()}', MODELS[name])}"
    options = {"model": model, "max_cost": MAX_COST, "retries": 2, "timeout": 90}
    sums = [{"input": "What is 12 + 7?", "expected": "19"}]
    doors = [{"input": "Look up the door code of room A with your tool, and tell me.", "expected": CODE}]
    runs = {
        "plain": Eval(sums, checks=["number", "judge"], **options).run("plain"),
        "tools": Eval(doors, checks="contains", tools=[door_code], **options).run("tools"),
    }
    for folder, run in runs.items():
        assert run.summary["stopped"] is None
        [row] = rows(folder)
        assert row["status"] == "passed", row
        assert row["input_tokens"] > 0 and row["output_tokens"] > 0 and row["served_model"]
        assert 0 < row["cost_usd"] <= run.summary["spend"]["cost_usd"] <= MAX_COST
    assert [run.summary["spend"]["calls"] >= 2 for run in runs.values()] == [True, True]


@pytest.mark.live
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", MODELS)
def test_the_provider_answers_uses_a_tool_judges_and_is_priced(name, monkeypatch):
    if not KEYS[name]:
        pytest.skip(f"{name.upper()}_API_KEY is not set.")
    monkeypatch.setenv(f"{name.upper()}_API_KEY", KEYS[name])
    check_provider(name)


@pytest.mark.parametrize("name", MODELS)
def test_that_check_passes_on_the_strict_stand_in(name, provider):
    def script(request):
        if not request.body.get("tools"):
            return None
        if CODE in str(request.body["messages"]):
            return f"It is {CODE}."
        function = {"name": "door_code", "arguments": '{"room": "A"}'}
        return {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}

    server = provider(strict=name, script=script)
    check_provider(name)
    assert len(server.requests) == 4
