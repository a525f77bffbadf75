"""What can go wrong, sorted by whose fault it is."""

from collections.abc import Iterable, Iterator


class UsageError(Exception):
    """Bad options or input, found before anything is spent. The message names the place and the fix."""


class TaskError(Exception):
    """Something that ends one task early. `kind` is a short name to group by, such as `timeout`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.attempts = 0
        """Requests made before giving up."""

    def __str__(self) -> str:
        return self.message


class AgentFault(TaskError):
    """The agent's own doing. The task is `failed`, and is not tried again."""


class Fault(TaskError):
    """The provider, the environment or the judge broke. The task is an `error`, which `resume` retries."""


class Rejected(Fault):
    """The provider will never take this request (too long, filtered). An agent may catch it and adapt."""


class Halted(TaskError):
    """The whole run is stopping (no credit, bad key, budget, outage, signal). The task stays pending."""


def causes_of(error: BaseException | None, *, implicit: bool = True) -> Iterator[BaseException]:
    """The exception, and all that led to it. An `implicit` cause is one that was being handled at the time."""
    waiting, seen = [error], set()
    while waiting:
        if (cause := waiting.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            waiting += [cause.__context__, cause.__cause__] if implicit else [cause.__cause__]
            waiting += reversed(cause.exceptions) if isinstance(cause, BaseExceptionGroup) else ()


def own_error_behind(error: BaseException) -> TaskError | UsageError | None:
    """The exception of evalmill's that led to this one: frameworks wrap ours in theirs."""
    causes = causes_of(error, implicit=False)
    return next((cause for cause in causes if isinstance(cause, TaskError | UsageError)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    from difflib import get_close_matches

    names = sorted(known)
    nearest = get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(names)}."
