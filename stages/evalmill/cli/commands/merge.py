from typing import Any

import click

from evalmill.cli.options import json_option, settings_options
from evalmill.config.gates import GateSettings


@click.command("merge")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="RUN", required=True, help="The new run's folder.")
@settings_options(GateSettings)
@json_option
def command(runs: tuple[str, ...], out: str, as_json: bool, **gates: Any) -> int:
    """Join the shards of a run into one run folder."""
    from evalmill.cli.show import show_summary
    from evalmill.distributed.merge import merge
    from evalmill.run.advice import say_how_to_finish

    run = merge(runs, out, **gates)
    show_summary(run.summary, as_json=as_json)
    if not run.summary["complete"]:
        say_how_to_finish(run.path)
    return run.exit_code


# A merge runs nothing, so it has nothing to stop.
command.params = [flag for flag in command.params if flag.name != "until_decided"]
