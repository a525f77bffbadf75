# mypy: disable-error-code="import-not-found"
from typing import Any

from crewai import Crew
from crewai.tools.base_tool import Tool
from crewai.utilities.pydantic_schema_utils import create_model_from_schema

from evalmill.frameworks.runners.base import FrameworkRunner, TaskTool
from evalmill.records import Message, text_of


class CrewAIRunner(FrameworkRunner):
    keeps_state = True
    reports_totals = True

    @staticmethod
    def native_tool(tool: TaskTool) -> Any:
        arguments = create_model_from_schema({"title": tool.name, **tool.parameters})
        return Tool(
            name=tool.name,
            description=tool.description,
            args_schema=arguments,
            func=tool.call_sync,
            cache_function=lambda *_: False,  # A tool with state gives another result the second time.
        )

    def start(self, history: list[Message]) -> None:
        self._conversation = list(history)
        self._counted = {id(llm): _tokens(llm) for llm in self._models()}

    def reply(self, content: Any) -> Any:
        try:
            output = self._run_crew(content) if isinstance(self.agent, Crew) else self._run_agent(content)
        finally:
            self._count()
        self._conversation += [
            {"role": "user", "content": content},
            {"role": "assistant", "content": output.raw},
        ]
        return output.pydantic or output.raw

    def _run_crew(self, content: str) -> Any:
        history = "\n".join(f"{message['role']}: {text_of(message)}" for message in self._conversation)
        inputs = {"input": content, "history": history, **self.options.get("inputs", {})}
        output = self.agent.kickoff(**{**self.options, "inputs": inputs})
        for task in output.tasks_output:
            self._note_work(task, task.agent)
        return output

    def _run_agent(self, content: str) -> Any:
        output = self.agent.kickoff(
            [*self._conversation, {"role": "user", "content": content}], **self.options
        )
        self._note_work(output, None)
        return output

    def _note_work(self, output: Any, agent: str | None) -> None:
        """An agent's messages open with its prompt, which holds the conversation so far."""
        messages = [dict(message) for message in output.messages]
        first_ask = next((place for place, m in enumerate(messages) if m.get("tool_calls")), len(messages))
        for message in messages[first_ask:]:
            self.note({key: message[key] for key in message.keys() & _CHAT_KEYS}, agent)
        if self.messages[-1]["role"] != "assistant" or text_of(self.messages[-1]) != output.raw:
            self.said(output.raw, agent=agent)

    def _models(self) -> list[Any]:
        """Each once: the crew's own total counts a model again for every agent that shares it."""
        members = [*getattr(self.agent, "agents", [self.agent]), getattr(self.agent, "manager_agent", None)]
        return list({id(member.llm): member.llm for member in members if member}.values())

    def _count(self) -> None:
        for llm in self._models():
            now, before = _tokens(llm), self._counted.get(id(llm), (0,) * 5)
            self._counted[id(llm)] = now
            requests, *tokens = (after - earlier for after, earlier in zip(now, before, strict=True))
            if requests:
                self.used(llm.model, *tokens)


_CHAT_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id"}


def _tokens(llm: Any) -> tuple[int, ...]:
    used = llm.get_token_usage_summary()
    counts = used.prompt_tokens, used.completion_tokens, used.cached_prompt_tokens, used.reasoning_tokens
    return used.successful_requests, *counts
