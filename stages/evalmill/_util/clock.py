"""How long a task has worked."""

from time import monotonic

LOOK_EVERY_S = 0.05


class Clock:
    """A task's working time. It stands still inside `with clock:`, so that waiting for quota costs nothing."""

    __slots__ = ("_charged_until", "_pauses", "_since", "_used_s")

    def __init__(self) -> None:
        self._used_s = 0.0
        self._pauses = 0
        self._since = self._charged_until = monotonic()

    @property
    def elapsed_s(self) -> float:
        return self._used_s if self._pauses else self._used_s + monotonic() - self._since

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def __enter__(self) -> None:
        self._used_s = self.elapsed_s
        self._pauses += 1

    def __exit__(self, *_: object) -> None:
        self._pauses -= 1
        self._since = monotonic()

    def share_of(self, latency_s: float) -> float:
        """The part of a call that has just ended which no call in parallel has accounted for."""
        now = monotonic()
        share_s, self._charged_until = min(latency_s, now - self._charged_until), now
        return share_s

    def add(self, work_s: float) -> None:
        """Count work that was done while the clock stood still, or by an earlier invocation."""
        self._used_s += work_s
