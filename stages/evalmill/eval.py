"""The Python API."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Mapping
from itertools import tee
from typing import TYPE_CHECKING, Any, Unpack

from evalmill.aggregate.run import Run
from evalmill.config import Settings
from evalmill.config.build import canonical, check_values
from evalmill.run.advice import say_how_to_finish
from evalmill.run.interrupts import Interrupts, run_blocking
from evalmill.run.invocation import invoke
from evalmill.run.request import RunRequest, request_to_continue, request_to_run

if TYPE_CHECKING:
    from evalmill.config.keywords import EvalOptions, RejudgeOptions, ResumeOptions, RunOptions
    from evalmill.run.plan import Plan

Folder = str | os.PathLike[str]


class Eval:
    """Cases, and the options of `evalmill run` as keywords. Options given to a method override these."""

    def __init__(self, cases: Any, **options: Unpack[EvalOptions]) -> None:
        self._cases = cases
        self._options = canonical(Settings, options)
        check_values(Settings, self._options)

    def run(self, out: Folder | None = None, **options: Unpack[RunOptions]) -> Run:
        """Run in the folder `out`, continuing it if it exists. This also works inside a running event loop."""
        return _carry_out(self._request(self._cases, out, options))

    async def arun(self, out: Folder | None = None, **options: Unpack[RunOptions]) -> Run:
        """`run`, on the caller's event loop. Cancelling it saves the work so far."""
        run = await invoke(request := self._request(self._cases, out, options), Interrupts())
        say_how_to_finish(run.path, request.settings.outputs)
        return run

    def plan(self, out: Folder | None = None, **options: Unpack[RunOptions]) -> Plan:
        """What `run` would reuse, redo and spend. Makes no call, and writes nothing."""
        from evalmill.run.plan import plan

        cases = self._cases
        if isinstance(cases, Iterator):  # `run` will need its rows again.
            self._cases, cases = tee(cases)
        return run_blocking(lambda: plan(self._request(cases, out, options)))

    def _request(self, cases: Any, out: Folder | None, options: Mapping[str, Any]) -> RunRequest:
        return request_to_run(cases, self._options | canonical(Settings, {**options, "out": out}))


def resume(run: Folder, **options: Unpack[ResumeOptions]) -> Run:
    """Finish a run and retry its errors. Limits and gates may be changed."""
    return _carry_out(request_to_continue("resume", run, options))


def rejudge(run: Folder, **options: Unpack[RejudgeOptions]) -> Run:
    """Judge a run's stored answers again, by other checks or another judge."""
    return _carry_out(request_to_continue("rejudge", run, options))


def carry_out(request: RunRequest, interrupts: Interrupts) -> Run:
    with interrupts.listening():
        return run_blocking(lambda: invoke(request, interrupts))


def _carry_out(request: RunRequest) -> Run:
    run = carry_out(request, interrupts := Interrupts())
    say_how_to_finish(run.path, request.settings.outputs)
    if interrupts.signals:  # The work is saved, and the program now hears what it would have heard.
        signal.raise_signal(interrupts.signals[0])
    return run
