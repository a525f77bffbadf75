"""What `run`, `resume` and `rejudge` share: carrying out an order, and saying how it went."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click

from evalmill.cli.options import SectionedCommand, json_option, settings_options
from evalmill.settings import CHANGEABLE

if TYPE_CHECKING:
    from evalmill.running.work import Order


def launch(make_order: Callable[[], "Order"], as_json: bool) -> int:
    from evalmill.cli.show import show_summary
    from evalmill.running.eval import carry_out
    from evalmill.running.interrupts import Interrupts

    interrupts = Interrupts(owns_process=True)
    with others_output_diverted() if as_json else nullcontext():
        run = carry_out(make_order(), interrupts)
    show_summary(run.summary, as_json=as_json)
    return 128 + interrupts.signals[0] if interrupts.signals else run.exit_code


def continuing_command(name: str, help: str) -> click.Command:
    @click.command(name, cls=SectionedCommand, help=help)
    @click.argument("run")
    @settings_options(*CHANGEABLE[name])
    @json_option
    def command(run: str, as_json: bool, **options: Any) -> int:
        from evalmill.running.orders import order_to_continue

        return launch(lambda: order_to_continue(name, run, options), as_json)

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
