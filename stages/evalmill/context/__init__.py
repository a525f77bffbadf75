"""What agents and checks call models through, and what their tasks share."""

from evalmill.context.context import Context, seed_from, timed_out

__all__ = ["Context", "seed_from", "timed_out"]
