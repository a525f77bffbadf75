"""Models that their provider has retired, or soon will, by the price table."""

from datetime import UTC, date, datetime, timedelta

from evalmill.cost import catalog
from evalmill.errors import UsageError
from evalmill.models.transport import Transport

_SOON = timedelta(days=60)
_MOST_SUCCESSORS = 5


def today() -> date:
    return datetime.now(UTC).date()


def refuse_if_retired(transport: Transport) -> None:
    """Raise UsageError, but not for another address: a proxy or a local server may still answer to the name."""
    if transport.at_home and _last_day(transport.row) <= today():
        raise UsageError(notice(transport))


def notice(transport: Transport) -> str | None:
    """What to tell the user of a model that is retired, or soon will be."""
    day = _last_day(transport.row)
    if day > today() + _SOON:
        return None
    told = f"{transport.model} {'was retired' if day <= today() else 'will be retired'} on {day}."
    if day <= today() and not transport.at_home:
        told = f"{told[:-1]} at its provider, though {transport.endpoint} may still serve that name."
    successor = _successor(transport.prefix, transport.row)
    return f"{told} Its successor is {successor}." if successor else f"{told} Choose another model."


def _last_day(row: catalog.Row) -> date:
    try:
        return date.fromisoformat(row["deprecation_date"])
    except (KeyError, ValueError):
        return date.max


def _successor(prefix: str, row: catalog.Row) -> str | None:
    """The first successor at the same provider that is not itself about to go."""
    for _ in range(_MOST_SUCCESSORS):
        name = row.get("successor_model", "").removeprefix(f"{prefix}/")
        if not (name and (row := catalog.describe(prefix, name))):
            break
        if _last_day(row) > today() + _SOON:
            return f"{prefix}/{name}"
    return None
