"""OpenAI's and Anthropic's batch endpoints. Each line of a batch is answered as an ordinary request is."""

import asyncio
import random
import re
import time
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from functools import partial
from urllib.parse import parse_qsl

from evalmill.standin.connection import Handler, Send
from evalmill.standin.exchange import Json, Request, Response, error, from_json, to_json
from evalmill.standin.formats import timestamp
from evalmill.standin.options import StandInOptions
from evalmill.standin.profiles import anthropic_type

_PATH = re.compile(r"/(messages/batches|batches|files)(?:/([\w-]+))?(/\w+)?$")
_ANTHROPIC_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_MAX_AT_OPENAI, _MAX_AT_ANTHROPIC = 50_000, 100_000
_DAY = 86400


@dataclass
class StoredBatch:
    """A batch that the stand-in was sent, and its progress."""

    id: str
    path: str
    """The endpoint that answers its lines."""
    bodies: dict[str, Json]
    """The requests' bodies, by custom id."""
    given: Json = field(default_factory=dict)
    """OpenAI's parameters, which it echoes."""
    created: float = field(default_factory=time.time)
    responses: dict[str, Response] = field(default_factory=dict)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_begun: bool = False
    is_cancelled: bool = False
    has_ended: bool = False
    failure: Json | None = None

    @property
    def at_anthropic(self) -> bool:
        return self.path == "/v1/messages"

    @property
    def succeeded(self) -> int:
        return sum(response.status == 200 for response in self.responses.values())


class BatchEndpoints:
    """The handlers of the batch and file endpoints, and the batches and files that they hold."""

    def __init__(self, options: StandInOptions, handle: Handler, count: dict[str, int]) -> None:
        self.latency = options.batch_latency
        """Seconds after which a new batch is worked through."""
        self._options = options
        self._handle = handle
        self._count = count
        self.files: dict[str, bytes] = {}
        self.by_id: dict[str, StoredBatch] = {}
        self._random = random.Random(options.seed)

    def release(self) -> None:
        """Work through the open batches now, and through later ones at once. Any thread may call it."""
        self.latency = 0
        for batch in [*self.by_id.values()]:
            batch.loop.call_soon_threadsafe(self._work_through, batch)

    def answer(self, request: Request) -> Response | None:
        """The response, or None if the path is not a batch or file endpoint's."""
        if self._options.no_batches or not (found := _PATH.search(request.path)):
            return None
        kind, name, action = found.groups("")
        batch = self.by_id.get(name)
        match request.method, kind, action:
            case "POST", "files", "" if not name:
                return self._upload(request)
            case "GET", "files", "/content" if name in self.files:
                return Response(body=self.files[name])
            case "POST", _, "" if not name:
                return (self._create_at_openai if kind == "batches" else self._create_at_anthropic)(request)
            case "GET", "batches" | "messages/batches", "" if not name:
                return self._list(kind != "batches", request)
            case "GET", _, "" if batch:
                return Response(body=self._describe(batch, request))
            case "POST", _, "/cancel" if batch:
                return self._cancel(batch, request)
            case "GET", _, "/results" if batch and batch.has_ended:
                return Response(body=self.files[batch.id])
        return error(404, "not_found_error", f"There is no {request.path}.")

    def _upload(self, request: Request) -> Response:
        boundary = request.headers["content-type"].partition("boundary=")[2].strip('"')
        form = {}
        for part in request.raw.split(f"--{boundary}".encode())[1:-1]:
            head, _, content = part[2:-2].partition(b"\r\n\r\n")
            form[BytesHeaderParser().parsebytes(head).get_param("name", "", "content-disposition")] = content
        name = f"file-standin{len(self.files)}"
        self.files[name] = form["file"]
        facts = {"bytes": len(form["file"]), "created_at": int(time.time()), "filename": f"{name}.jsonl"}
        purpose = form["purpose"].decode()
        return Response(
            body={"id": name, "object": "file", "purpose": purpose, "status": "processed"} | facts
        )

    def _create_at_openai(self, request: Request) -> Response:
        given = request.body
        lines = [from_json(line) for line in self.files[given["input_file_id"]].split(b"\n") if line]
        if given["completion_window"] != "24h":
            return error(400, "invalid_request_error", "The completion window must be 24h.")
        bodies = {line["custom_id"]: line["body"] for line in lines}
        batch = StoredBatch(f"batch_standin{len(self.by_id)}", given["endpoint"], bodies, given)
        queued = sum(len(other.bodies) for other in self.by_id.values() if not other.has_ended)
        room = self._options.batch_queue
        for code, is_at_fault in {
            "duplicate_custom_id": len(bodies) < len(lines),
            "maximum_requests_exceeded": len(lines) > _MAX_AT_OPENAI,
            "invalid_url": any((line["method"], line["url"]) != ("POST", batch.path) for line in lines),
            "mismatched_model": len({body.get("model") for body in bodies.values()}) != 1,
            "token_limit_exceeded": room is not None and queued + len(lines) > room,
        }.items():
            if is_at_fault:
                batch.failure = {"code": code, "message": f"The batch is refused: {code}.", "line": None}
        return self._accept(batch, request)

    def _create_at_anthropic(self, request: Request) -> Response:
        lines = request.body["requests"]
        bodies = {line["custom_id"]: line["params"] for line in lines}
        if "anthropic-version" not in request.headers:
            return error(400, "invalid_request_error", "The anthropic-version header is required.")
        if not (
            0 < len(bodies) == len(lines) <= _MAX_AT_ANTHROPIC and all(map(_ANTHROPIC_ID.fullmatch, bodies))
        ):
            return error(400, "invalid_request_error", "requests: too many, or a bad or repeated custom_id.")
        return self._accept(
            StoredBatch(f"msgbatch_standin{len(self.by_id)}", "/v1/messages", bodies), request
        )

    def _accept(self, batch: StoredBatch, request: Request) -> Response:
        self.by_id[batch.id] = batch
        if batch.failure:
            batch.has_ended = True
        else:
            self._count["batches"] += 1
            self._count["batch_requests"] += len(batch.bodies)
            batch.loop.call_later(self.latency, self._work_through, batch)
        return Response(body=self._describe(batch, request))

    def _cancel(self, batch: StoredBatch, request: Request) -> Response:
        if not batch.has_begun:
            batch.is_cancelled = True
            batch.loop.call_soon(self._work_through, batch)
        return Response(body=self._describe(batch, request))

    def _work_through(self, batch: StoredBatch) -> None:
        if batch.has_begun or batch.failure:
            return
        batch.has_begun = True
        most = self._options.batch_finishes
        names = self._shuffled(batch)[: (most or 0) if batch.is_cancelled else most]

        def note(name: str, response: Response) -> None:
            is_broken = not isinstance(response.body, dict) or (
                response.status < 300 and not response.is_success
            )
            batch.responses[name] = error(500, "api_error", "The request broke.") if is_broken else response
            if len(batch.responses) == len(names):
                self._end(batch)

        for name in names:
            send: Send = partial(note, name)
            self._handle(Request("POST", batch.path, {"x-batch-id": batch.id}, batch.bodies[name]), send)
        if not names:
            self._end(batch)

    def _shuffled(self, batch: StoredBatch) -> list[str]:
        return self._random.sample([*batch.bodies], len(batch.bodies))

    def _end(self, batch: StoredBatch) -> None:
        files: dict[str, list[str]] = {}
        for name in self._shuffled(batch):
            file, line = (_anthropic_line if batch.at_anthropic else _openai_line)(batch, name)
            files.setdefault(file, []).append(to_json({"custom_id": name, **line}) + "\n")
        self.files |= {file: "".join(lines).encode() for file, lines in files.items()}
        batch.has_ended = True

    def _list(self, at_anthropic: bool, request: Request) -> Response:
        query = dict(parse_qsl(request.query))
        names = [name for name, batch in reversed(self.by_id.items()) if batch.at_anthropic == at_anthropic]
        if after := query.get("after_id" if at_anthropic else "after"):
            names = names[names.index(after) + 1 :]
        page = names[: int(query.get("limit", 20))]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        data = [self._describe(self.by_id[name], request) for name in page]
        return Response(body={"object": "list", "data": data, "has_more": len(names) > len(page)} | ends)

    def _describe(self, batch: StoredBatch, request: Request) -> Json:
        if batch.at_anthropic:
            return _anthropic_batch(batch, request.headers.get("host", ""))
        files = {kind: f"file-{batch.id}-{kind}" for kind in ("output", "error")}
        counts = {"completed": batch.succeeded, "failed": len(batch.responses) - batch.succeeded}
        return {
            **batch.given,
            "id": batch.id,
            "object": "batch",
            "created_at": int(batch.created),
            "status": _openai_status(batch),
            "errors": batch.failure and {"object": "list", "data": [batch.failure]},
            "request_counts": {"total": len(batch.bodies), **counts},
            **{f"{kind}_file_id": name if name in self.files else None for kind, name in files.items()},
        }


