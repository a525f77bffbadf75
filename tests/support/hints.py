"""Following the advice in an error message to the letter."""

import re
import shlex

_WORD = r"""(?:'[^']*'|[^\s'])+?"""


def suggested(message, flag):
    """The arguments that a message suggests, as a shell would read them: each use of the flag, with its value."""
    uses = re.findall(rf"{flag} ({_WORD})(?=[.,;)]?(?:\s|$))", " ".join(message.split()))
    assert uses, f"{message!r} does not suggest {flag}"
    return [[flag, *shlex.split(value)] for value in uses]
