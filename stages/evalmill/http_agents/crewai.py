"""The `crewai` adapter: a crew behind one route, or a hosted one that is kicked off and then polled."""

from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from evalmill.errors import Fault, UsageError
from evalmill.execute.replies.data import as_text, first, objects
from evalmill.execute.replies.toolcalls import read_steps
from evalmill.execute.replies.turn import TurnReply
from evalmill.execute.replies.usage import amount
from evalmill.http_agents.adapter import HttpAdapter
from evalmill.http_agents.failures import BadReply, crash, is_failed
from evalmill.http_agents.http_turn import TurnClient
from evalmill.http_agents.options import AdapterOptions
from evalmill.http_agents.replies import OUTPUT_KEYS
from evalmill.http_agents.server import Declined
from evalmill.http_agents.turn import TurnRequest
from evalmill.models.faults import excerpt
from evalmill.records import ToolCall

_DONE = ("completed", "success", "succeeded", "finished")
_WAITS_FOR_A_PERSON = ("awaiting_human_feedback", "paused")
_FIRST_POLL_S = 0.1

_Outcome = TurnReply | tuple[str, str]
"""A kickoff's answer, or else a fault's kind and message."""


class CrewAI(HttpAdapter):
    """Kicks a crew off, and polls for its result if the reply does not hold it."""

    output_keys = (*OUTPUT_KEYS, "raw")

    def __init__(self, url: str, options: AdapterOptions) -> None:
        super().__init__(url, options)
        if not options.status_path.startswith("/") or "{id}" not in options.status_path:
            raise UsageError(
                "The adapter option status_path is a path with {id} in it, such as /{id}/status."
            )
        self._base = self.path.removesuffix("/kickoff")
        self._is_hosted = self._base != self.path or (urlsplit(url).hostname or "").endswith(".crewai.com")

    def usual_body(self, turn: TurnRequest) -> Any:
        return {"inputs": turn.full_context | {self.options.input_key or "query": turn.query}}

    async def take(self, turn: TurnRequest, client: TurnClient) -> TurnReply:
        """Take one turn. The kickoff's id is remembered at once, so that a resume waits for the same run."""
        number, once = 0, client.meter.once
        while True:
            reply, is_new = await once(("kickoff", number), partial(self._kick_off, turn, client))
            outcome, _ = await once(
                ("outcome", number), partial(self._outcome, reply, turn, client), _Outcome
            )
            if isinstance(outcome, TurnReply):
                return outcome
            if is_new:
                raise Fault(*outcome)
            number += 1  # An earlier invocation's kickoff came to nothing.

    async def _outcome(self, reply: Any, turn: TurnRequest, client: TurnClient) -> _Outcome:
        try:
            return self.read(await self._finished(reply, client), turn)
        except Fault as fault:
            if fault.kind in ("agent_outage", "bad_reply", "kickoff_lost"):
                return fault.kind, excerpt(fault.message, client.meter.server.secrets)
            raise

    async def _kick_off(self, turn: TurnRequest, client: TurnClient) -> Any:
        if not self._is_hosted:
            with suppress(Declined):
                return await client.post(
                    self.url, self.body(turn), () if self.path else (404, 405), later=True
                )
            self._is_hosted = True
        return await client.post(self.at(f"{self._base}/kickoff"), self.body(turn), later=True)

    async def _finished(self, reply: Any, client: TurnClient) -> Any:
        kickoff_id = first(reply, "kickoff_id")
        if not kickoff_id or first(reply, *OUTPUT_KEYS) is not None:
            return reply
        path = self.options.status_path.replace("{id}", quote(as_text(kickoff_id), safe=""))
        wait_s = min(_FIRST_POLL_S, self.options.poll_interval)
        while True:
            await client.meter.wait(wait_s)
            wait_s = min(2 * wait_s, self.options.poll_interval)
            try:
                status = await client.get(self.at(self._base + path), (404,))
            except Declined as declined:
                raise Fault(
                    "kickoff_lost",
                    f"The crew's server does not know kickoff {kickoff_id}. If its status is at another path, set "
                    f"the adapter option status_path. {declined.error}",
                ) from None
            state = str(first(status, "state", "status") or "").lower()
            if not state:
                raise BadReply("The kickoff's status has no state.", status)
            if is_failed(state) or state in ("revoked", "cancelled", *_WAITS_FOR_A_PERSON):
                raise crash(status.get("error") or status, "The crew did not finish")
            if state in _DONE:
                return status | {"status": "completed"}

    def read(self, reply: Any, turn: TurnRequest) -> TurnReply:
        if not isinstance(reply, dict) or self.paths:
            return super().read(reply, turn)
        if isinstance(result := reply.get("result"), dict) and first(result, "output", "raw") is not None:
            reply = reply | result | {"result": first(result, "output", "raw")}  # A CrewOutput
        answer = super().read(reply, turn)
        for task in objects(first(reply, "tasks", "tasks_output", "agent_executions")):
            answer.tool_calls += [*read_steps(task.get("tool_calls")), _as_call(task)]
        return answer


def _as_call(task: dict[str, Any]) -> ToolCall:
    """Return a crew's task as a call of its tool, or else under the name that EvalView's cases know."""
    usual_name = "agent_execution" if "agent_name" in task else "crew_task"
    has_failed = task.get("error") or is_failed(task.get("status"))
    return ToolCall(
        as_text(first(task, "tool", "tool_used") or usual_name),
        task.get("inputs") or {key: task[key] for key in ("description",) if key in task},
        first(task, "output", "raw"),
        as_text(task.get("error") or "The task failed.") if has_failed else None,
        as_text(first(task, "id", "task_id") or "") or None,
        amount(task.get("execution_time")),
        as_text(first(task, "agent_name", "agent") or "") or None,
    )
