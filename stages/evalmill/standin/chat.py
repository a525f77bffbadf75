"""OpenAI's chat completions."""

import time
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as quoted

from evalmill.standin.exchange import Json, to_json
from evalmill.standin.formats import Completion, WireFormat, data, pieces

_IN_PIECES = ("reasoning", "reasoning_content", "content", "refusal")


class OpenAIChat(WireFormat):
    """The chat endpoint. Some other providers end each stream with its usage, asked or not."""

    name = "chat"

    def __init__(self, *, always_sends_usage: bool = False) -> None:
        self._always_sends_usage = always_sends_usage

    def reply(self, body: Json, completion: Completion) -> Json:
        choice = {"index": 0, "message": completion.message, "finish_reason": completion.finish_reason}
        if completion.logprobs is not None:
            choice["logprobs"] = {"content": completion.logprobs, "refusal": None}
        reply = {
            "id": f"chatcmpl-standin-{completion.number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body["model"],
            "choices": [choice],
            "usage": completion.usage,
        }
        return reply | {"service_tier": completion.tier} if completion.tier else reply

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        [choice] = reply["choices"]
        whole = dict(choice["message"])
        calls = whole.pop("tool_calls", None) or ()
        texts = {name: whole.pop(name) for name in _IN_PIECES if isinstance(whole.get(name), str)}
        logprobs = choice.get("logprobs", {}).get("content")
        shared = {**reply, "object": "chat.completion.chunk"}
        del shared["choices"], shared["usage"]
        has_usage = (body.get("stream_options") or {}).get("include_usage")
        # What the chunks share is encoded once.
        start = "data: " + to_json(shared)[:-1] + (', "usage": null' if has_usage else "")

        def chunk(delta: str, reason: str = "null", logprobs: str = "null") -> str:
            fields = f'"index": 0, "delta": {delta}, "logprobs": {logprobs}, "finish_reason": {reason}'
            return f'{start}, "choices": [{{{fields}}}]}}\n\n'

        yield chunk(to_json(whole | ({"content": ""} if "content" in texts else {})))
        for name, text in texts.items():
            parts = pieces(text)
            for at, piece in enumerate(parts):
                delta = f'{{"{name}": {quoted(piece)}}}'
                if logprobs and name == "content":
                    own = logprobs[at : at + 1 if at + 1 < len(parts) else None]
                    yield chunk(delta, logprobs=to_json({"content": own, "refusal": None}))
                else:
                    yield chunk(delta)
        for index, call in enumerate(calls):
            opening = {"index": index, **call, "function": call["function"] | {"arguments": ""}}
            yield chunk(to_json({"tool_calls": [opening]}))
            for piece in pieces(call["function"]["arguments"]):
                yield chunk(to_json({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
        if (
            self._always_sends_usage and not has_usage
        ):  # A client that did not ask expects a choice in each chunk.
            start += f', "usage": {to_json(reply["usage"])}'
        yield chunk("{}", to_json(choice["finish_reason"]))
        if has_usage and reply["usage"] is not None:
            yield data(shared | {"choices": [], "usage": reply["usage"]})
        yield "data: [DONE]\n\n"
