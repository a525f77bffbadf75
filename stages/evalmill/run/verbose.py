"""What `--verbose` shows."""

from collections.abc import Iterable, Mapping

from evalmill._util.redaction import MASK
from evalmill._util.terminal import say
from evalmill.config.addresses import sealed_headers
from evalmill.context import Context
from evalmill.execute.agent import Agent
from evalmill.records import Task, Trace, text_of

_SHOWN = 20_000
_SHORTEST_SECRET = 4


def show_request(
    ctx: Context, what: str, headers: Mapping[str, str], body: bytes | None, secrets: Iterable[str]
) -> None:
    named = [f"{name}: {value}" for name, value in sealed_headers(dict(headers.items())).items()]
    _show(f"{ctx.task.id} >", "\n".join([what, *named, (body or b"").decode(errors="replace")]), secrets)


def show_reply(ctx: Context, status: int | str, body: bytes, secrets: Iterable[str]) -> None:
    _show(f"{ctx.task.id} <", f"{status}\n{body.decode(errors='replace')}", secrets)


def show_turns(agent: Agent) -> None:
    """For an agent that does not show its own requests."""
    answer = agent.answer

    async def shown(task: Task, ctx: Context) -> str | Trace:
        _show(f"{task.id} >", text_of(task.messages[-1]), ())
        told = await answer(task, ctx)
        _show(f"{task.id} <", told if isinstance(told, str) else told.output or "", ())
        return told

    if not getattr(agent, "shows_requests", False):
        agent.answer = shown  # type: ignore[method-assign]


def _show(mark: str, text: str, secrets: Iterable[str]) -> None:
    for secret in secrets:
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
    more = [f"... and {len(text) - _SHOWN:,} more characters"] if len(text) > _SHOWN else []
    say("\n".join(f"{mark} {line}" for line in [*text[:_SHOWN].splitlines(), *more] if line))
