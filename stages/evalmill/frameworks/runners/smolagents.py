# mypy: disable-error-code="import-not-found"
import copy
import functools
from typing import Any

from smolagents import ActionStep, PlanningStep, TaskStep, Timing, Tool

from evalmill._util.jsonio import plain
from evalmill._util.outages import outage_behind
from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool, as_text, ask
from evalmill.records import Message, ToolCall, text_of


class SmolagentsRunner(FrameworkRunner):
    keeps_state = True

    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        def forward(_: Any, *args: Any, **named: Any) -> Any:
            call = tool.outcome(dict(zip(inputs, args, strict=False)) | named)
            if call.error is not None:
                raise RuntimeError(call.error)
            return call.result

        needed = tool.parameters.get("required", ())
        inputs = {
            name: {
                "type": "any",
                "description": "",
                **schema,
                **({} if name in needed else {"nullable": True}),
            }
            for name, schema in tool.parameters.get("properties", {}).items()
        }
        members = {"name": tool.name, "description": tool.description, "inputs": inputs, "output_type": "any"}
        return type(
            "TaskTool", (Tool,), members | {"forward": forward, "skip_forward_signature_validation": True}
        )()

    def start(self, history: list[Message]) -> None:
        self._outage: Exception | None = None
        self._watch(self.agent, None)
        for message in history:
            said = ActionStep(0, Timing(0, 0), model_output=text_of(message))
            self.agent.memory.steps.append(
                said if message["role"] == "assistant" else TaskStep(text_of(message))
            )

    def reply(self, content: Any) -> Any:
        answer = self.agent.run(
            content, **{"reset": not self.reminds, **self.options, "return_full_result": False}
        )
        if self._outage:
            raise self._outage
        self.said(as_text(answer))
        return answer

    def _watch(self, agent: Any, name: str | None) -> None:
        for kind in (ActionStep, PlanningStep):
            agent.step_callbacks.register(kind, lambda step: self._note_step(step, agent, name))
        for tool_name in agent.tools.keys() - {"final_answer"}:
            agent.tools[tool_name] = self._traced(agent.tools[tool_name], name)
        for member in agent.managed_agents.values():
            self._watch(member, member.name)
        # Out of steps, it asks for a last answer, and passes off a provider's error as that answer.
        agent.model = copy.copy(agent.model)
        agent.model.generate = functools.partial(self._generate, agent.model.generate)

    def _generate(self, generate: Any, *args: Any, **options: Any) -> Any:
        try:
            return generate(*args, **options)
        except Exception as error:
            self._outage = self._outage or outage_behind(error)
            raise

    def _traced(self, tool: Any, agent: str | None) -> Any:
        """A CodeAgent's steps hold only its code, so calls are noted at the tool. Tasks may share the original."""
        traced, forward = copy.copy(tool), tool.forward

        @functools.wraps(forward)
        def noting(*args: Any, **named: Any) -> Any:
            arguments = plain(dict(zip(tool.inputs, args, strict=False)) | named)
            try:
                result = forward(*args, **named)
            except Exception as error:
                self.tool_calls.append(ToolCall(tool.name, arguments, error=str(error), agent=agent))
                raise
            self.tool_calls.append(ToolCall(tool.name, arguments, as_text(result), agent=agent))
            return result

        traced.forward = noting
        return traced

    def _note_step(self, step: Any, agent: Any, name: str | None) -> None:
        if tokens := step.token_usage:
            self.used(agent.model.model_id, tokens.input_tokens, tokens.output_tokens, agent=name)
        named = {"agent": name} if name else {}
        if isinstance(step, PlanningStep):
            self.said(step.plan, agent=name)
        elif step.model_output_message:
            asked = step.model_output_message.tool_calls or ()
            asks = [ask(call.id, call.function.name, call.function.arguments) for call in asked]
            said = {
                "role": "assistant",
                "content": step.model_output,
                **({"tool_calls": asks} if asks else {}),
            }
            self.messages.append(said | named)
            if (seen := step.error or step.observations) and (name or not step.is_final_answer):
                self.messages.append({"role": "tool", "content": str(seen), **named})
