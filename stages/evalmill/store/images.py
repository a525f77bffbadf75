"""A run folder's images. Each is one file, which stored JSON names in place of its data URL."""

import re
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path

from evalmill_pipeline.checkpoint.files import replace_file

IMAGES = "images"

_SEMICOLON = ord(";")
"""Every data URL has one, and one byte is found far faster than several."""
_DATA_URL = rb'"data:image/([a-z]{3,4});base64,([A-Za-z0-9+/]++=*+)(?=\\*+")'
_REFERENCE = rb'"data:;evalmill,([0-9a-f]{32}\.([a-z]{3,4}))'


class Images:
    """Moves images out of JSON text into files named by their content, and back."""

    def __init__(self, run: Path) -> None:
        self.folder = run / IMAGES
        self._saved: set[str] = set()

    def to_paths(self, data: bytes) -> bytes:
        """For the tables: each image becomes its path from the run folder."""
        return self._moved(data, b'"%b/' % IMAGES.encode())

    def to_references(self, data: bytes) -> bytes:
        """For the checkpoint: each image becomes a reference, which no path in a case could be taken for."""
        return self._moved(data, b'"data:;evalmill,') if _SEMICOLON in data else data

    def restored(self, data: bytes) -> bytes | None:
        """Undo `to_references`. Returns None if an image is missing or damaged."""
        try:
            return re.sub(_REFERENCE, self._data_url, data) if b"data:;evalmill," in data else data
        except (OSError, ValueError):
            return None

    def _moved(self, data: bytes, prefix: bytes) -> bytes:
        def moved(found: re.Match[bytes]) -> bytes:
            name = _name(found[2], found[1])
            return prefix + name.encode() if name in self._saved or self._save(name, found[2]) else found[0]

        return re.sub(_DATA_URL, moved, data) if b'"data:image/' in data else data

    def _save(self, name: str, text: bytes) -> bool:
        """Whether the file now holds the image. Text that could not be made again from a file stays where it is."""
        path = self.folder / name
        try:
            if b64encode(content := b64decode(text)) != text:
                return False
            if not (path.exists() and path.read_bytes() == content):
                self.folder.mkdir(exist_ok=True)
                with replace_file(
                    path, self.folder / f".{id(text):x}.tmp"
                ) as file:  # Two threads may save it.
                    file.write(content)
        except (OSError, ValueError):
            return False
        self._saved.add(name)
        return True

    def _data_url(self, found: re.Match[bytes]) -> bytes:
        name = found[1].decode()
        text = b64encode((self.folder / name).read_bytes())
        if _name(text, found[2]) != name:
            raise ValueError(name)
        return b'"data:image/%b;base64,%b' % (found[2], text)


def _name(text: bytes, suffix: bytes) -> str:
    """By the digest of its base64 text. Comparisons of runs rest on this."""
    return f"{sha256(text).hexdigest()[:32]}.{suffix.decode()}"
