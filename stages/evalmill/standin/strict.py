"""Strict mode: the stand-in as one provider, which refuses what the real one refuses."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import parse_qsl

from evalmill.standin import refusals
from evalmill.standin.bill import cost
from evalmill.standin.exchange import (
    KEY,
    Json,
    PlainError,
    Refused,
    Request,
    Response,
    from_json,
    text_of,
    to_json,
)
from evalmill.standin.formats import Completion, signature
from evalmill.standin.inspection import Call, dropped_reasoning
from evalmill.standin.profiles import PROFILES
from evalmill.standin.refusals import Refusal
from evalmill.standin.table import row_of

THOUGHT = "A stand-in has nothing to think about."
_UNLISTED_PRICE = 1e-6


class Strict:
    """Applies a provider's profile to requests and replies."""

    def __init__(self, name: str, context: int | None, count: dict[str, int]) -> None:
        if name not in PROFILES:
            raise ValueError(f"The stand-in cannot be {name!r}. It can be {', '.join(PROFILES)}.")
        self.name, self.profile, self._context = name, PROFILES[name], context
        self._count = count

    def environment(self, url: str) -> dict[str, str]:
        prefix = self.profile.variables
        address = f"{prefix}_BASE_URL" if self.name in ("openai", "anthropic") else f"{prefix}_API_BASE"
        return {address: url + self.profile.base, f"{prefix}_API_KEY": KEY}

    def check_key(self, request: Request) -> None:
        headers = request.headers
        key = (
            headers.get("x-api-key" if self.name == "anthropic" else "x-goog-api-key")
            or headers.get("authorization", "").removeprefix("Bearer").strip()
            or dict(parse_qsl(request.query)).get("key")
        )
        refusal = self.profile.wrong_key if key else self.profile.no_key
        if refusal and key != KEY:
            self._count["refused"] += request.method == "POST"
            raise Refused(self.error(refusal))

    def check_model(self, model: str) -> None:
        """Refuse a look-up of a model that a call could not find."""
        call = Call("", {}, {"model": model}, row_of(self.name, model), "", 0, None)
        if refusals.is_not_served(call) and self.profile.lists_models:
            raise Refused(self.error(Refusal(404, f"The model '{model}' does not exist", "model_not_found")))

    def check(self, route: str, sent: Request, request: Request) -> Call:
        """The request as the model gets it, unless it breaks a rule."""
        profile, row = self.profile, row_of(self.name, request.model)
        context = self._context or profile.context or row.get("max_input_tokens", sys.maxsize)
        version = "2023-06-01" if "x-batch-id" in sent.headers else sent.headers.get("anthropic-version", "")
        call = Call(route, sent.body, request.body, row, version, context, profile.reasoning_field)
        for rule in profile.rules:
            if route in rule.routes and (found := rule.is_broken(call)):
                self._count["refused"] += 1
                facts = {"found": found, "model": call.model, "tokens": call.tokens}
                message, param = (
                    text and text.format(**facts) for text in (rule.refusal.message, rule.refusal.param)
                )
                raise Refused(self.error(rule.refusal._replace(message=message or "", param=param)))
        self._count["reasoning_dropped"] += dropped_reasoning(call)
        if profile.cuts_prompts and call.tokens > context:
            return replace(call, body=call.body | {"messages": _cut(call.messages, (context - 4) * 4)})
        return call

    def written(self, call: Call, message: Json) -> Json:
        """The message as the model would write it: after reasoning, and within the request's cap."""
        if (refusal := self.profile.malformed_call) and (wrong := _malformed(call, message)):
            response = self.error(refusal)
            assert isinstance(response.body, dict)
            response.body["error"]["failed_generation"] = to_json(wrong)
            raise Refused(response)
        if call.reasons:
            message = {"reasoning_content": THOUGHT, **message}
        room = call.cap * 4 - len(message.get("reasoning_content") or "") - 1
        if call.cap and isinstance(text := message.get("content"), str) and len(text) > room:
            thought = (message.get("reasoning_content") or "")[: call.cap * 4 - 1]
            return {"reasoning_content": thought, "content": text[: max(0, room)], "finish_reason": "length"}
        return message

    def finished(self, call: Call, completion: Completion) -> Completion:
        """The completion with the fields that this provider sends."""
        message, usage = dict(completion.message), completion.usage
        if (
            call.route == "chat"
            and (thought := message.pop("reasoning_content", None))
            and call.reasoning_field
        ):
            message[call.reasoning_field] = thought
            if call.reasoning_field == "reasoning_details":
                details = [
                    {"type": "reasoning.text", "text": thought, "signature": signature(thought), "index": 0}
                ]
                message |= {"reasoning": thought, "reasoning_details": details}
        if usage and self.profile.cuts_prompts:
            usage = {name: count for name, count in usage.items() if "details" not in name}
        if usage and self.profile.reports_cost:
            listed = cost(self.name, call.model, "", usage)
            usage = {"cost": listed or usage["total_tokens"] * _UNLISTED_PRICE, **usage}
        return completion._replace(message=message, usage=usage)

    def error(self, refusal: Refusal, headers: Mapping[str, object] | None = None) -> Response:
        headers = dict(headers or {})
        wait = str(headers.get("retry-after", 1))
        if refusal.code == "in_flight_budget_exhausted":
            headers["retry-after"] = wait
        body = self.profile.error(refusal, int(wait) if wait.isdecimal() else 1)
        return Response(refusal.status, body, headers if self.profile.sends_limits else {})

    def reshaped(self, response: Response) -> Response:
        """The response, with any error of the stand-in's own in this provider's form."""
        if not isinstance(response.body, PlainError):
            return response
        cause = response.body["error"]
        refusal = self.profile.throttled if cause["code"] == "rate_limit_exceeded" else None
        shaped = self.error(refusal or Refusal(response.status, cause["message"]), response.headers)
        return replace(response, body=shaped.body)


def _cut(messages: list[Json], chars: int) -> list[Json]:
    """The last `chars` characters of the conversation."""
    kept: list[Json] = []
    for message in reversed(messages):
        if chars <= 0:
            break
        text = text_of(message.get("content"))
        kept.append(message | {"content": text[-chars:]})
        chars -= len(text)
    return kept[::-1]


def _malformed(call: Call, message: Json) -> Json | None:
    """The first tool call that names no tool of the request, or whose arguments are not JSON."""
    names = [tool["function"]["name"] for tool in call.body.get("tools") or ()]
    for each in message.get("tool_calls") or ():
        function: Json = each.get("function", each)
        try:
            if isinstance(function.get("arguments"), str):
                from_json(function["arguments"])
        except ValueError:
            return function
        if function["name"] not in names:
            return function
    return None
