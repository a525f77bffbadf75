"""OpenAI's embeddings. A script sees each input as a message."""

import math
import re
import struct
import zlib
from base64 import b64encode
from dataclasses import replace

from evalmill.standin.exchange import Json, Request
from evalmill.standin.formats import Completion, WireFormat

_DIMENSIONS, _MOST_DIMENSIONS = 256, 8192


class Embeddings(WireFormat):
    """The embeddings endpoint. Texts are close when they share words and parts of words."""

    name = "embeddings"

    def as_chat(self, request: Request) -> Request:
        given = request.body.get("input") or []
        inputs = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        messages = [{"role": "user", "content": str(text)} for text in inputs]
        return replace(request, body=request.body | {"messages": messages})

    def reply(self, body: Json, completion: Completion) -> Json:
        size, rows = min(body.get("dimensions") or _DIMENSIONS, _MOST_DIMENSIONS), []
        for index, message in enumerate(body["messages"]):
            packed = struct.pack(f"<{size}f", *_vector(message["content"], size))
            is_base64 = body.get("encoding_format") == "base64"
            vector = b64encode(packed).decode() if is_base64 else struct.unpack(f"<{size}f", packed)
            rows.append({"object": "embedding", "index": index, "embedding": vector})
        usage = completion.usage and dict.fromkeys(
            ("prompt_tokens", "total_tokens"), completion.usage["prompt_tokens"]
        )
        return {"object": "list", "model": body["model"], "data": rows, "usage": usage}


def _vector(text: str, size: int) -> list[float]:
    """The hashed trigrams of the text's words, at unit length."""
    vector = [0.0] * size
    for word in re.findall(r"\w+", text.casefold()):
        padded = f" {word} "
        for start in range(len(word)):
            code = zlib.crc32(padded[start : start + 3].encode())
            vector[(code >> 1) % size] += 1 if code & 1 else -1
    length = math.hypot(*vector)
    return [value / length for value in vector] if length else [1.0, *vector[1:]]
