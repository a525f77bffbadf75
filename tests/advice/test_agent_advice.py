"""Advice on what is tested, followed to the letter, gives the right rows."""

import json
import shlex
from pathlib import Path

import pytest

from support import advised
from support.advice import (
    HTTP,
    JUDGED,
    MODEL,
    NUMBER,
    PYTHON,
    ROUTED,
    A,
    advice,
    printed,
    routed,
    verdicts,
)
from support.advised import RIGHT
from support.hints import add, change, drop, move, paste, rewrite, swap, take

RECORDED = "run recorded.jsonl --out run --check number --agent recorded"
MCP_SERVER = Path(advised.__file__).with_name("mcp_server.py")


def mcp_file(command, *args):
    return rewrite("mcp.json", json.dumps({"mcpServers": {"a": {"command": command, "args": args}}}))


WHAT_IS_TESTED = [
    advice("nothing to test", NUMBER, take("--model", PROVIDER="openai", NAME="agent")),
    advice("nothing to test", NUMBER, add(f"--agent {A}:solve")),
    advice(
        "needs no adapter", [routed(adapter="anthropic"), ROUTED], routed(), take("--model", NAME="agent")
    ),
    advice(
        "needs no adapter", f"{NUMBER} --adapter anthropic", drop("--adapter"), take("--model", NAME="agent")
    ),
    advice("both name the agent", f"{PYTHON} --endpoint $URL", drop("--endpoint")),
    advice("both name the agent", f"{PYTHON} --endpoint $URL", drop("--agent")),
    advice(
        "same --model is given twice",
        f"{MODEL} --model openai/agent",
        drop("--model"),
        add("--repeats 2"),
        tries=2,
    ),
    advice(
        "same --system is given twice",
        f"{MODEL} --system Add --system Add",
        drop("--system"),
        add("--repeats 2"),
        tries=2,
    ),
    advice(
        "same variant is given twice",
        [rewrite("eval.yaml", "variants: [{system: Add}, {system: Add}]"), f"{MODEL} eval.yaml"],
        rewrite("eval.yaml", "variants: [{system: Add}]"),
        add("--repeats 2"),
        tries=2,
    ),
    advice("apply to a --model", f"{PYTHON} --system Add", drop("--system")),
    advice(
        "apply to an agent behind a URL",
        f"{PYTHON} --header a:b --adapter-option c=d",
        drop("--header"),
        drop("--adapter-option"),
    ),
    advice("recorded calls no model", f"{RECORDED} {JUDGED}", move("--model", "--judge-model")),
    advice("Recorded tries", f"{RECORDED} --repeats 2", drop("--repeats")),
    advice("starts with http://", f"{NUMBER} --agent $HOST", change("--agent http://$HOST")),
    advice(
        "solver chooses its own model",
        f"{NUMBER} --agent {A}:solver {JUDGED}",
        move("--model", "--judge-model"),
    ),
    advice("agent has no `model` parameter", f"{PYTHON} {JUDGED}", move("--model", "--judge-model")),
    advice(
        "has no `model` parameter", f"{NUMBER} --agent {A}:factory {JUDGED}", move("--model", "--judge-model")
    ),
    advice("asks for 'model'", f"{NUMBER} --agent {A}:factory_for_model", add("--model openai/agent")),
    advice("asks for `environment`", f"{PYTHON} --check {A}:has_desk", add(f"--environment {A}:Desk")),
    advice(
        "takes `environment`",
        f"{NUMBER} --agent {A}:uses_tool --tool {A}:desk_tool",
        add(f"--environment {A}:Desk"),
    ),
    advice(
        "has stopped answering",
        f"{NUMBER} --agent {A}:uses_tool --tool {A}:slow_tool --tool-timeout 0.05",
        add("--reuse"),
        change("--tool-timeout 30"),
    ),
    advice(
        "config's `tools`",
        [
            rewrite("eval.yaml", "adapter: anthropic\nadapter_options: {tools: [{name: slow_tool}]}"),
            f"{MODEL} eval.yaml",
        ],
        add(f"--tool {A}:slow_tool"),
    ),
    advice("answers cut off", f"{MODEL} --max-tokens 5", change("--max-tokens 50")),
    advice(
        "Use --system", f"{MODEL} --param system=Add", swap("--param system=Add", ""), add("--system Add")
    ),
    advice(
        "Name the model with",
        f"{MODEL} --param model=other",
        swap("--param model=other", ""),
        change("--model openai/other"),
    ),
    advice("for several tries", f"{MODEL} --param n=2", swap("--param n=2", ""), add("--repeats 2"), tries=2),
    advice(
        "an agent's own limit",
        f"{NUMBER} --agent {A}:asks_briefly --model openai/agent",
        swap("asks_briefly", "asks"),
    ),
    advice(
        "Mend it", [mcp_file("false"), f"{MODEL} --mcp-servers mcp.json"], mcp_file("python", str(MCP_SERVER))
    ),
]

