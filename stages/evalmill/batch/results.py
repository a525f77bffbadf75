"""A file of results, with a line for each request."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from evalmill.errors import TaskError
from evalmill.models.faults import TransientError
from evalmill.models.http import MAX_REPLY_BYTES, oversized
from evalmill.models.lines import Lines
from evalmill.models.replies import decode

ResultLine = tuple[str, dict[str, Any] | TaskError]
"""A request's id, and its line's data or why that cannot be read."""

_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*"([\w-]{1,64})"')


async def read_results(chunks: AsyncIterator[bytes], secrets: Sequence[str]) -> AsyncGenerator[ResultLine]:
    """Each line's result. An unreadable line fails only its own request, and one that names none is left out."""
    lines = Lines()
    async for chunk in chunks:
        for line in lines.feed(chunk):
            if result := _read(line, secrets):
                yield result
    if last := bytes(lines.begun).strip():
        result = _read(last, secrets)
        # Taken for the end, it would have all later requests paid for again.
        if len(last) <= MAX_REPLY_BYTES and not (result and isinstance(result[1], dict)):
            raise TransientError("connection", "The file of results ends in the middle of a line.")
        if result:
            yield result


def _read(line: bytes, secrets: Sequence[str]) -> ResultLine | None:
    try:
        if len(line) > MAX_REPLY_BYTES:
            raise oversized()
        data = decode(line, secrets) if line.lstrip().startswith(b"{") else None
    except TaskError as fault:
        named = _CUSTOM_ID.search(line)
        return named and (named[1].decode(), fault)
    return None if data is None else (str(data.get("custom_id")), data)
