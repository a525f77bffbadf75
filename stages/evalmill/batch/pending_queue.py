"""The calls that can share a batch, gathering until it is time to send them."""

import os
from collections import deque
from time import monotonic

from evalmill.batch.api import BatchTooLarge
from evalmill.batch.batch import Batch
from evalmill.batch.state import BatchCall, BatchState
from evalmill.batch.submissions import Submission
from evalmill.batch.support import BatchModel
from evalmill.models.faults import Throttled

MAX_IDLE_S = 30.0
"""Seconds with no new call after which a batch goes anyway: tasks may be stuck behind an agent's own lock."""
ENVELOPE_BYTES = 128
"""The bytes that a batch adds to each request."""


class PendingQueue:
    """The unsent calls to one model that need the same beta features."""

    def __init__(self, state: BatchState, model: BatchModel) -> None:
        self.model = model
        self.api = api = model.api
        self.calls: deque[tuple[BatchCall, int]] = deque()
        self._state = state
        self._bytes = 0
        self._max_requests = api.max_requests
        self._max_open: int | None = None
        self._joined_at = 0.0

    def add(self, call: BatchCall, size: int) -> None:
        self.calls.append((call, size + ENVELOPE_BYTES))
        self._bytes += size + ENVELOPE_BYTES
        self._joined_at = monotonic()

    def next_batch(self, is_idle: bool, others: int) -> Batch | None:
        """The batch to send now, if any.

        `is_idle` says that no more calls can come before a batch ends; `others` counts the model's open batches.
        """
        is_full = len(self.calls) >= self._max_requests or self._bytes > self.api.max_bytes
        is_due = is_full or is_idle or monotonic() - self._joined_at > MAX_IDLE_S
        if not is_due or (self._max_open and others >= self._max_open):
            return None
        taken: list[BatchCall] = []
        total = 0
        while (
            self.calls and len(taken) < self._max_requests and total + self.calls[0][1] <= self.api.max_bytes
        ):
            call, size = self.calls.popleft()
            self._bytes -= size
            if not call.outcome.done():
                taken.append(call)
                total += size
        if not taken:
            return None
        transport = self.api.transport
        submission = Submission(
            token=os.urandom(8).hex(),
            model=transport.name,
            endpoint=transport.endpoint,
            size=total,
            records=[call.record for call in taken],
        )
        return Batch(self._state, submission, dict(enumerate(taken)))

    def ended(self, batch: Batch, others: int) -> None:
        """Learn the provider's unstated limits on batches, if it refused this one for want of room."""
        refusal, count = batch.refusal, len(batch.submission.records)
        if not isinstance(refusal, BatchTooLarge | Throttled):
            return
        self._max_open = max(1, others)
        if others:
            return
        if count == 1 or isinstance(refusal, Throttled):
            self._state.halt("rate_limit", f"{self.api.transport.name} has no room for a batch. {refusal}")
        self._max_requests = min(self._max_requests, (count + 1) // 2)