HTTP_AGENTS = [
    advice("says how to talk", f"{PYTHON} --adapter http", drop("--adapter")),
    advice("says how to talk", f"{PYTHON} --adapter http", drop("--agent"), take("--agent", URL="$URL")),
    advice("needs the agent's URL", f"{NUMBER} --adapter streaming", take("--agent", URL="$URL/stream")),
    advice("adapter chooses its own model", f"{HTTP} {JUDGED}", move("--model", "--judge-model")),
    advice("has its own tools", f"{HTTP} --tool {A}:slow_tool", drop("--tool")),
    advice(
        "takes a model's name",
        [
            rewrite("eval.yaml", "model: {model: openai/agent, base_url: '$OPENAI'}"),
            f"{NUMBER} eval.yaml --adapter openai-responses",
        ],
        rewrite("eval.yaml", "model: openai/agent"),
        take("--agent", URL="$OPENAI"),
    ),
    advice(
        "Responses API is OpenAI's",
        f"{NUMBER} --adapter openai-responses --model anthropic/agent",
        drop("--model"),
        take("--model", NAME="agent"),
    ),
    advice("adapter needs a model", f"{NUMBER} --adapter openai-responses", take("--model", NAME="agent")),
    advice("For a stream", f"{HTTP}/stream", take("--adapter")),
    advice("takes another body", f"{HTTP}/question", take("--adapter-option")),
    advice("reply has no answer under", f"{HTTP}/nested", take("--adapter-option", PATH="data.said")),
    advice("only slow", f"{HTTP}/slow --timeout 0.05", change("--timeout 30")),
    advice("only slow", f"{HTTP}/slow --timeout 0.05", paste("resume"), add("--timeout 30")),
    advice("cannot name code", [routed(adapter=f"{A}:Adapter"), f"{ROUTED} --agent $URL"], take("--adapter")),
    advice(
        "cannot set the Host header",
        [routed(headers={"Host": "agent.test"}), f"{ROUTED} --agent $URL/?host"],
        routed(),
        add("--header 'Host: agent.test'"),
    ),
    advice(
        "a URL as an option",
        [routed(adapter_config={"base_url": "$URL"}), f"{ROUTED} --adapter {A}:Adapter"],
        routed(),
        add("--adapter-option base_url=$URL"),
    ),
    advice(
        "which only the case names",
        [routed(endpoint="$URL/?x-door", headers={"x-door": "Bearer ${AGENT_TOKEN}"}), ROUTED],
        take("--allow-origin"),
    ),
    advice(
        "reports them only when",
        f"{HTTP} --check forbidden_tools=delete",
        add("--reuse"),
        take("--adapter-option"),
    ),
    advice("not sent again", f"{HTTP}/flaky", paste("resume"), add("--resend")),
    advice(
        "The chain takes", f"{HTTP}/chain/invoke --adapter langserve", take("--adapter-option", NAME="sum")
    ),
]


@pytest.mark.parametrize("entry", WHAT_IS_TESTED + HTTP_AGENTS)
def test_following_the_advice_gives_the_right_rows(follow, entry):
    follow(*entry)


def test_a_header_that_the_config_keeps_from_another_server_is_given_as_advised(places):
    Path("eval.yaml").write_text(places("agent: $OPENAI\nheaders: {x-door: other}"))
    args = shlex.split(places(f"{HTTP}/?x-door eval.yaml"))
    printed(add("--header 'x-door: Bearer opens'")(args, printed(args)))

    assert verdicts("run") == RIGHT


def test_connect_finds_an_agent_once_it_is_given_the_key_as_it_says(places):
    message = printed(["connect", places("$URL/agent?authorization")])
    printed(paste("connect")([], message))
    printed(shlex.split(NUMBER))

    assert verdicts("run") == RIGHT
