"""litellm's table of models, read without importing litellm."""

from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Raw

from evalmill._util.jsonio import decoder, loads

Row = dict[str, Any]


def describe(provider: str, name: str) -> Row:
    """What the table says of a provider's model; empty if it is not there."""
    if row := lookup(f"{provider}/{name}"):
        return row
    if provider == "bedrock" and name.startswith(("converse/", "invoke/")):
        return describe(provider, name.partition("/")[2])
    # A bare key belongs to one provider, whose prices say nothing of a self-hosted namesake.
    row = lookup(name)
    return row if row.get("litellm_provider", "").startswith(provider) else {}


@lru_cache(maxsize=256)
def lookup(key: str) -> Row:
    """The row under this key, following aliases; empty if there is none."""
    row: Row = loads(bytes(_read_table()[key])) if key in _keys() else {}
    return lookup(row["alias_of"]) if "alias_of" in row else row


@cache
def _keys() -> frozenset[str]:
    """The table's keys. They are all that is kept, as the rows take several megabytes."""
    return frozenset(_read_table())


def litellm_version() -> str | None:
    """The version of the table, from its package's folder name: importlib.metadata takes 15 ms to import."""
    found = next(_litellm_folder().parent.glob("litellm-*.dist-info"), None)
    return found.stem.partition("-")[2] if found else None


def _read_table() -> dict[str, Raw]:
    """The table, with its rows left as JSON text."""
    return decoder(dict[str, Raw])(
        (_litellm_folder() / "model_prices_and_context_window_backup.json").read_bytes()
    )


def _litellm_folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("litellm is not installed.", name="litellm")
    return Path(spec.origin).parent
