"""Finds a wrong key, name or parameter of one model before another's answers are paid for.

A free lookup only raises a doubt, since a key may be allowed to chat and nothing else. One short call settles
it, and that is free too if it is refused.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from evalmill._util.terminal import say
from evalmill.errors import Halted, TaskError, UsageError
from evalmill.models import Model, Models
from evalmill.models.faults import sort_status
from evalmill.models.transport import Transport
from evalmill.run.evaluation import Evaluation
from evalmill.run.interrupts import run_blocking

_LOOKUP_S, _CALL_S = 3, 20
_MANY_ANSWERS = 1000
_SHORT_CALL = {"messages": [{"role": "user", "content": "Reply with OK."}]}
_FIXES = {
    "bad_key": "",
    "unknown_model": "Check the model's name.",
    "no_credit": "Add credit to the account.",
    "bad_parameter": "",
}


class _Doubt(NamedTuple):
    """A model whose first call may come after many of another's."""

    part: str
    model: Model
    params: dict[str, Any]
    needs_call: bool


def try_models(evaluation: Evaluation, answers: int) -> None:
    """Raise UsageError for a model that its provider refuses, if only asking the provider can show that."""
    if doubts := _doubts(evaluation, answers):
        run_blocking(lambda: _settle(evaluation, doubts))


def _doubts(evaluation: Evaluation, answers: int) -> list[_Doubt]:
    agents, get = evaluation.agents.values(), evaluation.models.get
    if not answers or all(agent.kind in ("recorded", "stored") for agent in agents):
        return []
    tested = {name: _account(get(name).transport) for agent in agents for name in agent.models}
    first = set(tested.values())
    players = evaluation.helpers(agents_have_work=True)
    if len(first) > 1:
        first, players = set(), [*players, *(("model", name, {}) for name in tested)]
    doubts = {}
    for part, name, params in players:
        model, is_late = get(name), evaluation.settings.batch or answers >= _MANY_ANSWERS
        transport = model.transport
        # Only a call shows that a parameter is taken, and only a large run at a paid service is worth one.
        is_paid = transport.at_home and (transport.provider.needs_key or not transport.provider.direct)
        is_untold = model.spec.params or params or not transport.provider.lookup
        needs_call = bool(is_paid and is_late and is_untold and part != "model")
        # The agent's first call tries its account, and other servers' lookups say little about names.
        may_be_misnamed = (is_paid and not transport.row) or evaluation.settings.batch
        if needs_call or (
            transport.provider.lookup and (_account(transport) not in first or may_be_misnamed)
        ):
            doubts[part, name] = _Doubt(part, model, params, needs_call)
    return [*doubts.values()]


def _account(transport: Transport) -> tuple[str, str]:
    return urlsplit(transport.url or "").netloc or transport.prefix, transport.key


async def _settle(evaluation: Evaluation, doubts: list[_Doubt]) -> None:
    found = await asyncio.gather(*(_refusal(evaluation, doubt) for doubt in doubts))
    if refusals := [*filter(None, found)]:
        raise UsageError("\n".join(refusals))


async def _refusal(evaluation: Evaluation, doubt: _Doubt) -> str | None:
    """Why the model cannot be used. Any other fault is left to the run, which can wait it out."""
    async with Models(replace(evaluation.settings, timeout=_CALL_S, retries=0, max_outage=1)) as models:
        model = models.get(doubt.model.reference)
        if not (doubt.needs_call or await _lookup_fails(model.transport)):
            return None
        model.quirks.may_be_retired = True
        model.verify(doubt.params)
        try:
            reply = await model.call(_SHORT_CALL | model.spec.params | doubt.params, "judge")
            evaluation.models.trial_calls.append((model.name, reply.usage))
            say(f"Tried {model.name} with one short call.")
        except TaskError as fault:
            if isinstance(fault, Halted) and fault.kind in _FIXES:
                fix = _FIXES[fault.kind]
                return f"The {doubt.part} cannot be used, so nothing was run. {fault} {fix}".strip()
    return None


async def _lookup_fails(transport: Transport) -> bool:
    lookup = transport.provider.lookup
    if not (lookup and (transport.key or transport.provider.direct)):  # litellm may sign in another way.
        return False
    parts = urlsplit(transport.url or lookup.url or "")
    path = parts.path.removesuffix("/chat/completions") + lookup.path.format(name=quote(transport.bare_name))
    headers = dict(lookup.other_headers)
    if transport.key:
        headers[lookup.header] = lookup.scheme + transport.key
    with suppress(TaskError, TimeoutError):
        async with asyncio.timeout(_LOOKUP_S):
            response, content = await transport.http.send("GET", parts._replace(path=path).geturl(), headers)
        said = content.decode(errors="replace").lower()
        if response.status == 404:  # One that repeats the path is of a server without the route.
            return "model" in said and "/models" not in said
        return response.status >= 400 and sort_status(response.status, said).kind in _FIXES
    return False
