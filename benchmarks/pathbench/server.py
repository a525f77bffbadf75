"""The stand-in's script: every model, and an agent for each HTTP protocol. It counts the calls itself."""

import json
import re

from evalmill.standin import Request, Response
from evalmill.standin.exchange import text_of
from pathbench.inputs import LONG, SHORT, WRONG_ONE_IN, answer, prose

REVOKED_KEY = "sk-revoked-0123456789"
_SUM = re.compile(r"What is (\d+) \+ (\d+)\?")
_PIECE = 16

calls = 0


def script(request: Request) -> str | dict | Response:
    global calls
    if request.method == "GET":
        gets = {"/calls": {"calls": calls}, "/langserve/input_schema": {"title": "Input", "type": "string"}}
        return Response(body=gets[request.path]) if request.path in gets else Response(404)
    if request.headers.get("authorization", "").endswith(REVOKED_KEY):
        return Response(401)
    calls += 1
    if request.path == "/threads":
        return Response(body={"thread_id": f"thread-{calls}"})
    if request.model:
        return _model(request)
    a, b = map(int, _SUM.search(request.raw.decode()).groups())
    return _agent(request, a, b)


def _model(request: Request) -> str | dict:
    """Its name says what it does. `tools-N` calls `add` N times before each answer."""
    name, messages = request.model.rpartition("/")[2], request.body["messages"]
    asked = next(filter(None, (_SUM.search(text_of(said.get("content"))) for said in messages)))
    a, b = map(int, asked.groups())
    if name == "judge":
        return json.dumps({"reasoning": prose(a, SHORT), "score": float(a % WRONG_ONE_IN > 0)})
    if name == "customer":
        return prose(a + len(messages), SHORT)
    text = answer(a, b, LONG if name == "long" else SHORT)
    if not name.startswith("tools-"):
        return text
    roles = [said["role"] for said in messages]
    if any(tool["function"]["name"] == "final_answer" for tool in request.body["tools"]):  # smolagents
        return _call("final_answer", answer=text) if "assistant" in roles else _call("add", a=a, b=b)
    made = roles[::-1].index("user") // 2
    return text if made == int(name.removeprefix("tools-")) else _call("add", a=a + made, b=b)


def _call(name: str, **arguments: object) -> dict:
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def _agent(request: Request, a: int, b: int) -> Response:
    text, usage = answer(a, b), {"input_tokens": 60, "output_tokens": 55}
    step = {"tool": "add", "parameters": {"a": a, "b": b}, "output": a + b}
    match request.path.split("/")[1]:
        case "http":
            return Response(body={"output": text, "steps": [step], "usage": usage})
        case "langserve":
            return Response(body={"output": {"type": "ai", "content": text, "usage_metadata": usage}})
        case "crewai":
            tasks = [{"description": "Add them.", "agent": "adder", "raw": text}]
            return Response(body={"raw": text, "tasks_output": tasks, "token_usage": usage})
        case "streaming":
            tokens = ({"type": "token", "text": text[at : at + _PIECE]} for at in range(0, len(text), _PIECE))
            return _events(("message", event) for event in [*tokens, {"type": "usage", **usage}])
    asked = {"type": "human", "id": "1", "content": request.body["input"]["messages"][-1]["content"]}
    said = {"type": "ai", "id": "2", "content": text, "usage_metadata": usage}
    return _events(
        [
            ("values", {"messages": [asked]}),
            ("updates", {"agent": {"messages": [said]}}),
            ("values", {"messages": [asked, said]}),
        ]
    )


def _events(events) -> Response:
    body = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in events)
    return Response(body=body, headers={"content-type": "text/event-stream"})
