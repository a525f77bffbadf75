"""How long a task has worked."""

from time import monotonic

LOOK_EVERY_S = 0.05


class Clock:
    """It stops for each call and is then charged the call's latency, so quota and retries cost a task nothing."""

    __slots__ = ("_calls", "_charged_until", "_since", "_used_s")

    def __init__(self) -> None:
        self._used_s = 0.0
        self._calls = 0
        self._since = self._charged_until = monotonic()

    @property
    def elapsed_s(self) -> float:
        return self._used_s if self._calls else self._used_s + monotonic() - self._since

    @property
    def is_waiting(self) -> bool:
        return self._calls > 0

    def call_started(self) -> None:
        self._used_s = self.elapsed_s
        self._calls += 1

    def call_ended(self, latency_s: float) -> float:
        """Returns the charge, which leaves out what a call in parallel has been charged already."""
        now = monotonic()
        charge_s = min(latency_s, now - self._charged_until)
        if latency_s:
            self._charged_until = now
        self._used_s += charge_s
        self._calls -= 1
        self._since = now
        return charge_s

    def add(self, work_s: float) -> None:
        """Count work that an earlier invocation did."""
        self._used_s += work_s
