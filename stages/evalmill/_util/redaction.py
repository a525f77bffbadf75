"""Keeps secrets out of run folders, logs and messages."""

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit
from zlib import crc32

MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"key$|token$|secret|passw|passphrase|[_-](pass|pwd|pat)$|credentials?$|authorization$|auth$|cookie$"
    r"|sig(nature)?$",
    re.I,
)
_PLAIN_KEY = re.compile(r"(?!.*(api|access|secret|private|auth|licen)).*key", re.I)
_WORDS = re.compile(r"[a-z]{1,14}\d{0,2}([_./-][a-z]{1,14}\d{0,2})*", re.I)
_TAG = re.compile(rb"\[secret:[0-9a-f]{6}]")
_URL_USER = re.compile(r"(?<=://)[^/@\s\"]+@")
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=([^&#\s\"'\\]*)")

_known: dict[str, bytes] = {}


def is_secret_name(name: str) -> bool:
    """Whether a variable, header or parameter of this name is taken to hold a secret."""
    return _SECRET_NAME.search(name) is not None


def register(secret: str) -> None:
    """Mask this value wherever it turns up. A placeholder that could be an ordinary word is left alone."""
    secret = secret.strip().rsplit(" ", 1)[-1]  # "Bearer x" is echoed as x
    wordlike = secret.isdigit() or (len(secret) < 14 and not any(map(str.isdigit, secret)))
    if len(secret) >= 8 and secret.isprintable() and (secret.startswith("sk-") or not wordlike):
        _known[secret] = secret.replace("\\", "\\\\").replace('"', '\\"').encode()


def register_url(url: str) -> None:
    parts = urlsplit(url)
    for secret in (parts.password or parts.username or "", unquote(parts.password or "")):
        register(secret)
    for name, value in parse_qsl(parts.query):
        if is_secret_name(name):
            register(value)


def register_environment() -> None:
    for name, value in os.environ.items():
        if value.startswith(("http://", "https://")):
            register_url(value)
        elif is_secret_name(name) and not value.startswith(("/", "~", ".")) and not _is_data_key(name, value):
            register(value)


def _is_data_key(name: str, value: str) -> bool:
    """Whether a variable names data, as PARTITION_KEY=customer_id does, and so may turn up in answers."""
    return bool(_PLAIN_KEY.fullmatch(name) and _WORDS.fullmatch(value)) and not value.startswith("sk-")


def redact_json(data: bytes) -> bytes:
    """JSON text with every registered secret masked."""
    for secret in _known.values():
        if secret in data:
            data = data.replace(secret, MASK.encode())
    return data


def conceal(data: bytes) -> bytes:
    """Mask the secrets in JSON that will be read back. Each mask says which secret it stands for."""
    for secret in _known.values():
        if secret in data:
            data = data.replace(secret, _tag(secret))
    return data


def reveal(data: bytes) -> bytes | None:
    """Undo `conceal`. Returns None if one of its secrets is no longer known."""
    if b"[secret:" not in data:
        return data
    secrets = {_tag(secret): secret for secret in _known.values()}
    if all(tag in secrets for tag in _TAG.findall(data)):
        return _TAG.sub(lambda tag: secrets[tag[0]], data)
    return None


def _tag(secret: bytes) -> bytes:
    # Enough to tell a few secrets apart, and far too little to find one from.
    return b"[secret:%06x]" % (crc32(secret) & 0xFFFFFF)


def redact(text: str) -> str:
    """A message with registered secrets masked, and its URLs without their credentials."""
    for secret in _known:
        text = text.replace(secret, MASK)
    if "://" not in text:
        return text
    return _URL_PARAMETER.sub(
        lambda found: f"{found[1]}={MASK}" if is_secret_name(found[1]) else found[0], _URL_USER.sub("", text)
    )
