import os
import signal
import sys
import threading

import click

from evalmill._util.terminal import say


@click.command("view")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="By default 7357, or any free port if that is taken.",
)
@click.option("--no-browser", is_flag=True, help="Do not open the page, even on a terminal.")
def command(runs: tuple[str, ...], port: int | None, no_browser: bool) -> None:
    """Explore runs in a local page, live while they go on.

    RUN is a run's folder, or a folder of runs. It prints the page's URL, and serves until it is stopped.
    """
    import webbrowser

    from evalmill.reports.viewer.server import serving

    stop = threading.Event()
    with serving(runs, port) as url:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        print(url, flush=True)
        say("The viewer is open to this machine only. Ctrl-C stops it.")
        if sys.stdout.isatty() and _has_a_screen() and not no_browser:
            # Some browsers' commands return only when the window is closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        while not stop.wait(0.2):  # A signal that lands in the server's thread does not end a wait.
            pass


def _has_a_screen() -> bool:
    """Without one, as over ssh, a text browser would take over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
