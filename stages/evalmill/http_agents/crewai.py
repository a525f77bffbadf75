"""The `crewai` adapter: a crew behind one route, or a hosted one that is kicked off and then polled."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from evalmill.errors import Fault, UsageError
from evalmill.http_agents.adapter import Adapter
from evalmill.http_agents.data import as_text, first, objects
from evalmill.http_agents.failures import BadReply, crash, is_failed
from evalmill.http_agents.http_turn import Line
from evalmill.http_agents.options import Options
from evalmill.http_agents.replies import OUTPUT_KEYS
from evalmill.http_agents.server import Declined
from evalmill.http_agents.toolcalls import read_steps
from evalmill.http_agents.turn import Answer, Ask
from evalmill.http_agents.usage import amount
from evalmill.models.faults import excerpt
from evalmill.records import ToolCall

_DONE = ("completed", "success", "succeeded", "finished")
_WAITS_FOR_A_PERSON = ("awaiting_human_feedback", "paused")
_FIRST_POLL_S = 0.1

_Outcome = Answer | tuple[str, str]
"""Or else a fault's kind and message."""


class CrewAI(Adapter):
    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        if not options.status_path.startswith("/") or "{id}" not in options.status_path:
            raise UsageError(
                "The adapter option status_path is a path with {id} in it, such as /{id}/status."
            )
        self._base = self.path.removesuffix("/kickoff")
        self._is_hosted = self._base != self.path or (urlsplit(url).hostname or "").endswith(".crewai.com")

    def usual_body(self, ask: Ask) -> Any:
        return {"inputs": ask.full_context | {self.options.input_key or "query": ask.query}}

    async def take(self, ask: Ask, line: Line) -> Answer:
        """The kickoff's id is remembered at once, so that a resume goes on waiting for the same run."""
        number = 0
        while True:
            reply, is_new = await line.once(("kickoff", number), partial(self._kick_off, ask, line))
            outcome, _ = await line.once(
                ("outcome", number), partial(self._outcome, reply, ask, line), _Outcome
            )
            if isinstance(outcome, Answer):
                return outcome
            if is_new:
                raise Fault(*outcome)
            number += 1  # An earlier invocation's kickoff came to nothing.

    async def _outcome(self, reply: Any, ask: Ask, line: Line) -> _Outcome:
        try:
            return self._read(await self._finished(reply, line), ask)
        except Fault as fault:
            if fault.kind in ("agent_outage", "bad_reply", "kickoff_lost"):
                return fault.kind, excerpt(fault.message, line.server.secrets)
            raise

    async def _kick_off(self, ask: Ask, line: Line) -> Any:
        if not self._is_hosted:
            try:
                return await line.post(
                    self.url, self.body(ask), expected=() if self.path else (404, 405), later=True
                )
            except Declined:
                self._is_hosted = True
        return await line.post(self.at(f"{self._base}/kickoff"), self.body(ask), later=True)

    async def _finished(self, reply: Any, line: Line) -> Any:
        kickoff_id = first(reply, "kickoff_id")
        if not kickoff_id or first(reply, *OUTPUT_KEYS) is not None:
            return reply
        url = self.at(
            self._base + self.options.status_path.replace("{id}", quote(as_text(kickoff_id), safe=""))
        )
        wait_s = _FIRST_POLL_S
        while True:
            await line.wait(min(wait_s, self.options.poll_interval))
            wait_s = min(2 * wait_s, self.options.poll_interval)
            try:
                status = await line.get(url, expected=(404,))
            except Declined as declined:
                raise Fault(
                    "kickoff_lost",
                    f"The crew's server does not know kickoff {kickoff_id}. If its status is at another path, set "
                    f"the adapter option status_path. {declined.trouble}",
                ) from None
            state = str(first(status, "state", "status") or "").lower()
            if not state:
                raise BadReply("The kickoff's status has no state.", status)
            if is_failed(state) or state in ("revoked", "cancelled", *_WAITS_FOR_A_PERSON):
                raise crash(status.get("error") or status, "The crew did not finish")
            if state in _DONE:
                return status | {"status": "completed"}

    def _read(self, reply: Any, ask: Ask) -> Answer:
        if not isinstance(reply, dict) or self.paths:
            return self.read(reply, ask)
        if isinstance(result := reply.get("result"), dict) and first(result, "output", "raw") is not None:
            reply = reply | result | {"result": first(result, "output", "raw")}  # A CrewOutput
        tasks = objects(first(reply, "tasks", "tasks_output", "agent_executions"))
        answer = self.read(reply, ask, (*OUTPUT_KEYS, "raw"))
        for task in tasks:
            agent = as_text(first(task, "agent_name", "agent") or "") or None
            answer.tool_calls += read_steps(task.get("tool_calls"))
            answer.tool_calls.append(
                _as_call(task, agent, "agent_execution" if "agent_name" in task else "crew_task")
            )
        return answer


def _as_call(task: dict[str, Any], agent: str | None, usual_name: str) -> ToolCall:
    """A task is traced as a call of its tool, or else under the name that EvalView's cases know."""
    has_failed = task.get("error") or is_failed(task.get("status"))
    return ToolCall(
        as_text(first(task, "tool", "tool_used") or usual_name),
        task.get("inputs") or {key: task[key] for key in ("description",) if key in task},
        first(task, "output", "raw"),
        as_text(task.get("error") or "The task failed.") if has_failed else None,
        as_text(first(task, "id", "task_id") or "") or None,
        amount(task.get("execution_time")),
        agent,
    )
