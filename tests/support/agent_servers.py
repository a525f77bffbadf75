"""Agents on loopback: a scriptable HTTP server, and one pretend agent behind each protocol."""

import json
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@dataclass
class Raw:
    """A reply in full. A list is streamed piece by piece, with a pause for each number in it."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False


NOT_FOUND = Raw({"detail": "Not Found"}, 404)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.loads(raw) if raw else None
        request = SimpleNamespace(method=self.command, path=path, query=query, headers=headers, body=body)
        self.server.requests.append(request)
        reply = self.server.script(request)
        with suppress(OSError):
            self._send(reply if isinstance(reply, Raw) else Raw(json.dumps(reply)))

    do_GET = do_POST

    def _send(self, reply):
        self.send_response(reply.status)
        for name, value in ({"content-type": "application/json"} | reply.headers).items():
            self.send_header(name, value)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in reply.body if isinstance(reply.body, list) else [reply.body]:
            if isinstance(piece, float):
                time.sleep(piece)
            elif piece:
                data = json.dumps(piece) if isinstance(piece, dict) else piece
                data = data.encode() if isinstance(data, str) else data
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = reply.cut
        if not reply.cut:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`script` gets each request, and returns JSON data or a Raw."""

    request_queue_size = 256

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = script, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        import sys
        import traceback

        if not isinstance(sys.exception(), ConnectionError):
            traceback.print_exc()

    @property
    def posts(self):
        return [request for request in self.requests if request.method == "POST"]


