"""What a paced call carries with it, and what a server says of its quotas."""

from typing import NamedTuple


class Reading(NamedTuple):
    """One quota, as it stood when the server took or refused a request."""

    name: str
    per_minute: float
    remaining: float
    full_in: float | None = None
    """Seconds until it is full again, where the server says so precisely."""


class Mark(NamedTuple):
    """A quota's note of what it charged for a request, and of its own state just after."""

    charge: float
    level: float = 0.0
    blur: float = 0.0
    counted: float = 0.0
    charged: float = 0.0


class Ticket:
    """One call, through all its attempts. Subclasses say how much it takes of each quota."""

    rank = 0
    """Lower ranks go first."""
    place = 0
    """In the queue. It is kept, so that a refused call is the next to go."""
    first_number = 0
    """Among first attempts, in the order they were sent."""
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
    landed = 0
    """Calls that had come back."""
    admitted = 0
    """Calls that had been sent and not refused."""
    marks: dict[str, Mark] | None = None

    def amount(self, quota: str) -> float:
        """What it reserves of this quota."""
        return 1

    def used(self, quota: str) -> float | None:
        """What it turned out to take, where the rest of the reservation goes back."""
        return None
