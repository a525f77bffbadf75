"""What a paced call carries with it, and what a server says of its quotas."""

from typing import NamedTuple


class QuotaReading(NamedTuple):
    """One quota, as it stood when the server took or refused a request."""

    name: str
    per_minute: float
    remaining: float
    full_in: float | None = None
    """Seconds until it is full again, where the server says so precisely."""


class QuotaCharge(NamedTuple):
    """What a quota charged for a request, and the quota's state just after."""

    charge: float
    level: float = 0.0
    uncertainty: float = 0.0
    counted: float = 0.0
    charged: float = 0.0


class PacedCall:
    """One call, through all its attempts. Subclasses say how much it takes of each quota."""

    rank = 0
    """Lower ranks go first."""
    place = 0
    """Its place in the queue, which is kept so that a refused call is the next to go."""
    first_number = 0
    """Its number among first attempts, in the order they were sent."""
    attempts = 0
    refusals = 0
    failures = 0
    """Failed attempts that count against its retries."""
    latency = 0.0

    # Of the latest attempt, at the moment it was let through:
    number = 0
    sent_at = 0.0
    others = 0
    """Calls that were in flight."""
    finished = 0
    """Calls that had come back."""
    admitted = 0
    """Calls that had been sent and not refused."""
    marks: dict[str, QuotaCharge] | None = None

    def amount(self, quota: str) -> float:
        """The amount that the call reserves of this quota."""
        return 1

    def used(self, quota: str) -> float | None:
        """The amount that the call turned out to use, if this quota refunds the rest."""
        return None