def _openai_status(batch: StoredBatch) -> str:
    if batch.failure:
        return "failed"
    if batch.is_cancelled:
        return "cancelled" if batch.has_ended else "cancelling"
    if not batch.has_ended:
        return "in_progress"
    return "completed" if len(batch.responses) == len(batch.bodies) else "expired"


def _openai_line(batch: StoredBatch, name: str) -> tuple[str, Json]:
    """The file that a request's result belongs in, and its line."""
    response, line_id = batch.responses.get(name), f"batch_req_{name}"
    if response is None:
        cause = {"code": f"batch_{'cancelled' if batch.is_cancelled else 'expired'}", "message": "Not run."}
        return f"file-{batch.id}-error", {"id": line_id, "response": None, "error": cause}
    sent = {"status_code": response.status, "request_id": line_id, "body": response.body}
    kind = "output" if response.status == 200 else "error"
    return f"file-{batch.id}-{kind}", {"id": line_id, "response": sent, "error": None}


def _anthropic_line(batch: StoredBatch, name: str) -> tuple[str, Json]:
    response = batch.responses.get(name)
    if response is None:
        return batch.id, {"result": {"type": "canceled" if batch.is_cancelled else "expired"}}
    if response.status == 200:
        return batch.id, {"result": {"type": "succeeded", "message": response.body}}
    assert isinstance(response.body, dict)
    cause = response.body.get("error", {}) | {"type": anthropic_type(response.status)}
    return batch.id, {"result": {"type": "errored", "error": {"type": "error", "error": cause}}}


def _anthropic_batch(batch: StoredBatch, host: str) -> Json:
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    if batch.has_ended:
        counts |= {"succeeded": batch.succeeded, "errored": len(batch.responses) - batch.succeeded}
        counts["canceled" if batch.is_cancelled else "expired"] = len(batch.bodies) - len(batch.responses)
    else:
        counts["processing"] = len(batch.bodies)
    status = "ended" if batch.has_ended else "canceling" if batch.is_cancelled else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": status,
        "request_counts": counts,
        "created_at": timestamp(batch.created),
        "expires_at": timestamp(batch.created + _DAY),
        "results_url": f"http://{host}/v1/messages/batches/{batch.id}/results" if batch.has_ended else None,
    }
