"""How a setting is declared. The Python API, the config file and the flags all derive from this."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Option:
    """How a setting is given and shown."""

    help: str
    metavar: str | None = None
    flag: str | None = None
    """The flag's name, where it is not the setting's. It works in files and in Python too."""
    aliases: tuple[str, ...] = ()
    cli: bool = True
    path: bool = False
    """In a config file, it is relative to that file."""
    text_or_file: bool = False
    """`@name` stands for that file's text."""
    code: bool = False
    """It takes Python objects, which a manifest holds as `module:attribute`."""
    varies: bool = False
    """Several values make a variant each."""
    once: bool = False
    """It is about one invocation, so `resume` does not inherit it."""


def option(default: Any, help: str, metavar: str | None = None, **traits: Any) -> Any:
    """Declare a setting. A tuple is a repeatable flag, a dict a repeatable KEY=VALUE, a bool a switch."""
    metadata = {"option": Option(help, metavar, **traits)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)
