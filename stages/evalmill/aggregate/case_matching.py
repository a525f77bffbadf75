"""Whether two runs' rows come from the same case, though different templates made their inputs."""

import re

from evalmill.aggregate.sql import Connection, literal, source
from evalmill.aggregate.variant_ref import VariantRef

# A template's other fields are all in the results: in `metadata`, or in a column of their own.
_UNSTORED_FIELD = re.compile(r"\{ *(?:tags?|protocol|(?:environment|user)[ _-]?data)[ .}]", re.IGNORECASE)
_FIELDS = "list_zip(json_keys(metadata), json_extract_string(metadata, '$.*'))"
_IMAGES = """
    CASE WHEN starts_with(input, '[{') AND json_valid(input)
    THEN json_extract_string(input, '$[*].content[*].image_url') END
"""


def case_digests(db: Connection, a: VariantRef, b: VariantRef) -> tuple[str, str] | None:
    """For each side, SQL for a digest of a row's case. None where only the inputs can tell."""
    one, other = (side.record().template or "" for side in (a, b))
    if one == other or a.folder.samefile(b.folder) or _UNSTORED_FIELD.search(one + other):
        return None
    if one and other:
        return _digest(_FIELDS), _digest(_FIELDS)
    # A template leaves the input's field in the metadata, where a run without one does not have it.
    templated, bare = (a, b) if one else (b, a)
    names = ", ".join(map(literal, _keys(db, templated) - _keys(db, bare)))
    renamed = f"[(CASE WHEN list_contains([{names}], f[1]) THEN NULL ELSE f[1] END, f[2]) FOR f IN {_FIELDS}]"
    digests = _digest(renamed), _digest(f"list_append({_FIELDS}, (NULL::VARCHAR, input))")
    return digests if one else (digests[1], digests[0])


def _digest(fields: str) -> str:
    """A row with no field has only its input to go by."""
    return f"""
        CASE WHEN len({fields}) = 0 THEN hash(input)
        ELSE hash(list_sort([hash(g[1], g[2]) FOR g IN {fields}]), category, expected, {_IMAGES}) END
    """


def _keys(db: Connection, side: VariantRef) -> set[str]:
    rows = f"{source(side.folder, 'results')} WHERE variant = {literal(side.variant)}"
    query = f"SELECT DISTINCT unnest(json_keys(metadata)) FROM {rows}"
    return {key for (key,) in db.execute(query).fetchall()}
