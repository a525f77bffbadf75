"""Sends the batches that have gathered, and follows them and those that earlier invocations left."""

from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from evalmill._util.terminal import say
from evalmill.batch.admission import Gate
from evalmill.batch.batch import Batch
from evalmill.batch.pending_queue import Lane
from evalmill.batch.state import Call, Office, spare_key
from evalmill.batch.support import Offers, Terms
from evalmill.errors import Halted, UsageError

_LOOK_EVERY_S, _STILL_LOOKS = 0.04, 3


class Dispatcher:
    def __init__(self, office: Office, offers: Offers, gates: list[Gate]) -> None:
        self._office = office
        self._offers = offers
        self._gates = gates
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._batches: list[Batch] = []
        """Those that are under way, or that could not be followed."""

    def take_up(self) -> dict[int, Call]:
        """The calls that earlier invocations submitted, by their keys."""
        office, earlier = self._office, {}
        found = office.ledger.read()
        # A kill midway through a download leaves some of a batch's replies kept already.
        kept = found and office.keeper.holds(
            key for one in found for slip in one.slips for key in (slip.key, spare_key(one, slip))
        )
        for submission in found:
            calls = {
                place: Call(slip, holds_budget=True)
                for place, slip in enumerate(submission.slips)
                if slip.key not in kept and spare_key(submission, slip) not in kept
            }
            for call in calls.values():
                earlier[call.slip.key] = call
                if office.budget:
                    office.budget.hold(call.slip.most_usd)
            office.ids.update(filter(None, [submission.id]))
            self._batches.append(Batch(office, submission, calls))
        return earlier

    def lane(self, terms: Terms, features: str) -> Lane:
        name = (terms.api.transport.name, features)
        if name not in self._lanes:
            self._lanes[name] = Lane(self._office, terms.api, terms.price)
        return self._lanes[name]

    async def run(self, is_busy: Callable[[], bool]) -> None:
        """Until the run is ending, and each batch has had its last look."""
        leaving, seen, still_looks = self._office.leaving, 0, 0
        async with anyio.create_task_group() as group:
            for batch in self._batches:
                group.start_soon(self._follow_earlier, batch)
            while True:
                await leaving.sleep(_LOOK_EVERY_S)
                if leaving.has_rung():
                    return
                moves = sum(gate.changes for gate in self._gates) + self._gathered()
                seen, still_looks = (
                    moves,
                    0 if moves != seen or is_busy() or self._is_moving() else still_looks + 1,
                )
                self._send(group, still_looks >= _STILL_LOOKS)

    def _gathered(self) -> int:
        return sum(len(lane.calls) for lane in self._lanes.values())

    def _is_moving(self) -> bool:
        return any(gate.working for gate in self._gates) or any(batch.is_moving for batch in self._batches)

    def _send(self, group: TaskGroup, is_still: bool) -> None:
        for lane in self._lanes.values():
            while batch := lane.next_batch(is_still, self._open_for(lane)):
                self._batches.append(batch)
                group.start_soon(self._follow_new, lane, batch)

    async def _follow_new(self, lane: Lane, batch: Batch) -> None:
        await batch.see_through(lane.api, lane.price)
        self._retire(batch)
        lane.ended(batch, self._open_for(lane))

    def _open_for(self, lane: Lane) -> int:
        name = lane.api.transport.name
        return sum(batch.submission.model == name and not batch.is_over for batch in self._batches)

    async def _follow_earlier(self, batch: Batch) -> None:
        submission = batch.submission
        try:
            terms = await self._offers.of_submitted(submission)
        except UsageError as error:
            batch.give_up(Halted("usage", str(error)))
            return
        self._office.tell(
            f"Reattaching to batch {batch.name}: {len(submission.slips):,} requests to {submission.model}."
        )
        await batch.see_through(terms.api, terms.price)
        self._retire(batch)

    def _retire(self, batch: Batch) -> None:
        if not batch.is_on_record:
            self._batches.remove(batch)

    def waiting_for(self) -> str:
        """In words, for the progress display."""
        under_way = [batch for batch in self._batches if not batch.is_over]
        gathered = self._gathered()
        parts = [f"{gathered:,} calls gathered"] if gathered else []
        if under_way:
            done = sum(batch.done for batch in under_way)
            total = sum(len(batch.submission.slips) for batch in under_way)
            which = f"batch {under_way[0].name}" if len(under_way) == 1 else f"{len(under_way)} batches"
            parts.insert(0, f"waiting for {which}: {done:,}/{total:,} answered")
        return ", ".join(parts)

    def say_what_is_left(self) -> None:
        cause = self._office.halt.cause
        left = [batch for batch in self._batches if batch.is_on_record]
        for batch in left:
            if batch.problem and not (cause and cause.message == batch.problem.message):
                say(batch.problem.message)
        if running := [batch for batch in left if not batch.problem]:
            names = ", ".join(f"{batch.name} ({len(batch.submission.slips):,} requests)" for batch in running)
            say(
                f"Left running at the provider: {names}. "
                "Resuming this run collects the replies and counts their cost; nothing is submitted twice."
            )
