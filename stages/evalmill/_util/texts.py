"""Users' and models' text, made fit to compare."""

import re
from unicodedata import is_normalized, normalize


def composed(text: str) -> str:
    """In Unicode's form NFC, but for long runs of accents, which Python sorts in quadratic time."""
    if is_normalized("NFC", text):
        return text
    parts = re.split(r"([^\w\0-\x7f]{100,})", text)
    parts[::2] = [normalize("NFC", part) for part in parts[::2]]
    return "".join(parts)
