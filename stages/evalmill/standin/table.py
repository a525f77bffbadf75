"""litellm's table of models. The stand-in reads it for itself, so that its bill can check evalmill's."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from evalmill._util.jsonio import loads
from evalmill.standin.exchange import Json


@cache
def rows() -> dict[str, Json]:
    spec = find_spec("litellm")
    assert spec and spec.origin
    table: dict[str, Json] = loads(
        Path(spec.origin).with_name("model_prices_and_context_window_backup.json").read_bytes()
    )
    return table


def row_of(provider: str, model: str) -> Json:
    """The provider's row for the model, or an empty one."""
    row = rows().get(f"{provider}/{model}") or rows().get(model, {})
    row = rows().get(row.get("alias_of", ""), row)
    return row if row.get("litellm_provider") == provider else {}
