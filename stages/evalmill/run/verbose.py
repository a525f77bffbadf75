"""What `--verbose` shows."""

from collections.abc import Iterable, Mapping

from evalmill._util.redaction import MASK
from evalmill._util.terminal import say
from evalmill.config.addresses import sealed_headers
from evalmill.context import Context
from evalmill.records import Message, Task, text_of

_SHOWN = 20_000
_SHORTEST_SECRET = 4


def show_request(
    ctx: Context, what: str, headers: Mapping[str, str], body: bytes | None, secrets: Iterable[str]
) -> None:
    if ctx.settings.verbose:
        named = [f"{name}: {value}" for name, value in sealed_headers(dict(headers.items())).items()]
        _show(f"{ctx.task.id} >", "\n".join([what, *named, (body or b"").decode(errors="replace")]), secrets)


def show_reply(ctx: Context, status: int | str, body: bytes | bytearray, secrets: Iterable[str]) -> None:
    if ctx.settings.verbose:
        _show(f"{ctx.task.id} <", f"{status}\n{body.decode(errors='replace')}", secrets)


class ShowTurns:
    """The callback that shows what these variants' agents are asked, and what they answer."""

    def __init__(self, variants: set[str]) -> None:
        self._variants = variants

    async def on_agent_start(self, task: Task, variant: str, input: str | list[Message] | None) -> None:
        if input is not None and variant in self._variants:
            _show(f"{task.id} >", text_of(Task(input).messages[-1]), ())

    async def on_agent_end(self, task: Task, variant: str, output: str | None) -> None:
        if output is not None and variant in self._variants:
            _show(f"{task.id} <", output, ())


def _show(mark: str, text: str, secrets: Iterable[str]) -> None:
    for secret in secrets:
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
    more = [f"... and {len(text) - _SHOWN:,} more characters"] if len(text) > _SHOWN else []
    say("\n".join(f"{mark} {line}" for line in [*text[:_SHOWN].splitlines(), *more] if line))
