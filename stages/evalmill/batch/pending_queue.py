"""The calls that can share a batch, gathering until it is time to send them."""

import os
from collections import deque
from time import monotonic

from evalmill.batch.api import Api, Crowded
from evalmill.batch.batch import Batch
from evalmill.batch.ledger import Submission
from evalmill.batch.state import Call, Office
from evalmill.cost.prices import Price
from evalmill.models.faults import Throttled

PATIENCE_S = 30.0
"""Tasks may be held up by the very calls that wait here, as behind an agent's own lock."""
ENVELOPE_BYTES = 128
"""What a batch adds to each request."""


class Lane:
    def __init__(self, office: Office, api: Api, price: Price | None) -> None:
        self.api = api
        self.price = price
        self.calls: deque[tuple[Call, int]] = deque()
        self._office = office
        self._bytes = 0
        self._most_requests = api.most_requests
        self._most_open: int | None = None
        self._joined_at = 0.0

    def add(self, call: Call, size: int) -> None:
        self.calls.append((call, size + ENVELOPE_BYTES))
        self._bytes += size + ENVELOPE_BYTES
        self._joined_at = monotonic()

    def next_batch(self, is_still: bool, others: int) -> Batch | None:
        """`is_still` says that no more calls can come before a batch ends; `others` counts the model's."""
        is_full = len(self.calls) >= self._most_requests or self._bytes > self.api.most_bytes
        is_due = is_full or is_still or monotonic() - self._joined_at > PATIENCE_S
        if not is_due or (self._most_open and others >= self._most_open):
            return None
        taken: list[Call] = []
        total = 0
        while (
            self.calls
            and len(taken) < self._most_requests
            and total + self.calls[0][1] <= self.api.most_bytes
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
            slips=[call.slip for call in taken],
        )
        return Batch(self._office, submission, dict(enumerate(taken)))

    def ended(self, batch: Batch, others: int) -> None:
        """A provider's queue has a limit that it does not state: learn it from its refusals."""
        refusal, count = batch.refusal, len(batch.submission.slips)
        if not isinstance(refusal, Crowded | Throttled):
            return
        self._most_open = max(1, others)
        if others:
            return
        if count == 1 or isinstance(refusal, Throttled):
            self._office.halt("rate_limit", f"{self.api.transport.name} has no room for a batch. {refusal}")
        self._most_requests = min(self._most_requests, (count + 1) // 2)
