import signal
import sys
import threading
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import click

from evalmill._util.terminal import say
from evalmill.errors import UsageError
from evalmill.standin import StandIn
from evalmill.standin.options import StandInOptions

_METAVARS = {int: "N", float: "X", str: "FILE"}
_FLAGS: list[click.Parameter] = [
    click.Option(
        [f"--{option.name.replace('_', '-')}"],
        type=option.metadata["type"],
        is_flag=option.metadata["type"] is bool,
        metavar="PROVIDER" if option.name == "strict" else _METAVARS.get(option.metadata["type"]),
        default=option.default,
        show_default=bool(option.default),
        help=option.metadata["help"],
    )
    for option in fields(StandInOptions)
]


@click.command("standin", params=_FLAGS)
def command(**options: Any) -> None:
    """Serve a stand-in provider on loopback, for dry runs.

    It is not a model. It prints its URL, serves until it is stopped, and then prints its count of calls.
    """
    from evalmill._util.jsonio import dumps

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with ExitStack() as serving:
        try:
            standin = serving.enter_context(StandIn(**options))
        except (ValueError, OSError) as error:
            raise UsageError(f"Cannot start the stand-in: {error}") from None
        print(standin.url, flush=True)
        say("This is a stand-in, not a model. Ctrl-C stops it. To use it from another shell:")
        exports = " ".join(f"{name}={value}" for name, value in standin.env.items())
        print(f"export {exports}", file=sys.__stderr__, flush=True)  # Unmasked, since its key is no secret.
        while not stop.wait(0.2):  # A signal that lands in the server's thread does not end a wait.
            pass
    say(dumps(standin.stats()).decode())
