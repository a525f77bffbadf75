"""Unicode normalization of text that is to be compared."""

import re
from unicodedata import is_normalized, normalize


def composed(text: str) -> str:
    """Return the text in form NFC. Long runs of accents are skipped: Python sorts them in quadratic time."""
    if is_normalized("NFC", text):
        return text
    parts = re.split(r"([^\w\0-\x7f]{100,})", text)
    parts[::2] = [normalize("NFC", part) for part in parts[::2]]
    return "".join(parts)
