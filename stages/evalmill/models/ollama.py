"""Finds out whether Ollama cut a prompt. Its OpenAI-compatible API has no way to forbid that."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from evalmill._util.jsonio import encode, loads
from evalmill.errors import Rejected, TaskError
from evalmill.models.transport import Transport
from evalmill.records import Message, text_of

_LEAST_CONTEXT = 2048
_KEPT = 5
"""A cut prompt is within this many tokens of the context, or of half of it."""
_FRAME = 16
"""Tokens that a template may put around a message."""
_BYTES_A_TOKEN = 4.5
_NEEDS_A_TOKEN = r"[^\W\d_]{1,24}|\d{1,3}"


class Ollama:
    """One model at an Ollama server, which first drops a prompt's oldest messages, and then part of the rest."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._context: int | None = None
        self._has_native_api = True

    async def refuse_cut_prompt(self, request: dict[str, Any], counted: int | None) -> None:
        """Raise Rejected if the prompt, of which Ollama counted so many tokens, was not read whole."""
        if not counted:
            return
        context = await self._context_length()
        if context and not _could_be_cut(request, counted, context):
            return
        overflows = await self._overflows(request) if context else None
        # An old server ignores the request not to cut, so its "no" does not outweigh the words.
        if overflows or _looks_cut(request, counted, is_unconfirmed=overflows is None):
            enough = 1 << max(len(encode(request)) // 3, context or counted).bit_length()
            raise Rejected(
                "too_long",
                f"Ollama cut the prompt to {counted:,} tokens to fit its context. Restart it with a larger one, "
                f"such as OLLAMA_CONTEXT_LENGTH={enough} (or raise a num_ctx in the Modelfile), and resume.",
            )

    async def _context_length(self) -> int | None:
        """That of the model as it is loaded; None if the server does not say."""
        if self._context is None and self._has_native_api:
            name = self._transport.bare_name.lower()
            with suppress(TaskError, ValueError, LookupError, TypeError, AttributeError):
                status, content = await self._ask("GET", "ps")
                self._has_native_api = status == 200
                for loaded in loads(content)["models"]:
                    if loaded["name"].lower() in (name, f"{name}:latest"):
                        self._context = int(loaded["context_length"])
        return self._context

    async def _overflows(self, request: dict[str, Any]) -> bool | None:
        """Ollama's own word, from its native API, which can be told to refuse a prompt rather than cut it."""
        asked = {
            "model": self._transport.bare_name,
            "messages": [*map(_in_native_form, request["messages"])],
            "tools": request.get("tools"),
            "options": {"num_predict": 1},
            **dict.fromkeys(("stream", "truncate", "shift"), False),
        }
        with suppress(TaskError, ValueError, LookupError, TypeError):
            status, content = await self._ask("POST", "chat", encode(asked))
            if status == 200 or b"context" in content:
                return status != 200
        return None

    async def _ask(self, method: str, route: str, body: bytes | None = None) -> tuple[int, bytes]:
        transport = self._transport
        parts = urlsplit(transport.url or "")
        url = parts._replace(path=f"{parts.path.partition('/v1')[0]}/api/{route}").geturl()
        headers = {"authorization": f"Bearer {transport.key}"} if transport.key else {}
        response, content = await transport.http.send(method, url, headers, body)
        return response.status, content


def _could_be_cut(request: dict[str, Any], counted: int, context: int) -> bool:
    """False only if it cannot have been. A token takes at least a byte."""
    sizes = [len(encode(message)) + _FRAME for message in request["messages"] if message["role"] != "system"]
    return counted + max(sizes[:-1], default=_KEPT) >= context or abs(counted - context / 2) <= _KEPT


def _looks_cut(request: dict[str, Any], counted: int, is_unconfirmed: bool) -> bool:
    """A judgement from the count alone, which an old server gives without the tokens that it had cached."""
    text = " ".join(map(text_of, request["messages"]))
    fewest = len(re.findall(_NEEDS_A_TOKEN, text))
    # Contexts are multiples of 1,024 as a rule, so a count near one is seldom chance.
    if is_unconfirmed and counted > _KEPT and (counted + _KEPT) % 1024 <= 2 * _KEPT:
        return max(fewest, len(encode(re.sub(r"(\W)\1+", r"\1", text))) / _BYTES_A_TOKEN) > counted
    return fewest > _LEAST_CONTEXT and fewest > counted >= _LEAST_CONTEXT // 2


def _in_native_form(message: Message) -> dict[str, Any]:
    calls = [each["function"] for each in message.get("tool_calls") or ()]
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    return {
        "role": message["role"],
        "content": text_of(message),
        "images": [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part],
        "tool_calls": [{"function": call | {"arguments": loads(call["arguments"])}} for call in calls],
    }
