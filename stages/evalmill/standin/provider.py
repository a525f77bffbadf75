"""The stand-in's behaviour: routes, credit, quota, faults, latency, and its own count of them."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from evalmill._util.jsonio import dumps
from evalmill.standin import delivery
from evalmill.standin.answers import Answers, verdict, wants_verdict
from evalmill.standin.batches import BatchEndpoints
from evalmill.standin.bill import Bill
from evalmill.standin.cache import PromptCache, Use, blocks_of
from evalmill.standin.chat import OpenAIChat
from evalmill.standin.connection import Handler, Send
from evalmill.standin.embeddings import Embeddings
from evalmill.standin.exchange import (
    Json,
    Refused,
    Request,
    Response,
    Script,
    Stream,
    error,
    text_of,
    to_json,
)
from evalmill.standin.formats import Completion, WireFormat, completion_of
from evalmill.standin.gemini import Gemini
from evalmill.standin.inspection import Call
from evalmill.standin.messages import AnthropicMessages
from evalmill.standin.options import StandInOptions
from evalmill.standin.quota import Quota
from evalmill.standin.responses import OpenAIResponses
from evalmill.standin.strict import Strict
from evalmill.standin.table import row_of

REQUESTS_KEPT = 1000
COUNTS = (
    *("requests", "ok", "throttled", "faults", "no_credit", "peak_in_flight"),
    *("agent_ok", "judge_ok", "agent_repeats", "judge_repeats"),
    *("embeddings_ok", "embeddings_repeats", "streams", "refused", "reasoning_dropped"),
    *("batches", "batch_requests"),
)
FAULTS = (
    *(error(status, "overloaded_error", "The stand-in broke on purpose.") for status in (500, 503, 529)),
    Response(502, "<html><body>Bad Gateway</body></html>", {"content-type": "text/html"}),
    Response(drop=True),
    Response(body={"id": "a reply that breaks off"}, cut=True),
)
_USUAL = Response()

_Land = Callable[[Response, bool], None]


class ScriptError(Exception):
    """The script raised. Its exception is the cause."""


class SimulatedProvider:
    """Answers the stand-in's requests. All of it runs in the server's thread."""

    def __init__(self, options: StandInOptions, script: Script | None = None) -> None:
        self._count = dict.fromkeys(COUNTS, 0)
        self.strict = strict = (
            Strict(options.strict, options.context, self._count) if options.strict else None
        )
        self._served = (
            strict.profile.routes if strict else "chat messages responses embeddings gemini batches"
        )
        wires = {
            "/chat/completions": OpenAIChat(
                always_sends_usage=not strict or strict.profile.always_sends_usage
            ),
            "/messages": AnthropicMessages("input-tokens" if strict else "tokens"),
            "/responses": OpenAIResponses(),
            "/embeddings": Embeddings(),
            ":generateContent": Gemini(),
            ":streamGenerateContent": Gemini(),
        }
        self.routes: dict[tuple[str, str], Handler] = {
            ("POST", ending): partial(self._chat, wire)
            for ending, wire in wires.items()
            if wire.name in self._served
        }
        """Handlers by method and the end of the path, so that a client may put any prefix before it."""
        self.routes["GET", "/stats"] = lambda _, send: send(Response(body=self.stats()))
        self.routes["GET", "/v1/key"] = lambda _, send: send(Response(body={"data": {"label": "stand-in"}}))
        self._is_caching = options.caching or bool(strict)
        self.requests: deque[Json] = deque(maxlen=REQUESTS_KEPT)
        self.script_error: BaseException | None = None
        self._options = options
        self.script = script
        self._answers = Answers(options.pad, options.replay)
        self._random = random.Random(options.seed)
        self._quotas: dict[str, Quota] = {}
        self.cache = PromptCache()
        self._bill = Bill()
        self.batches = BatchEndpoints(options, self.handle, self._count)
        self._answered: set[int] = set()
        self._in_flight = 0
        self._first = self._last = 0.0

    def stats(self) -> dict[str, float]:
        return {**self._count, **self._bill.totals(), "busy_s": round(max(0.0, self._last - self._first), 3)}

    def handle(self, request: Request, send: Send) -> None:
        if request.body:
            self.requests.append(request.body)
        try:
            if self.strict and request.path != "/stats":
                send = partial(_send_reshaped, self.strict, send)
                if "x-batch-id" not in request.headers:
                    self.strict.check_key(request)
            self._route(request, send)
        except Refused as refusal:
            send(refusal.response)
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
        if request.method == "GET" and (model := unquote(request.path.partition("/models/")[2])):
            if self.strict:
                self.strict.check_model(model)
            send(Response(body={"id": model, "object": "model", "created": 0, "owned_by": "stand-in"}))
            return
        if "batches" in self._served and (answer := self.batches.answer(request)):
            send(answer)
            return
        # Any other path is the script's, which must return a whole Response.
        response = self._run_script(request)
        if not isinstance(response, Response):
            response = error(404, "not_found_error", f"The stand-in has no {request.method} {request.path}.")
        asyncio.get_running_loop().call_later(response.delay, send, response)

    def _read(self, wire: WireFormat, sent: Request) -> tuple[Request, Call | None]:
        """The request as the model gets it, and as strict mode's rules saw it."""
        request = wire.as_chat(sent)
        if not (request.body.get("messages") and request.model):
            raise Refused(
                error(400, "invalid_request_error", "The body must be JSON with a model and messages.")
            )
        if not self.strict:
            return request, None
        call = self.strict.check(wire.name, sent, request)
        return replace(request, body=call.body), call

    def _chat(self, wire: WireFormat, sent: Request, send: Send) -> None:
        request, call = self._read(wire, sent)
        body = request.body
        texts = [text_of(message.get("content")) for message in body["messages"]]
        conversation, prompt = "".join(texts), texts[-1]
        tokens_in, use = self._read_prompt(wire, body, conversation)
        quota = self._quota(wire, request.model)
        headers = self._admit(
            wire, quota, wire.price(body, tokens_in, use.details["cached_tokens"] if use else 0)
        )
        judging = wire.name != "embeddings" and wants_verdict(request, conversation)
        role = "embeddings" if wire.name == "embeddings" else "judge" if judging else "agent"
        land = partial(self._land, role, hash((request.model, prompt)))
        wanted = self._run_script(request)
        message = wanted.message if isinstance(wanted, Response) else wanted
        wanted = wanted if isinstance(wanted, Response) else _USUAL
        is_batched = "x-batch-id" in request.headers
        is_streamed = bool(body.get("stream")) and not is_batched
        if wanted.body is not None or wanted.status >= 300:
            self._deliver(
                delivery.scripted(wanted, headers, is_streamed=is_streamed), wanted.stall, None, send, land
            )
            return
        if message is None:
            message = verdict(request, prompt) if judging else self._answers.answer(request, prompt)
        message = {"content": message} if isinstance(message, str) else message
        completion, usage = self._complete(
            body, call, message, tokens_in, use, is_silent=role == "embeddings"
        )
        reply = wire.reply(body, completion)
        quota.charge_output(usage["completion_tokens"])
        if not (wanted.hang or wanted.drop):
            tier = "batch" if is_batched else completion.tier or ""
            self._bill.add(self._seller(wire), request.model, tier, completion.usage or usage)
        seconds = self._options.token_time * usage["completion_tokens"]
        if is_streamed:
            self._count["streams"] += 1
            self._deliver(delivery.streamed(wanted, headers, wire, body, reply, seconds), 0, use, send, land)
        elif not (self.script or is_batched):  # The quick way, for benchmarks that share a machine with it
            self._deliver(Response(200, dumps(reply), headers), seconds, use, send, land)
        else:
            self._deliver(delivery.whole(wanted, headers, reply), seconds + wanted.stall, use, send, land)

    def _read_prompt(self, wire: WireFormat, body: Json, conversation: str) -> tuple[int, Use | None]:
        """The prompt's tokens, and its use of the cache."""
        if not self._is_caching or wire.name == "embeddings":
            return len(conversation) // 4 + 4, None
        blocks, by_marks = blocks_of(body), wire.name == "messages" or "claude" in body["model"]
        use = self.cache.look_up(body, blocks, row_of(self._seller(wire), body["model"]), by_marks=by_marks)
        return sum(block.chars for block in blocks) // 4 + 4, use

    def _complete(
        self,
        body: Json,
        call: Call | None,
        message: Json,
        tokens_in: int,
        use: Use | None,
        *,
        is_silent: bool,
    ) -> tuple[Completion, Json]:
        """The message in full, and the stand-in's own count of its tokens."""
        if self.strict and call:
            message = self.strict.written(call, message)
        chars = len(message.get("content") or "")
        usage: Json = {"prompt_tokens": tokens_in}
        if use:
            thought, calls = len(message.get("reasoning_content") or ""), message.get("tool_calls")
            chars += thought + (len(to_json(calls)) if calls else 0)
            usage["prompt_tokens_details"] = use.details
            usage["completion_tokens_details"] = {"reasoning_tokens": thought // 4}
        usage["completion_tokens"] = 0 if is_silent else chars // 4 + 1
        completion = completion_of(self._count["requests"], body, message, usage)
        return self.strict.finished(call, completion) if self.strict and call else completion, usage

    def _seller(self, wire: WireFormat) -> str:
        """The provider whose rows of the table apply."""
        return self.strict.name if self.strict else wire.provider

    def _quota(self, wire: WireFormat, model: str) -> Quota:
        if model not in self._quotas:
            options = self._options
            otpm = options.otpm if wire.name == "messages" else 0
            self._quotas[model] = Quota(options.rpm, options.tpm, otpm, options.burst)
        return self._quotas[model]

    def _admit(self, wire: WireFormat, quota: Quota, price: int) -> Json:
        """The rate-limit headers, unless credit, quota or a fault turns the request away."""
        options, count = self._options, self._count
        count["requests"] += 1
        self._first = self._first or time.monotonic()
        strict = self.strict
        if options.credit is not None and count["ok"] + self._in_flight >= options.credit:
            count["no_credit"] += 1
            plain = error(429, "insufficient_quota", "The account has no credit left.")
            raise Refused(strict.error(strict.profile.no_credit) if strict else plain)
        admitted, headers = quota.charge(price, wire.limit_headers)
        if options.no_headers:
            headers = {}
        if not admitted or (options.slots is not None and self._in_flight >= options.slots):
            count["throttled"] += 1
            if strict:
                raise Refused(
                    strict.error(strict.profile.busy if admitted else strict.profile.throttled, headers)
                )
            raise Refused(error(429, "rate_limit_exceeded", "Rate limit reached.", headers))
        if self._random.random() < options.faults:
            count["faults"] += 1
            raise Refused(self._random.choice(FAULTS))
        return {} if strict and not strict.profile.sends_limits else headers

    def _run_script(self, request: Request) -> str | Json | Response | None:
        try:
            return self.script(request) if self.script else None
        except BaseException as cause:  # pytest's own failures are not Exceptions
            raise ScriptError from cause

    def _deliver(self, response: Response, seconds: float, use: Use | None, send: Send, land: _Land) -> None:
        """Send the response after the latency, and the `seconds` that it takes to write."""
        options = self._options
        self._in_flight += 1
        self._count["peak_in_flight"] = max(self._count["peak_in_flight"], self._in_flight)
        delay = response.delay
        if options.latency:
            delay += options.latency * self._random.lognormvariate(0, options.spread)
        if use and response.status < 300 and not (response.hang or response.drop):
            _after(delay, self.cache.keep, use)
        delay += seconds
        if options.proxy_timeout:
            response, delay = delivery.through_proxy(response, delay, options.proxy_timeout)
        if math.isinf(delay):
            response, delay = Response(hang=True), 0
        _after(delay, _send, response, send, land)

    def _land(self, role: str, key: int, response: Response, is_whole: bool) -> None:
        count = self._count
        self._in_flight -= 1
        if response.is_success and is_whole:
            self._last = time.monotonic()
            count["ok"] += 1
            count[f"{role}_ok"] += 1
            if not self._options.no_repeats:
                count[f"{role}_repeats"] += key in self._answered
                self._answered.add(key)
        else:
            count["throttled" if response.status == 429 else "faults"] += 1


def _send_reshaped(strict: Strict, send: Send, response: Response) -> None:
    send(strict.reshaped(response))


def _send(response: Response, send: Send, land: _Land) -> None:
    """Send the response, which is counted before the client can have all of it."""
    if isinstance(response.body, Stream) and not (response.hang or response.drop):
        response.body.on_end = partial(land, response)
    else:
        land(response, True)
    send(response)


def _after(delay: float, call: Callable[..., None], *args: object) -> None:
    if delay:
        asyncio.get_running_loop().call_later(delay, call, *args)
    else:
        call(*args)
