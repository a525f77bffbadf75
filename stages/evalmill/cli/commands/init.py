import shlex
from pathlib import Path

import click

from evalmill._util.terminal import say


@click.command("init")
@click.argument("folder", default=".")
def command(folder: str) -> None:
    """Write a starter that runs as it is: a config, cases and an agent."""
    from evalmill.cli.init_project import write_starter

    written = write_starter(Path(folder))
    config = "" if Path(folder) == Path() else f" {shlex.quote(str(written[0]))}"
    say(f"Wrote {', '.join(map(str, written))}.\nNext: evalmill run{config}")
