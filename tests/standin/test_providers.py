"""evalmill against each strict provider, through the command."""

import json
from pathlib import Path

import pytest

from evalmill import load

MODELS = [
    ("openai", "openai/gpt-6-luna"),
    ("openai", "openai/gpt-6.2-sol"),
    ("openai", "openai/gpt-5.5-pro"),
    ("anthropic", "anthropic/claude-haiku-4-5"),
    ("anthropic", "anthropic/claude-opus-5-5"),
    ("gemini", "gemini/gemini-3.8-flash"),
    ("vllm", "hosted_vllm/qwen"),
    ("ollama", "ollama/qwen"),
    ("openrouter", "openrouter/openai/gpt-6.2-sol"),
    ("deepseek", "deepseek/deepseek-flash"),
    ("groq", "groq/openai/gpt-oss-20b"),
]
TOOL = 'def add(a: int, b: int) -> int:\n    """Add two numbers."""\n    return a + b\n'


def adds_twice(request):
    """Calls the tool in two turns if there is one. The usual replies do the rest."""
    names = [tool.get("function", tool).get("name") for tool in request.body.get("tools", ())]
    if "add" not in names:
        return None
    if sum(message["role"] == "assistant" for message in request.body["messages"]) < 2:
        return {"tool_calls": [{"name": "add", "arguments": {"a": 2, "b": 3}}]}
    return f"The answer is {request.prompt}."


@pytest.mark.parametrize(("name", "model"), MODELS)
def test_answers_tool_loops_and_verdicts_are_accepted_and_priced_as_billed(provider, evalmill, name, model):
    server = provider(strict=name, script=adds_twice)
    Path("tools.py").write_text(TOOL)
    Path("cases.jsonl").write_text(json.dumps({"input": "What is 2 + 3?", "expected": "5"}))
    system = "Take care. " * (100 if name == "ollama" else 2000)
    flags = ["--tool", "tools:add", "--system", system, "--check", "number", "--check", "judge"]
    done = evalmill("run", "cases.jsonl", "--model", model, *flags, "--out", "run")
    assert done.returncode == 0, done.stderr
    [row], stats = load("run").to_arrow().to_pylist(), server.stats()
    assert row["status"] == "passed", row
    assert (stats["agent_ok"], stats["judge_ok"], stats["refused"], stats["reasoning_dropped"]) == (
        3,
        1,
        0,
        0,
    )
    if stats["usd"]:
        assert row["cost_usd"] + row["judge_cost_usd"] == pytest.approx(stats["usd"])