def held_port():
    """A socket that holds a port and refuses connections, so that nothing else can answer there."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def sse(*events):
    """From data, or from pairs of a name and data."""
    named = (event if isinstance(event, tuple) else (None, event) for event in events)
    pieces = [
        (f"event: {name}\r\n" if name else "")
        + ("" if data is None else f"data: {json.dumps(data)}\r\n")
        + "\r\n"
        for name, data in named
    ]
    return Raw(pieces, headers={"content-type": "text/event-stream"})


def lines(*events):
    return Raw(
        [json.dumps(event) + "\n" for event in events], headers={"content-type": "application/x-ndjson"}
    )


@dataclass
class Deed:
    """What the pretend agent does about one message."""

    text: str = ""
    uses_tool: bool = False
    counts: bool = True
    error: str | None = None


TOOL, ARGUMENTS, RESULT = "lookup", {"city": "Paris"}, "sunny"
TOKENS = {"input_tokens": 1000, "output_tokens": 200}


class Protocol:
    """`mind` gets what the user has said so far, and returns a Deed or a Raw."""

    adapter, path, options = "http", "/agent", {}
    streams = False

    def __init__(self, mind):
        self.mind, self.heard, self.threads = mind, [], {}

    def __call__(self, request):
        if request.method == "GET" or request.path != self.path:
            return self.elsewhere(request)
        return self.respond(self.said(request.body), request.body)

    def respond(self, said, body):
        self.heard.append(said[-1])
        deed = self.mind(said)
        if isinstance(deed, Raw):
            return deed
        return self.failure(deed.error) if deed.error else self.reply(deed, said, body)

    def elsewhere(self, request):
        return NOT_FOUND

    def said(self, body):
        return [*asked(body["context"].get("conversation_history", [])), body["query"]]

    def failure(self, error):
        return {"output": "Paris, surely", "error": error}

    def reply(self, deed, said, body):
        step = {"id": "c1", "name": "A step", "tool": TOOL, "parameters": ARGUMENTS, "output": RESULT}
        return {
            "output": deed.text,
            "steps": [step] * deed.uses_tool,
            "tokens": TOKENS if deed.counts else None,
        }


def asked(messages):
    return [
        each["content"] for each in messages if (each.get("role") or each.get("type")) in ("user", "human")
    ]


def graph_messages(deed, said):
    """A graph's state holds the earlier turns too."""
    nothing = {"input_tokens": 0, "output_tokens": 0}
    halves = (
        {name: count // (1 + deed.uses_tool) for name, count in TOKENS.items()} if deed.counts else nothing
    )
    call = {"type": "ai", "content": "", "tool_calls": [{"id": "c1", "name": TOOL, "args": ARGUMENTS}]}
    result = {"type": "tool", "tool_call_id": "c1", "name": TOOL, "content": RESULT}
    earlier = [
        message
        for text in said[:-1]
        for message in (
            {"type": "human", "content": text},
            call,
            result,
            {"type": "ai", "content": "Earlier."},
        )
    ]
    steps = [call | {"usage_metadata": halves}, result] * deed.uses_tool
    answer = {"type": "ai", "content": deed.text, "usage_metadata": halves}
    return [*earlier, {"type": "human", "content": said[-1]}, *steps, answer]


class Templated(Protocol):
    options = {  # noqa: RUF012
        "request": {"ask": {"text": "{{query}}", "before": "{{history}}"}},
        "response": {
            "output": "data.replies[0].say",
            "error": "data.problem",
            "tool_calls": "data.used[].{name: what, arguments: given, result: got}",
            "input_tokens": "bill.read",
            "output_tokens": "bill.written",
        },
    }

    def said(self, body):
        return [*asked(body["ask"]["before"]), body["ask"]["text"]]

    def failure(self, error):
        return {"data": {"problem": error, "replies": [{"say": "Paris, surely"}]}}

    def reply(self, deed, said, body):
        used = [{"what": TOOL, "given": ARGUMENTS, "got": RESULT}] * deed.uses_tool
        bill = {"read": 1000, "written": 200} if deed.counts else None
        return {"data": {"replies": [{"say": deed.text}], "used": used}, "bill": bill}


class JsonLines(Protocol):
    adapter, path, streams, framed = "streaming", "/api/unifiedchat", True, staticmethod(lines)

    def said(self, body):
        return [*asked(body.get("conversation_history", [])), body["message"]]

    def failure(self, error):
        return self.framed({"type": "token", "data": {"token": "Paris"}}, {"type": "error", "error": error})

    def reply(self, deed, said, body):
        call = {"type": "tool_call", "data": {"name": TOOL, "args": ARGUMENTS}}
        half = {"type": "usage", "data": {name: count // 2 for name, count in TOKENS.items()}}
        return self.framed(
            {"type": "start", "message": "Starting"},
            *[half] * deed.counts,
            *[call, {"type": "tool_result", "data": {"result": RESULT}}] * deed.uses_tool,
            *({"type": "token", "data": {"token": piece}} for piece in (deed.text[:3], deed.text[3:])),
            *[half] * deed.counts,
        )


class ServerSent(JsonLines):
    path, framed = "/agent/stream", staticmethod(sse)


class Graph(Protocol):
    adapter, path = "langgraph", "/api/chat"

    def said(self, body):
        return asked(body["messages"])

    def failure(self, error):
        return {"__error__": {"error": "Error", "message": error}}

    def reply(self, deed, said, body):
        return {"messages": graph_messages(deed, said)}


class StreamedGraph(Graph):
    options, streams = {"streaming": True}, True

    def failure(self, error):
        return sse({"type": "message", "content": "Paris"}, {"type": "error", "message": error})

    def reply(self, deed, said, body):
        return sse(
            *[{"type": "step", "tool": TOOL, "parameters": ARGUMENTS, "content": RESULT}] * deed.uses_tool,
            *({"type": "message", "content": piece} for piece in (deed.text[:3], deed.text[3:])),
            *[{"type": "usage", **TOKENS}] * deed.counts,
        )


class GraphServer(Graph):
    path = ""

    def elsewhere(self, request):
        _, _, thread, *rest = [*request.path.split("/"), None, None]
        if request.path in ("/ok", "/info"):
            return {"ok": True}
        if request.path == "/assistants/search":
            return [{"graph_id": "helper"}]
        if request.path == "/threads":
            self.threads[made := uuid.uuid4().hex] = []
            return {"thread_id": made}
        if thread not in self.threads:
            return NOT_FOUND
        if rest[0] == "state":
            return {"checkpoint": {"checkpoint_id": str(len(self.threads[thread]))}}
        kept = self.threads[thread][: int(request.body.get("checkpoint_id", 99))]
        self.threads[thread] = [*kept, *asked(request.body["input"]["messages"])]
        return self.respond(self.threads[thread], request.body)

    def failure(self, error):
        state = {"messages": [{"type": "human", "content": "Paris?"}]}
        return sse(("values", state), ("error", {"error": "Error", "message": error}))

    def reply(self, deed, said, body):
        return sse(("metadata", {"run_id": "r"}), ("values", {"messages": graph_messages(deed, said)}))


class Chain(Protocol):
    adapter, path = "langserve", "/chain/invoke"

    def elsewhere(self, request):
        schema = {"title": "Input", "type": "object", "properties": {"messages": {"type": "array"}}}
        return schema if request.path == "/chain/input_schema" else NOT_FOUND

    def said(self, body):
        return asked(body["input"]["messages"])

    def failure(self, error):
        return {"output": {"error": error}}

    def reply(self, deed, said, body):
        return {"output": {"messages": graph_messages(deed, said)}, "metadata": {"run_id": "r"}}


class StreamedChain(Chain):
    path = "/chain/stream"

    def failure(self, error):
        return sse(("data", "Paris"), ("error", {"message": error}))

    def reply(self, deed, said, body):
        updates = (("data", {"node": {"messages": [each]}}) for each in graph_messages(deed, said[-1:])[1:])
        return sse(("metadata", {"run_id": "r"}), *updates, ("end", None))


class Crew(Protocol):
    adapter, path = "crewai", "/crew"

    def said(self, body):
        return [*asked(body["inputs"].get("conversation_history", [])), body["inputs"]["query"]]

    def reply(self, deed, said, body):
        task = {"id": "t1", "tool": TOOL, "inputs": ARGUMENTS, "output": RESULT, "status": "completed"}
        counts = {"prompt_tokens": 1000, "completion_tokens": 200} if deed.counts else {}
        return {
            "result": deed.text,
            "tasks": [task] * deed.uses_tool,
            "usage_metrics": {"total_tokens": 1200, **counts},
        }


class HostedCrew(Crew):
    path = "/kickoff"

    def elsewhere(self, request):
        if request.path == "/inputs":
            return {"inputs": ["query"]}
        statuses = self.threads.get(request.path.removeprefix("/status/"))
        return NOT_FOUND if not statuses else statuses.pop(0) if len(statuses) > 1 else statuses[0]

    def _later(self, status):
        self.threads[kickoff := uuid.uuid4().hex] = [{"state": "STARTED", "result": None}, status]
        return {"kickoff_id": kickoff}

    def failure(self, error):
        return self._later({"status": "error", "error": error})

    def reply(self, deed, said, body):
        return self._later({"state": "SUCCESS", "status": "Task is done", **super().reply(deed, said, body)})


class Responses(Protocol):
    adapter, path, options = "openai-responses", "/v1/responses", {"model": "m"}

    def said(self, body):
        return [*self.threads.get(body.get("previous_response_id"), []), *asked(body["input"])]

    def failure(self, error):
        return {"status": "failed", "error": {"message": error}, "output": []}

    def reply(self, deed, said, body):
        self.threads[made := uuid.uuid4().hex] = said
        call = {"type": "mcp_call", "name": TOOL, "arguments": json.dumps(ARGUMENTS), "output": RESULT}
        message = {"type": "message", "content": [{"type": "output_text", "text": deed.text}]}
        output = [*[call] * deed.uses_tool, message]
        return {"id": made, "status": "completed", "output": output, "usage": TOKENS if deed.counts else None}


class Assistant(Responses):
    adapter, options = "openai-assistants", {"model": "m", "instructions": "Help."}


class EvalViewAdapter:
    """A user's class, with an HTTP client of its own and a trace in EvalView's form."""

    def __init__(self, endpoint, headers=None, timeout=30):
        self.endpoint, self.headers, self.timeout = endpoint, headers, timeout

    async def execute(self, query, context=None):
        import aiohttp

        async with (
            aiohttp.ClientSession(headers=self.headers, raise_for_status=True) as session,
            session.post(
                self.endpoint, json={"query": query, "context": context}, allow_redirects=False
            ) as response,
        ):
            reply = await response.json()
        if "output" not in reply:
            return reply
        if reply.get("error"):
            raise RuntimeError(reply["error"])
        steps = [
            SimpleNamespace(
                step_id="s",
                step_name="A step",
                tool_name=step["tool"],
                parameters=step["parameters"],
                output=step["output"],
                success=True,
            )
            for step in reply["steps"]
        ]
        metrics = SimpleNamespace(total_cost=0.0, total_latency=1.0, total_tokens=reply["tokens"])
        return SimpleNamespace(session_id="s", steps=steps, final_output=reply["output"], metrics=metrics)


class Own(Protocol):
    adapter = "support.agent_servers:EvalViewAdapter"


PROTOCOLS = [
    *(Protocol, Templated, JsonLines, ServerSent, Graph, StreamedGraph, GraphServer, Chain, StreamedChain),
    *(Crew, HostedCrew, Responses, Assistant, Own),
]
