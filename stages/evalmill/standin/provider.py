"""The stand-in's behaviour: routes, credit, quota, faults, latency, and its own count of them."""

import asyncio
import random
import time
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial

from evalmill.standin.answers import Answers, verdict, wants_verdict
from evalmill.standin.batches import BatchEndpoints
from evalmill.standin.connection import Handler, Send
from evalmill.standin.exchange import Json, Request, Response, Script, error, text_of
from evalmill.standin.formats import AnthropicMessages, OpenAIChat, WireFormat
from evalmill.standin.options import StandInOptions
from evalmill.standin.quota import Quota
from evalmill.standin.responses import OpenAIResponses

REQUESTS_KEPT = 1000
COUNTS = (
    *("requests", "ok", "throttled", "faults", "no_credit", "peak_in_flight"),
    *("agent_ok", "judge_ok", "agent_repeats", "judge_repeats"),
    *("batches", "batch_requests"),
)
FAULTS = (
    *(error(status, "overloaded_error", "The stand-in broke on purpose.") for status in (500, 503, 529)),
    Response(502, "<html><body>Bad Gateway</body></html>", {"content-type": "text/html"}),
    Response(drop=True),
    Response(body={"id": "a reply that breaks off"}, cut=True),
)


class ScriptError(Exception):
    """The script raised. Its exception is the cause."""


class SimulatedProvider:
    """Answers the stand-in's requests. All of it runs in the server's thread."""

    def __init__(self, options: StandInOptions, script: Script | None = None) -> None:
        self.routes: dict[tuple[str, str], Handler] = {
            ("GET", "/stats"): lambda _, send: send(Response(body=self.stats())),
            ("POST", "/chat/completions"): partial(self._chat, OpenAIChat()),
            ("POST", "/messages"): partial(self._chat, AnthropicMessages()),
            ("POST", "/responses"): OpenAIResponses(self._chat),
        }
        """Handlers by method and the end of the path, so that a client may put any prefix before it."""
        self.requests: deque[Json] = deque(maxlen=REQUESTS_KEPT)
        self.script_error: BaseException | None = None
        self._options = options
        self.script = script
        self._answers = Answers(options.pad, options.replay)
        self._random = random.Random(options.seed)
        self._quotas: dict[str, Quota] = defaultdict(lambda: Quota(options.rpm, options.tpm, options.burst))
        self._count = dict.fromkeys(COUNTS, 0)
        self.batches = BatchEndpoints(options, self.handle, self._count)
        self._answered: set[int] = set()
        self._in_flight = 0
        self._first = self._last = 0.0

    def stats(self) -> dict[str, float]:
        return {**self._count, "busy_s": round(max(0.0, self._last - self._first), 3)}

    def handle(self, request: Request, send: Send) -> None:
        if request.body:
            self.requests.append(request.body)
        try:
            self._route(request, send)
        except ScriptError as failure:
            self.script_error = self.script_error or failure.__cause__
            send(error(500, "api_error", f"The stand-in's script raised {failure.__cause__!r}."))
        except Exception as cause:  # bodies are not validated first, so a malformed one fails anywhere
            send(error(400, "invalid_request_error", f"The stand-in cannot answer this request: {cause!r}."))

    def _route(self, request: Request, send: Send) -> None:
        for (method, ending), handler in self.routes.items():
            if request.method == method and request.path.endswith(ending):
                handler(request, send)
                return
        if answer := self.batches.answer(request):
            send(answer)
            return
        # Any other path is the script's, which must return a whole Response.
        response = self._run_script(request)
        if not isinstance(response, Response):
            response = error(404, "not_found_error", f"The stand-in has no {request.method} {request.path}.")
        asyncio.get_running_loop().call_later(response.delay, send, response)

    def _chat(self, wire: WireFormat, request: Request, send: Send) -> None:
        if not (request.body.get("messages") and request.model):
            send(error(400, "invalid_request_error", "The body must be JSON with a model and messages."))
            return
        texts = [text_of(message.get("content")) for message in request.body["messages"]]
        conversation, prompt = "".join(texts), texts[-1]
        tokens_in = len(conversation) // 4 + 4
        refusal, headers = self._admit(wire, request, tokens_in)
        if refusal:
            send(refusal)
            return
        judging = wants_verdict(request, conversation)
        scripted = self._run_script(request)
        message = scripted.message if isinstance(scripted, Response) else scripted
        if message is None:
            message = verdict(request, prompt) if judging else self._answers.answer(request, prompt)
        message = {"content": message} if isinstance(message, str) else message
        reply = wire.reply(self._count["requests"], request.model, message, tokens_in)
        response = Response(200, reply, headers)
        if request.body.get("stream"):
            events = "".join(wire.events(reply))
            response = Response(200, events, headers | {"content-type": "text/event-stream"})
        if isinstance(scripted, Response):
            response = _overlay(scripted, response)
        self._deliver(response, send, "judge" if judging else "agent", hash((request.model, prompt)))

    def _admit(self, wire: WireFormat, request: Request, tokens_in: int) -> tuple[Response | None, Json]:
        """The response that turns this request away, if any, and the rate-limit headers."""
        options, count = self._options, self._count
        count["requests"] += 1
        self._first = self._first or time.monotonic()
        if options.credit is not None and count["ok"] + self._in_flight >= options.credit:
            count["no_credit"] += 1
            return error(429, "insufficient_quota", "The account has no credit left."), {}
        price = wire.price(request.body, tokens_in)
        admitted, headers = self._quotas[request.model].charge(price, wire.limit_headers)
        if options.no_headers:
            headers = {}
        if not admitted or (options.slots is not None and self._in_flight >= options.slots):
            count["throttled"] += 1
            return error(429, "rate_limit_exceeded", "Rate limit reached.", headers), headers
        if self._random.random() < options.faults:
            count["faults"] += 1
            return self._random.choice(FAULTS), headers
        return None, headers

    def _run_script(self, request: Request) -> str | Json | Response | None:
        try:
            return self.script(request) if self.script else None
        except BaseException as cause:  # pytest's own failures are not Exceptions
            raise ScriptError from cause

    def _deliver(self, response: Response, send: Send, role: str, key: int) -> None:
        self._in_flight += 1
        self._count["peak_in_flight"] = max(self._count["peak_in_flight"], self._in_flight)
        delay = response.delay
        if self._options.latency:
            delay += self._options.latency * self._random.lognormvariate(0, self._options.spread)
        if delay:
            asyncio.get_running_loop().call_later(delay, self._land, response, send, role, key)
        else:
            self._land(response, send, role, key)

    def _land(self, response: Response, send: Send, role: str, key: int) -> None:
        count = self._count
        self._in_flight -= 1
        if response.is_success:
            self._last = time.monotonic()
            count["ok"] += 1
            count[f"{role}_ok"] += 1
            if not self._options.no_repeats:
                count[f"{role}_repeats"] += key in self._answered
                self._answered.add(key)
        else:
            count["throttled" if response.status == 429 else "faults"] += 1
        send(response)


def _overlay(wanted: Response, usual: Response) -> Response:
    """A script's response, completed from the one that the stand-in would have sent."""
    body = wanted.body
    if body is None and wanted.status < 300:
        body = usual.body
    elif body is None:
        code = "rate_limit_exceeded" if wanted.status == 429 else "api_error"
        body = error(wanted.status, code, f"The stand-in's script sent a {wanted.status}.").body
    return replace(wanted, body=body, headers={**usual.headers, **wanted.headers})
