"""The Python API."""

import os
import signal
from collections.abc import Iterator
from itertools import tee
from typing import Any

from evalmill.aggregate.run import Run
from evalmill.config import Settings
from evalmill.config.build import canonical
from evalmill.run.advice import say_how_to_finish
from evalmill.run.interrupts import Interrupts, run_blocking
from evalmill.run.invocation import invoke
from evalmill.run.prepared_run import RunRequest
from evalmill.run.request import order_to_continue, order_to_run

Folder = str | os.PathLike[str]


class Eval:
    """Cases, and the options of `evalmill run` as keywords. Options given to a method override these."""

    def __init__(self, cases: Any, **options: Any) -> None:
        self._cases = cases
        self._options = canonical(Settings, options)

    def run(self, out: Folder | None = None, **options: Any) -> Run:
        """Run in the folder `out`, continuing it if it exists. This also works inside a running event loop."""
        return _carry_out(self._order(out, options))

    async def arun(self, out: Folder | None = None, **options: Any) -> Run:
        """`run`, on the caller's event loop. Cancelling it saves the work so far."""
        run = await invoke(order := self._order(out, options), Interrupts())
        say_how_to_finish(run.path, order.settings.outputs)
        return run

    def plan(self, out: Folder | None = None, **options: Any) -> dict[str, Any]:
        """What `run` would reuse, redo and spend. Makes no call, and writes nothing."""
        from evalmill.run.plan import plan

        cases = self._cases
        if isinstance(cases, Iterator):  # `run` will need its rows again.
            self._cases, cases = tee(cases)
        return run_blocking(lambda: plan(Eval(cases, **self._options)._order(out, options)))

    def _order(self, out: Folder | None, options: dict[str, Any]) -> RunRequest:
        return order_to_run(self._cases, self._options | canonical(Settings, options | {"out": out}))


def resume(run: Folder, **options: Any) -> Run:
    """Finish a run and retry its errors. Limits and gates may be changed."""
    return _carry_out(order_to_continue("resume", run, options))


def rejudge(run: Folder, **options: Any) -> Run:
    """Judge a run's stored answers again, by other checks or another judge."""
    return _carry_out(order_to_continue("rejudge", run, options))


def carry_out(order: RunRequest, interrupts: Interrupts) -> Run:
    with interrupts.listening():
        return run_blocking(lambda: invoke(order, interrupts))


def _carry_out(order: RunRequest) -> Run:
    run = carry_out(order, interrupts := Interrupts())
    say_how_to_finish(run.path, order.settings.outputs)
    if interrupts.signals:  # The work is saved, and the program now hears what it would have heard.
        signal.raise_signal(interrupts.signals[0])
    return run
