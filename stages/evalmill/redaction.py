"""Keeps secrets out of run folders, logs and messages."""

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"key$|token$|secret|passw|credentials?$|authorization$|auth$|cookie$|sig(nature)?$", re.I
)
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
        elif is_secret_name(name) and not value.startswith(("/", "~", ".")):
            register(value)


def redact_json(data: bytes) -> bytes:
    """JSON text with every registered secret masked."""
    for secret in _known.values():
        if secret in data:
            data = data.replace(secret, MASK.encode())
    return data


def redact(text: str) -> str:
    """A message with registered secrets masked, and its URLs without their credentials."""
    for secret in _known:
        text = text.replace(secret, MASK)
    if "://" not in text:
        return text
    return _URL_PARAMETER.sub(
        lambda found: f"{found[1]}={MASK}" if is_secret_name(found[1]) else found[0], _URL_USER.sub("", text)
    )
