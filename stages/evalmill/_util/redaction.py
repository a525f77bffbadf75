"""Keeps secrets out of run folders, logs and messages."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus
from zlib import crc32

from evalmill._util import credentials
from evalmill._util.credentials import Secret
from evalmill._util.credentials import is_secret_name as is_secret_name

MASK = "[secret]"

_TAG = rb"\[secret:[0-9a-f]{6}]"
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_EQUALS, _Z, _P = b"=zP"
_STARTS_AS_ERROR = r"\W{0,9}(?i:\w{0,40}(error|exception)|failed|traceback)\b"
_ERROR_BEFORE = (
    r"(Error|ERROR|Exception)( code)?[:(]|(Client|Server) [Ee]rror|HttpError|retries exceeded"
    r"|, url=|\b[45]\d\d:? (Unauthorized|Forbidden)"
)
_MOST_QUOTED = 64
_KEY_BYTES = bytes(byte < 128 and (chr(byte).isalnum() or chr(byte) in "_-+/%") for byte in range(256))
_LONG_RUN = b"\1" * 32

_known: dict[bytes, tuple[bytes, bytes, bytes]] = {}
"""Each spelling of a secret in JSON text, longest first, split into its context and itself. Never changed in place."""
_short: list[bytes] = []
"""The spellings that have no long run of a key's characters. Most data has none, and so can hold only these."""
_quoted: dict[bytes, bytes] = {}
"""By their tags, keys that errors have quoted. They are not looked for elsewhere."""
_seen: dict[Any, Any] = {}
_adding = threading.RLock()


def register(secret: str) -> None:
    """Mask this value wherever it turns up. A placeholder that could be an ordinary word is left alone."""
    _add(credentials.in_key(secret))


def register_url(url: str) -> None:
    _add(credentials.in_url(url))


def register_environment() -> None:
    """Mask the secrets of the environment, and of the working folder's .env files."""
    _read_variables({})
    for dotenv in filter(Path.is_file, Path().glob(".env*")):
        with suppress(OSError):
            _add(credentials.in_dotenv(dotenv))


def _current() -> dict[bytes, tuple[bytes, bytes, bytes]]:
    """The known secrets, with those of variables that were set since the last call, as by load_dotenv()."""
    # os.environ itself decodes every name and value, which would take a hundred times as long.
    if getattr(os.environ, "_data", os.environ) != _seen:
        _read_variables(_seen)
    return _known


def _read_variables(but: dict[Any, Any]) -> None:
    global _seen
    now = dict(getattr(os.environ, "_data", os.environ))
    new = (map(os.fsdecode, pair) for pair in now.items() - but.items())
    _add(chain.from_iterable(credentials.in_variable(name, value) for name, value in new))
    _seen = now


def _add(secrets: Iterable[Secret]) -> None:
    global _known, _short
    found = {b"".join(parts): parts for secret in set(secrets) for parts in _spellings(secret)}
    with _adding:
        if not found.keys() <= _known.keys():
            # A value's own entry spares it one with a context.
            needed = (
                item for item in (_known | found).items() if item[1][1] not in found or item[0] == item[1][1]
            )
            known = dict(sorted(needed, key=lambda item: -len(item[0])))
            _short, _known = [spelling for spelling in known if not _has_long_run(spelling)], known


def _has_long_run(data: bytes) -> bool:
    return data.translate(_KEY_BYTES).find(_LONG_RUN) >= 0


def _spellings(secret: Secret) -> Iterator[tuple[bytes, bytes, bytes]]:
    """The secret as JSON text holds it: as it is, in a URL, and in JSON or a repr inside a string."""
    value, before, after = secret
    if not re.sub("[\n\r\t]", "", before + value).isprintable():
        return
    once = _escaped(value)
    in_ascii = re.sub("[^\0-\x7f]", lambda found: f"\\u{ord(found[0]):04x}", once)
    nested = (once, _escaped(once), once.replace("/", "\\/"), in_ascii, _escaped(in_ascii), repr(value)[1:-1])
    for text in {value, *nested, quote(value), quote(value, safe=""), quote_plus(value)}:
        yield _escaped(before).encode(), _escaped(text).encode(), after.encode()


def _escaped(text: str) -> str:
    for character, escape in _ESCAPES.items():
        text = text.replace(character, escape)
    return text


def redact_json(data: bytes) -> bytes:
    """JSON text with every secret masked."""
    return _without_quoted(_without_known(data, _mask), _mask)


