"""Following the advice in an error message to the letter."""

import re
import shlex
from pathlib import Path

_WORD = r"""(?:'[^']*'|[^\s'])+?"""


def suggested(message, flag):
    """The arguments that a message suggests, as a shell would read them: each use of the flag, with its value."""
    uses = re.findall(rf"{flag} ({_WORD})(?=[.,;)]*(?:\s|$))", " ".join(message.split()))
    assert uses, f"{message!r} does not suggest {flag}"
    return [[flag, *shlex.split(value)] for value in uses]


# Each of these returns a step, which takes a command's arguments and its message, and returns the next arguments.


def _filled(text, blanks):
    for blank, value in blanks.items():
        text = text.replace(blank, value)
    return text


def _assert_names(message, flag):
    assert re.search(rf"{flag}(?![\w-])", message), f"{message!r} does not name {flag}"


def _without(args, flag):
    at = len(args) - 1 - args[::-1].index(flag)
    has_value = any(not value.startswith("--") for value in args[at + 1 : at + 2])
    return args[:at] + args[at + 1 + has_value :]


def take(flag, nth=0, **blanks):
    """Add a flag with the value that the message spells out, its blanks filled in."""
    return lambda args, message: args + suggested(_filled(message, blanks), flag)[nth]


def add(words):
    """Add a flag that the message only names."""

    def step(args, message):
        _assert_names(message, words.split()[0])
        return args + shlex.split(words)

    return step


def drop(flag):
    """Remove the last use of a flag that the message names."""

    def step(args, message):
        _assert_names(message, flag)
        return _without(args, flag)

    return step


def move(flag, other):
    """Give a flag's value to another, which the message names."""
    return lambda args, message: add(f"{other} {args[args.index(flag) + 1]}")(_without(args, flag), message)


def change(words):
    """Give another value to a flag that the message names."""
    return lambda args, message: add(words)(_without(args, words.split()[0]), message)


def paste(start, **blanks):
    """Replace the command with the one that the message spells out, up to the end of its clause."""

    def step(args, message):
        command = re.search(rf"evalmill ({start}.*?)(?:`|[.,](?:\s|$)|$)", _filled(message, blanks), re.M)
        assert command, f"{message!r} does not spell out `evalmill {start}`"
        return shlex.split(command[1])

    return step


def then(words):
    """Add words of the user's own, such as the options that a message says to give again."""
    return lambda args, message: args + shlex.split(words)


def rewrite(name, text):
    """Edit a file, as the message says to."""

    def step(args, message):
        Path(name).write_text(text)
        return args

    return step


def swap(old, new):
    """Correct a part of the command in a way that is the user's own."""
    return lambda args, message: shlex.split(shlex.join(args).replace(old, new))
