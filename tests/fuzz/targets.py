"""The fuzz targets: each is a function of bytes, in a module here named fuzz_*.py, that raises on a fault."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]
    words: list[bytes]
    longest: int


_TARGETS = {}


def target(seeds, words="", longest=4096):
    """Declares a target, under its function's name. It runs in a scratch folder, with `words` spliced in."""

    def declare(check):
        _TARGETS[check.__name__] = Target(check, _as_bytes(seeds), _as_bytes(words.split()), longest)
        return check

    return declare


def all_targets():
    for path in sorted(Path(__file__).parent.glob("fuzz_*.py")):
        import_module(f"fuzz.{path.stem}")
    return _TARGETS


def _as_bytes(items):
    return [item if isinstance(item, bytes) else item.encode() for item in items]
