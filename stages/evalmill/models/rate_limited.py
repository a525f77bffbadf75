"""Runs any kind of request under one quota, with retries, outage handling and halting."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from evalmill._util.halt import Halt
from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, Rejected, TaskError
from evalmill.models.faults import NOT_FOUND, Throttled, TransientError, Unreachable
from evalmill.models.headers import NO_HEADERS, read_quotas
from evalmill.records import Role
from evalmill_pipeline.log import logger
from evalmill_pipeline.ratelimit.calls import PacedCall
from evalmill_pipeline.ratelimit.pacing import Pacer
from evalmill_pipeline.ratelimit.retry import Outage, retry

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 10.0
"""How long to wait for an endpoint that has never answered: it is more likely wrong than down."""
MAX_TIMEOUTS = 3
"""A request that timed out, here or at a proxy, may have been billed; so it is sent only this often."""
_TRIES_AT_NEW_ADDRESS = 3
_BAD_REQUESTS = 50
_VERDICT_STEPS, _VERDICT_STEP = 10, 0.05
_REQUEUE_STEP = 0.25
_FIRST_LOOKS, _LOOK_EVERY = 16, 64


class ChannelCall(PacedCall):
    """One call on a channel. Its attempt sets `headers`, so that quotas can be learnt from them."""

    headers: Mapping[str, str] = NO_HEADERS
    resend = True
    """False when it has side effects: it is then sent again only if it cannot have been carried out."""
    prepare: Callable[[], Awaitable[None]] | None = None
    """A function to await before each attempt queues."""
    timeouts = 0
    has_failed = False
    """True while it is being retried."""

    def __init__(self, role: Role = "agent", continues: bool = False) -> None:
        self.role = role
        # Tasks nearest their end go first, so that few are half done at any time.
        self.rank = 0 if role == "judge" else 1 if continues or role != "agent" else 2


R = TypeVar("R", bound=ChannelCall)


class Channel:
    """One quota's pacer, with the policy for retries, outages and halting the run."""

    def __init__(
        self, name: str, pacer: Pacer, settings: LimitSettings, halt: Halt, sockets_per_call: int
    ) -> None:
        self.sockets_per_call = sockets_per_call
        self.name = name
        self.pacer = pacer
        self.roles: set[Role] = set()
        self._settings = settings
        self._halt = halt
        self._outage = Outage(pacer)
        self._calls = self._answers = self._retrying = self._held_back = 0
        self._bad_requests: Counter[Role] = Counter()
        self._answered_roles: set[Role] = set()
        self._reached = False
        self._refused_since, self._answers_then = math.inf, -1
        halt.subscribe(pacer.close)

    async def run(self, attempt: Callable[[R], Awaitable[T]], request: R) -> T:
        """The result of the first attempt that succeeds. `request` then holds its `latency` and `attempts`.

        An attempt ends within its own timeout, and raises what `faults.sort_status` and `Http` give it.
        """
        pacer = self.pacer
        self.roles.add(request.role)
        while True:
            if request.prepare:
                await request.prepare()
            if not pacer.try_enter(request):
                await pacer.enter(request)
            request.attempts += 1
            if not request.first_number:
                request.first_number = self._calls = self._calls + 1
            try:
                result = await attempt(request)
            except Throttled as refusal:
                if aside := self._refused(request, refusal):
                    await self._halt.alarm.sleep(aside)
                continue
            except BaseException as error:
                is_first = not request.has_failed
                if halted := self._failed(request, error):
                    raise halted from None
                if not (is_first and isinstance(error, TransientError)):
                    raise
                first = error
                break
            self._answers += 1
            self._answered_roles.add(request.role)
            if self._outage.answered(request):
                logger().warning("outage over", endpoint=self.name)
            # A server that has sent no limit headers is checked only now and then, which saves 3 µs a call.
            look = pacer.buckets or self._answers < _FIRST_LOOKS or self._answers % _LOOK_EVERY == 0
            pacer.answered(request, read_quotas(request.headers) if look else ())
            return result
        return await self._retry(attempt, request, first)

    def width(self) -> int:
        """How many calls should be under way. One that waits to be retried leaves room for another."""
        width = self.pacer.width()
        return width + min(self._retrying, width + 64) + min(self._held_back, 4 * width)

    async def wait_aside(self, event: asyncio.Event) -> None:
        """Wait for something other than the quota, and leave room for another call meanwhile."""
        self._held_back += 1
        try:
            await event.wait()
        finally:
            self._held_back -= 1

    async def _retry(self, attempt: Callable[[R], Awaitable[T]], request: R, first: TransientError) -> T:
        async def deserves_another(error: Exception) -> bool:
            return isinstance(error, TransientError) and await self._deserves_another(request, error)

        self._retrying += 1
        try:
            return await retry(
                lambda: self.run(attempt, request), first, deserves_another, self._halt.alarm.sleep
            )
        finally:
            self._retrying -= 1
            request.has_failed = False

    def _refused(self, request: ChannelCall, refusal: Throttled) -> float:
        now, patience = self.pacer.clock(), self._settings.max_outage
        self._reached = True
        if self._answers != self._answers_then or self.pacer.in_flight > 1:
            self._refused_since, self._answers_then = now, self._answers
        if now + (refusal.wait or 0) - self._refused_since > patience:
            asked = f", and asks for a wait of {refusal.wait:.0f} s" if refusal.wait else ""
            message = f"{self.name} refuses all calls{asked}, beyond --max-outage ({patience:g} s). {refusal}"
            self._halt("rate_limit", message)
        return self.pacer.refused(request, read_quotas(refusal.headers), refusal.wait)

    def _failed(self, request: ChannelCall, error: BaseException) -> Halted | None:
        halted = None
        if isinstance(error, Halted):
            halted = self._halt(error.kind, f"{self.name} {_STOPPED.get(error.kind, 'failed')}. {error}")
        elif isinstance(error, TransientError):
            halted = self._note_failure(request, error)
        elif isinstance(error, Rejected):
            self._reached = True
            self._outage.answered(request)
            self._bad_requests[request.role] += error.kind == "bad_request"
            if self._bad_requests[request.role] >= _BAD_REQUESTS and request.role not in self._answered_roles:
                halted = self._halt("bad_request", f"{self.name} rejects every request. {error}")
        if isinstance(raised := halted or error, TaskError):
            raised.attempts = request.attempts
        self.pacer.failed(request, timed_out=isinstance(error, TransientError) and error.kind == "timeout")
        return halted

    def _note_failure(self, request: ChannelCall, failure: TransientError) -> Halted | None:
        outage, was_on = self._outage, self._outage.is_on
        self._reached |= failure.kind == "provider_error"
        outage.failed(request, first=not request.has_failed, unreachable=isinstance(failure, Unreachable))
        request.has_failed = True
        if failure.kind == NOT_FOUND and not self._answers and request.attempts >= _TRIES_AT_NEW_ADDRESS:
            return self._halt("unknown_model", f"{self.name} {_STOPPED['unknown_model']}. {failure}")
        patience = self._settings.max_outage
        if failure.wait:
            self.pacer.pause(min(failure.wait, patience))
        if not outage.is_on:
            return None
        request.place = 0  # to the back, so that the next probe is another call
        if not was_on:
            logger().warning("outage", endpoint=self.name, cause=failure.message)
        if not (self._reached or self._answers) and outage.seconds >= min(patience, FIRST_CONTACT_SECONDS):
            return self._halt("unreachable", f"{self.name} has never answered: check its address. {failure}")
        if outage.seconds >= patience:
            return self._halt(
                "outage", f"{self.name} has been down for {patience:g} s (--max-outage). {failure}"
            )
        return None

    async def _deserves_another(self, request: ChannelCall, failure: TransientError) -> bool:
        if failure.maybe_done and not request.resend:
            return False
        if self._outage.is_on or isinstance(failure, Unreachable):
            # Calls that have not failed make better probes, since this one may be at fault itself.
            while self._outage.is_on and self.pacer.has_waiters:
                await self._halt.alarm.sleep(_REQUEUE_STEP)
            return True
        timeouts = request.timeouts + failure.timed_out
        if request.failures < self._settings.retries and timeouts < MAX_TIMEOUTS:
            request.failures, request.timeouts = request.failures + 1, timeouts
            return True
        # Before blaming the task, let the calls after it show whether the server is down.
        for _ in range(_VERDICT_STEPS):
            if self._outage.is_on or self._outage.newest_answer > request.number:
                break
            await self._halt.alarm.sleep(_VERDICT_STEP)
        return self._outage.is_on


_STOPPED = {
    "no_credit": "has no credit left",
    "daily_quota": "has used up its quota for the day",
    "bad_parameter": "refuses a parameter",
    "bad_key": "refused the key, or needs one",
    "unknown_model": "was not found: check its name and address",
    "bad_endpoint": "is not at that address",
}