def conceal(data: bytes) -> bytes:
    """Mask the secrets in JSON that will be read back. Each mask says which secret it stands for."""
    return _without_quoted(_without_known(data, _tag), _tag)


def reveal(data: bytes) -> bytes | None:
    """Undo `conceal`. Returns None if one of its secrets is no longer known."""
    if b"[secret:" not in data:
        return data
    secrets = _quoted | {_tag(secret): secret for _, secret, _ in _current().values()}
    if all(tag in secrets for tag in re.findall(_TAG, data)):
        return re.sub(_TAG, lambda tag: secrets[tag[0]], data)
    return None


def _mask(_: bytes) -> bytes:
    return MASK.encode()


def _tag(secret: bytes) -> bytes:
    # Enough to tell a few secrets apart, and far too little to find one from.
    return b"[secret:%06x]" % (crc32(secret) & 0xFFFFFF)


def _without_known(data: bytes, mask: Callable[[bytes], bytes]) -> bytes:
    known = _current()
    for spelling in known if len(known) < 4 or _has_long_run(data) else _short:
        if data.find(spelling) >= 0:
            break
    else:
        return data
    for spelling, (before, secret, after) in known.items():
        data = _replaced(data, spelling, before + mask(secret) + after)
    return data


def _replaced(data: bytes, old: bytes, new: bytes) -> bytes:
    parts = data.split(old)
    for at, part in enumerate(parts[:-1]):
        # After a backslash, its first letter is the end of an escape, and masking it would break the JSON.
        parts[at] += old if (len(part) - len(part.rstrip(b"\\"))) % 2 else new
    return b"".join(parts)


def _without_quoted(data: bytes, mask: Callable[[bytes], bytes]) -> bytes:
    """Mask the keys in HTTP clients' errors that a tool or an agent has returned as its result."""
    if not _may_quote_a_key(data):
        return data

    def masked(found: re.Match[bytes]) -> bytes:
        string = found[0]
        if _may_quote_a_key(string):
            for key in sorted(set(_keys_in_errors(string.decode(errors="replace"))))[:_MOST_QUOTED]:
                string = _replaced(string, key, mask(key))
                if len(_quoted) < _MOST_QUOTED:
                    _quoted[_tag(key)] = key
        return string

    lines = data.split(b"\n")
    return b"\n".join(re.sub(_STRING, masked, line) if _may_quote_a_key(line) else line for line in lines)


def _may_quote_a_key(data: bytes) -> bool:
    """A quick first look. Finding one byte is many times faster than finding several, so each search has one first."""
    return bool(
        (_EQUALS in data and _key_in_query().search(data))
        or (_Z in data and b"uthorization" in data)
        or (_P in data and b"API key" in data)
    )


@cache
def _key_in_query() -> re.Pattern[bytes]:
    names = b"key token secret sig signature password auth appid code".split()
    return re.compile(rb"=(?=[\w%%.~+/-]{12})(?i:%b)" % b"|".join(b"(?<=%b=)" % name for name in names))


def _keys_in_errors(text: str) -> Iterator[bytes]:
    """Keys in a text that is an error, or after one on their line. Answers about APIs hold others, and placeholders."""
    is_error = re.match(_STARTS_AS_ERROR, text)
    for found in credentials.in_error(text):
        key, line = (
            found[found.re.groups],
            text[max(0, found.start() - 500) : found.start()].rpartition("\\n")[2],
        )
        is_random = re.fullmatch(r"(?i)(?!.*(your|example|xxxx))(?=.*\d)(?=.*[a-z])[\w.~+/%=-]{12,}", key)
        if is_random and (is_error or re.search(_ERROR_BEFORE, line)):
            yield key.encode()


def redact_known(text: str) -> str:
    """Any text with the known secrets masked."""
    escaped = _escaped(text).encode(errors="surrogatepass")
    if (masked := _without_known(escaped, _mask)) == escaped:
        return text
    plain = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\.", lambda found: plain.get(found[0], found[0]), masked.decode(errors="surrogatepass"))


def redact(text: str) -> str:
    """A message with no known secret, and none of the credentials that it quotes."""
    text = redact_known(re.sub(r'(?<=://)[^/\s"]+@', "", text))
    parts, done = [], 0
    for start, end in sorted(found.span(found.re.groups) for found in credentials.in_error(text)):
        parts += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join(parts) + text[done:]
