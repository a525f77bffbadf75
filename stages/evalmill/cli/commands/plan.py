from typing import Any

import click

from evalmill._util.terminal import printable
from evalmill.cli.launch import others_output_diverted
from evalmill.cli.options import SectionedCommand, cases_arguments, json_option, settings_options
from evalmill.config import GROUPS


@click.command("plan", cls=SectionedCommand)
@cases_arguments
@settings_options(*GROUPS)
@json_option
def command(cases: tuple[str, ...], cases_file: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show what `run` would reuse, redo and spend, with no call."""
    from evalmill._util.jsonio import dumps, indented
    from evalmill.eval import Eval
    from evalmill.run.plan import describe_plan

    with others_output_diverted():
        plan = Eval(cases + cases_file, **options).plan()
    click.echo(indented(dumps(plan)) if as_json else printable(describe_plan(plan)))
