"""Flags, derived from the settings' declarations."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, get_origin

import click

from evalmill.config.build import flag_of, option_of

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print only the summary, as JSON.")


def cases_arguments(command: F) -> F:
    spelt_as_in_evals = click.option("--cases-file", multiple=True, metavar="PATH", help="The same as CASES.")
    return click.argument("cases", nargs=-1)(spelt_as_in_evals(command))


class SettingFlag(click.Option):
    """A flag whose value is None unless it is given, so that a config file or a manifest can supply it."""

    def __init__(self, declarations: list[str], *, section: str, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.section = section


class SectionedCommand(click.Command):
    """Lists its flags under the headings of their settings' groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def settings_options(*groups: type[Any]) -> Callable[[F], F]:
    """Add a flag for each setting of these groups. The command gets them as keywords, None where not given."""

    def decorate(command: F) -> F:
        for group in reversed(groups):
            for field in reversed(dataclasses.fields(group)):
                if option_of(field).cli:
                    command = _flag(field, group.__doc__ or "Options")(command)
        return command

    return decorate


def _flag(field: dataclasses.Field[Any], section: str) -> Callable[[F], F]:
    option = option_of(field)
    names = [f"--{name.replace('_', '-')}" for name in (flag_of(field), *option.aliases)]
    shows_default = type(field.default) in (int, float, str) and field.default
    default = f"{field.default:g}" if isinstance(field.default, float) else field.default
    return click.option(
        *names,
        field.name,
        cls=SettingFlag,
        section=section,
        help=f"{option.help} Default: {default}." if shows_default else option.help,
        metavar=option.metavar,
        callback=lambda ctx, parameter, value: None if value in ((), False) else value,
        **{"multiple": True} if option.varies else _arity(field.type),
    )


def _arity(kind: Any) -> dict[str, Any]:
    if kind == bool | str:  # A switch that may be given a value.
        return {"is_flag": False, "flag_value": True, "type": click.UNPROCESSED}
    return {"is_flag": True} if kind is bool else {"multiple": get_origin(kind) in (tuple, dict)}
