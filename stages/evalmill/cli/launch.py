"""What `run`, `resume` and `rejudge` share: carrying out a request, and saying how it went."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from evalmill.cli.options import SectionedCommand, json_option, settings_options
from evalmill.cli.tuning import import_structlog, lasting_objects
from evalmill.config import CHANGEABLE


def launch(command: str, target: Any, options: dict[str, Any], as_json: bool) -> int:
    """`target` is the cases for `run`, and otherwise the run's folder."""
    with lasting_objects():
        import_structlog()
        from evalmill.cli.show import show_summary
        from evalmill.eval import carry_out
        from evalmill.run.advice import say_how_to_finish
        from evalmill.run.interrupts import Interrupts
        from evalmill.run.request import request_to_continue, request_to_run

    interrupts = Interrupts(owns_process=True)
    with others_output_diverted() if as_json else nullcontext():
        is_run = command == "run"
        request = request_to_run(target, options) if is_run else request_to_continue(command, target, options)
        run = carry_out(request, interrupts)
    show_summary(run.summary, as_json=as_json)
    say_how_to_finish(run.path, request.settings.outputs)
    return 128 + interrupts.signals[0] if interrupts.signals else run.exit_code


def continuing_command(name: str, help: str) -> click.Command:
    @click.command(name, cls=SectionedCommand, help=help)
    @click.argument("run")
    @settings_options(*CHANGEABLE[name])
    @json_option
    def command(run: str, as_json: bool, **options: Any) -> int:
        return launch(name, run, options, as_json)

    return command


@contextmanager
def others_output_diverted() -> Iterator[None]:
    """Whatever users' code and its child processes print goes to standard error."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
