"""An OpenAI-compatible endpoint on loopback, through which one task's framework reaches `ctx.chat`."""

import asyncio
import secrets
import socket
import time
from typing import Any

from aiohttp import web

from evalmill._util.clock import LOOK_EVERY_S
from evalmill._util.jsonio import encode, loads
from evalmill.context import Context
from evalmill.errors import Rejected, TaskError, UsageError
from evalmill.frameworks.endpoints import Endpoint
from evalmill.models import qualify
from evalmill.models.streaming import completion_events
from evalmill.records import Reply

MAX_REQUEST_BYTES = 64 * 2**20


class EndpointServer:
    """One task's endpoint, open for as long as its `async with` block lasts."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._key = secrets.token_urlsafe(24)
        self.error: Exception | None = None
        self._undelivered: dict[asyncio.Task[Reply], tuple[bytes, web.BaseRequest]] = {}

    async def open(self) -> Endpoint:
        self._server = web.Server(self._handle, access_log=None)
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._listening = await asyncio.get_running_loop().create_server(self._server, sock=listener)
        return Endpoint(url, self._key)

    __aenter__ = open

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        self.raise_error(error)

    def close(self) -> None:
        self._listening.close()
        for call in self._undelivered:
            call.cancel()
        for connection in self._server.connections:
            connection.force_close()

    def close_with_task(self) -> None:
        """Close once the task is over, since a conversation's last turn does not know that it is the last."""
        if self._ctx.is_over:
            self.close()
        else:
            asyncio.get_running_loop().call_later(LOOK_EVERY_S, self.close_with_task)

    def raise_error(self, error: BaseException | None) -> None:
        """Raise what went wrong in a call. The framework saw only an HTTP error, and may have swallowed it."""
        if self.error and isinstance(error, Exception | None):
            raise self.error

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return _refusal(401, "This endpoint serves one task, and takes only that task's key.")
        try:
            raw = await request.clone(client_max_size=MAX_REQUEST_BYTES).read()
            body = _chat_request(request, raw)
            reply = await self._reply(request, raw, body)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(413, f"A request may have up to {MAX_REQUEST_BYTES:,} bytes.")
        except Rejected as rejection:
            return _refusal(400, rejection.message)
        except (TaskError, UsageError) as error:
            self.error = self.error or error
            return _refusal(400, str(error))
        completion = _completion(body["model"], reply)
        if body.get("stream"):
            return web.Response(text="".join(completion_events(completion)), content_type="text/event-stream")
        return web.Response(body=encode(completion), content_type="application/json")

    async def _reply(self, request: web.BaseRequest, raw: bytes, body: dict[str, Any]) -> Reply:
        """The model's reply. A client that tires of waiting and asks again gets the call under way."""
        dropped = (
            call for call, (sent, asker) in self._undelivered.items() if sent == raw and _has_left(asker)
        )
        call = next(dropped, None) or asyncio.create_task(self._chat(body))
        self._undelivered[call] = raw, request
        try:
            return await asyncio.shield(call)
        finally:
            if call.done() and not _has_left(request):
                self._undelivered.pop(call, None)

    async def _chat(self, body: dict[str, Any]) -> Reply:
        params = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        return await self._ctx.chat(full_name(params.pop("model")), params.pop("messages"), **params)


def full_name(model: str) -> str:
    """The model's name with its provider, which is OpenAI unless the name says otherwise."""
    try:
        return qualify(model)
    except UsageError:
        return qualify(model, "openai")


def _has_left(request: web.BaseRequest) -> bool:
    return request.transport is None or request.transport.is_closing()


def _chat_request(request: web.BaseRequest, raw: bytes) -> dict[str, Any]:
    if (request.method, request.path) != ("POST", "/v1/chat/completions"):
        raise UsageError(
            f"The agent asked evalmill's endpoint for {request.method} {request.path}, but it serves only chat "
            "completions. Use the framework's Chat Completions model, not its Responses or embeddings one."
        )
    try:
        body = loads(raw)
    except ValueError as error:
        raise Rejected("bad_request", f"The request is not JSON: {error}") from None
    match body:
        case {"n": int(count)} if count > 1:
            raise UsageError("evalmill's endpoint gives one choice a call. Leave `n` out, and call it again.")
        case {"model": str(), "messages": [*messages]} if all(isinstance(each, dict) for each in messages):
            return dict(body)
    raise Rejected("bad_request", "A request needs a `model` and a list of `messages`.")


def _completion(model: str, reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    counts = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": (usage.input_tokens or 0) + (usage.output_tokens or 0),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens or 0},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": reply.message, "finish_reason": reply.finish_reason or "stop"}],
        # Frameworks crash without counts. The trace has the call's own usage, where unknown stays unknown.
        "usage": counts | {name: 0 for name, count in counts.items() if count is None},
    }


def _refusal(status: int, message: str) -> web.Response:
    """An error response. It is a 4xx, since all retrying has been done."""
    error = {"error": {"type": "invalid_request_error", "message": message}}
    return web.Response(status=status, body=encode(error), content_type="application/json")
