"""Task -> Job: one for each variant and repeat."""

from collections.abc import Iterator, Sequence

from evalmill.records import Job
from evalmill.store.keys import JobMaker
from evalmill.store.spool import Spool, decode_task

Ticket = tuple[JobMaker, bytes, int, int]
"""A job before it is made: its maker, its task as JSON, its repeat and the task's position."""


def tickets(spool: Spool, makers: Sequence[JobMaker], repeats: int) -> Iterator[Ticket]:
    """Task by task, so that a run cut short has compared its variants on the same tasks."""
    tries = [(maker, repeat) for repeat in range(repeats) for maker in makers]
    for position, stored in enumerate(spool):
        for maker, repeat in tries:
            yield maker, stored, repeat, position


def make_job(ticket: Ticket) -> Job:
    """Each job gets a task of its own, so that an agent that alters one cannot reach another's."""
    maker, stored, repeat, position = ticket
    task = decode_task(stored)
    return maker.job(task, stored, repeat if task.repeat is None else task.repeat, position)
