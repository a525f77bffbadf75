"""Listed prices that depend on the time: off-peak hours, and changes announced for a date."""

from datetime import UTC, datetime
from typing import Any

from evalmill.cost.catalog import Row

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def periods(row: Row) -> list[Row]:
    """The row as it stands, after each announced change, and last at off-peak hours if it has any."""
    rows = [row]
    for change in sorted(row.get("scheduled_pricing", ()), key=_effective_at):
        rows.append(rows[-1] | change)
    return [*rows, row | row["off_peak_pricing"]] if "off_peak_pricing" in row else rows


def period_at(row: Row, timestamp: float) -> int:
    """Which of the row's `periods` holds at this time."""
    changes, off_peak = row.get("scheduled_pricing", ()), row.get("off_peak_pricing")
    if not (changes or off_peak):
        return 0
    now = datetime.fromtimestamp(timestamp, UTC)
    if off_peak and _is_off_peak(off_peak, now):
        return len(changes) + 1
    return sum(_effective_at(change) <= now for change in changes)


def _effective_at(change: Row) -> datetime:
    moment = datetime.fromisoformat(change["effective_at"])
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _is_off_peak(rules: Row, now: datetime) -> bool:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        day = now.astimezone(ZoneInfo(rules.get("weekday_timezone", "UTC"))).isoweekday()
    except ZoneInfoNotFoundError:  # Windows has no zones of its own.
        day = now.isoweekday()
    for window in [rules, *rules.get("windows", ())]:
        hours = window.get("hours_utc", ())
        if day in map(_day_number, window.get("weekdays") or [day]):
            for span in [hours] if isinstance(hours, str) else hours:
                start, _, end = span.partition("-")
                has_started, has_ended = start <= f"{now:%H:%M}", end <= f"{now:%H:%M}"
                if (has_started and not has_ended) if start < end else (has_started or not has_ended):
                    return True
    return False


def _day_number(day: Any) -> Any:
    return _DAYS.index(day[:3].lower()) + 1 if isinstance(day, str) else day
