"""Embedding calls in chat form, so that they are keyed, paced, reserved for and planned as any other call is."""

import math
from collections.abc import Iterable
from typing import Any

from evalmill._util.jsonio import encode
from evalmill.models.replies import no_answer
from evalmill.records import EMBEDDING, Reply, Usage


def embedding_request(texts: list[str], params: dict[str, Any]) -> dict[str, Any]:
    """A message for each text, and the call's own parameters under a key that no chat has."""
    if others := [text for text in texts if not isinstance(text, str)]:
        raise TypeError(f"ctx.embed takes a list of texts, not of {type(others[0]).__name__}.")
    messages = [{"role": "user", "content": text} for text in texts]
    return {"messages": messages, EMBEDDING: {k: v for k, v in params.items() if k != "encoding_format"}}


def pack_embedding(request: dict[str, Any]) -> bytes:
    """The request in the form of OpenAI's embeddings API, without `model`."""
    return encode({**request[EMBEDDING], "input": [message["content"] for message in request["messages"]]})


def with_chat_usage(data: Any) -> Any:
    """The response, with its usage under the names that a chat completion has."""
    if not (isinstance(data, dict) and isinstance(usage := data.get("usage"), dict)):
        return data
    tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
    return data | {"usage": usage | {"prompt_tokens": tokens, "completion_tokens": 0}}


def read_vectors(data: Any, count: int, usage: Usage, secrets: Iterable[str]) -> Reply:
    """A reply whose message holds a vector for each text. Raises a fault unless the response has just that."""
    try:
        found = {row.get("index", place): row["embedding"] for place, row in enumerate(data["data"])}
        vectors = [found[place] for place in range(count)]
        is_sound = len(data["data"]) == count and all(
            type(vector) is list and len(vector) == len(vectors[0]) > 0 and math.isfinite(sum(vector))
            for vector in vectors
        )
    except (LookupError, TypeError, AttributeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise no_answer(data, secrets)
    return Reply({"role": "assistant", "content": None, "vectors": vectors}, EMBEDDING, usage)
