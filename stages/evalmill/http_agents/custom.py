"""A user's own adapter: a function, or an object or class with EvalView's `execute(query, context)`."""

import inspect
import re
from typing import Any

from evalmill._util.hooks import Hook, describe, name_of
from evalmill._util.jsonio import encode, plain
from evalmill.errors import AgentFault, Fault, TaskError, UsageError, own_error_behind
from evalmill.http_agents.adapter import Adapter
from evalmill.http_agents.data import first
from evalmill.http_agents.failures import BadReply, crash
from evalmill.http_agents.http_turn import Line
from evalmill.http_agents.options import Options
from evalmill.http_agents.replies import read_reply
from evalmill.http_agents.turn import Answer, Ask
from evalmill.models.faults import TransientError, Unreachable, excerpt, sort_status
from evalmill.models.rate_limited import ChannelCall
from evalmill.records import Trace
from evalmill.run.verbose import show_reply, show_request

_NO_CONNECTION = (
    "ConnectError",
    "ConnectTimeout",
    "ClientConnectorError",
    "ConnectionRefusedError",
    "gaierror",
)
_BROKEN_CONNECTION = (
    "ConnectionError",
    "RemoteProtocolError",
    "ReadError",
    "ServerDisconnectedError",
    "ClientPayloadError",
)


class Custom(Adapter):
    def __init__(self, code: Any, url: str, options: Options, given: dict[str, Any]) -> None:
        """`given` holds `endpoint`, `headers`, `timeout` and `options`, and each option by its own name."""
        super().__init__(url, options)
        if inspect.isclass(code):
            code = _instance(code, given)
        self._given = given
        self._hook = Hook(
            getattr(code, "execute", code), ["query", "context", "messages", "thread_id", *given], "adapter"
        )

    async def ask(self, ask: Ask, line: Line) -> Answer:
        ctx, secrets = line.ctx, line.server.secrets
        asked = {"query": ask.query, "context": dict(ask.full_context)}

        async def call(_: ChannelCall) -> Any:
            if ctx.settings.verbose:
                show_request(ctx, name_of(self._hook.function), {}, encode(asked), secrets)
            try:
                return await self._hook(
                    **self._given | asked | {"messages": ask.messages, "thread_id": ask.thread_id}
                )
            except (Exception, SystemExit) as error:
                raise _sorted(error, secrets) from None

        value = await line.paced(call)
        if ctx.settings.verbose:
            show_reply(ctx, "returned", encode(value), secrets)
        try:
            return _read(value, ask)
        except TaskError:
            line.heard = encode(value)
            raise


def _instance(kind: type, given: dict[str, Any]) -> Any:
    hook = Hook(kind, [*given], "adapter")
    for name, parameter in inspect.signature(kind).parameters.items():
        # A first parameter of any name is offered the endpoint; with a default, it must sound like one.
        wanted = hook.wants.get(name)
        is_meant = wanted == name or re.search("url|endpoint|address", name)
        if (
            wanted
            and parameter.default is not parameter.empty
            and not (is_meant and given[wanted] is not None)
        ):
            del hook.wants[name]
    try:
        return hook.call_here(**given)
    except Exception as error:
        raise UsageError(f"Cannot make the adapter {name_of(kind)}: {describe(error)}") from error


def _read(value: Any, ask: Ask) -> Answer:
    if value is None:
        raise AgentFault("no_output", "The adapter returned None.")
    if isinstance(value, str):
        return Answer(plain(value))
    if isinstance(value, Trace):
        return _from_trace(value)
    reply = plain(value) if isinstance(value, dict) else _as_data(value)
    if (
        isinstance(reply, dict)
        and "final_output" in reply
        and isinstance(totals := reply.get("metrics"), dict)
    ):
        # An ExecutionTrace must state a cost, so there 0 stands for an unknown one.
        reply |= {"cost": totals.get("total_cost") or None, "tokens": totals.get("total_tokens")}
        reply.pop("session_id", None)
    return read_reply(reply, ask.query)


def _as_data(value: Any, depth: int = 0) -> Any:
    """Also a plain object's attributes, for a trace that is made without EvalView's classes."""
    if depth < 8 and isinstance(value, list | tuple):
        return [_as_data(item, depth + 1) for item in value]
    if depth < 8 and hasattr(value, "__dict__") and not hasattr(value, "model_dump"):
        return {name: _as_data(item, depth + 1) for name, item in vars(value).items()}
    return plain(value)


def _from_trace(trace: Trace) -> Answer:
    if failure := trace.failure:
        raise (AgentFault if failure.by_agent else Fault)(failure.kind, failure.message)
    if trace.output is None:
        raise BadReply("The adapter's Trace has no output.", trace)
    steps = [message for message in trace.messages if message.get("role") not in ("user", "system")]
    if steps and first(steps[-1], "content") == trace.output:
        steps.pop()
    return Answer(
        trace.output, steps, trace.tool_calls, trace.calls, trace.finish_reason, trace.first_token_s
    )


def _sorted(error: BaseException, secrets: list[str]) -> Exception:
    """The adapter's HTTP client is unknown, so its errors are told by their names."""
    if ours := own_error_behind(error):
        return ours
    said, causes = excerpt(describe(error), secrets), [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and len(causes) < 10:
        causes.append(cause)
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if names.intersection(_NO_CONNECTION):
        return Unreachable("unreachable", f"No connection: {said}")
    if names.intersection(_BROKEN_CONNECTION):
        return TransientError("connection", f"The connection broke: {said}")
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(status, int) and status >= 400:
        trouble = sort_status(status, said, getattr(response, "headers", None) or {}, secrets)
        return (
            trouble if status == 401 or isinstance(trouble, Fault) else Fault("bad_request", trouble.message)
        )
    return crash(said, "The adapter raised")
