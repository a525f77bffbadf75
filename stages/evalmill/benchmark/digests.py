"""Fingerprints of data that may hold live objects, the same in every process."""

import inspect
import re
from typing import Any

import msgspec

from evalmill._util.jsonio import fingerprint

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(*values: Any) -> int:
    try:
        return fingerprint(_encode(values))
    except (TypeError, UnicodeEncodeError, RecursionError):  # Keys that are not text, say.
        return fingerprint(_ADDRESS.sub("", repr(values)))


def _stand_in(value: Any) -> Any:
    if inspect.isroutine(value) or inspect.isclass(value):
        from evalmill._util.code_fingerprint import source_fingerprint

        return source_fingerprint(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    settings = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if isinstance(each, str | int | float) and not name.startswith("_")
    }
    return [_ADDRESS.sub("", str(value)), settings]


_encode = msgspec.json.Encoder(enc_hook=_stand_in, order="deterministic").encode
