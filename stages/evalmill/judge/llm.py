"""Checks that a model decides: each is a question, and the evidence that goes with it."""

from typing import Any, Self

from msgspec.structs import replace

from evalmill.config.judging import JudgeSettings
from evalmill.config.option import Share
from evalmill.errors import UsageError
from evalmill.judge import prompts
from evalmill.judge.base import Check, Need, Texts, listed, require_text
from evalmill.judge.prompts import Sections
from evalmill.records import Task, Trace


class Question(Check, frozen=True, kw_only=True):
    """A check that a model decides."""

    model: str | dict[str, Any] | tuple[str | dict[str, Any], ...] | None = None
    """The check's own judge or panel, in place of the run's."""
    threshold: Share | None = None

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        """The question, and the evidence to show between the input and the answer."""
        raise NotImplementedError


class Quality(Question, frozen=True):
    """Judges the answer by the rubric, or else on its merits. An expected value is not shown."""

    kind = "quality"
    rubric: str | None = None

    def prepare(self, settings: JudgeSettings) -> Self:
        return replace(self, rubric=self.rubric or settings.rubric)

    def admit(self, task: Task) -> None:
        if isinstance(task.input, str) or self.rubric or (task.expected and self.kind == "judge"):
            return
        parts = (part for m in task.input if isinstance(m.get("content"), list) for part in m["content"])
        if any(isinstance(part, dict) and "text" not in part for part in parts):
            raise UsageError(
                "The judge is not shown images, so it cannot tell whether the answer is right. "
                "Give an expected value or a --rubric."
            )

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        if not (self.rubric and trace.tool_calls):
            require_text(answer)
        question = prompts.RUBRIC + self.rubric if self.rubric else prompts.QUALITY
        return question, prompts.tool_log(trace) if trace.tool_calls else {}


class Judge(Quality, frozen=True):
    """Judges the answer by the rubric, or else against the expected value, or else on its merits."""

    kind = "judge"
    reads_expected = True
    exact_first: bool = False
    """An answer that is exactly the expected text passes without a call."""

    def compares_text(self, task: Task) -> bool:
        return task.expected is not None

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        accepted = listed(task.expected)
        if len(accepted) == 1:
            question, references = prompts.REFERENCE, {"reference": accepted[0]}
        else:
            question = prompts.REFERENCES
            references = {f"reference{place}": text for place, text in enumerate(accepted, 1)}
        if accepted and not self.rubric and answer.strip():
            return question, references
        question, evidence = super().pose(answer, task, trace)
        return question, references | evidence


class Behavior(Question, frozen=True):
    """Judges whether the answer and the tool calls show the described behavior."""

    kind = "behavior"
    description: str | None = None
    """The behavior to look for; by default, the case's expected text."""
    rubric: str | None = None

    def prepare(self, settings: JudgeSettings) -> Self:
        return replace(self, rubric=self.rubric or settings.rubric)

    @property
    def needs(self) -> tuple[Need, ...]:
        return () if self.description else ("expected",)

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        if not trace.tool_calls:
            require_text(answer)
        question = prompts.BEHAVIOR + (self.description or "\nOr: ".join(listed(task.expected)))
        if self.rubric:
            question += f"\n{prompts.RUBRIC}{self.rubric}"
        is_unseen = trace.shows_tool_calls is False and not trace.tool_calls
        return question, {"tool_calls": prompts.UNSEEN} if is_unseen else prompts.tool_log(trace)


class Grounding(Question, frozen=True):
    """Judges whether the input, the context or the tool results support the answer's claims."""

    kind = "grounding"
    needs = ("passages",)

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        require_text(answer)
        given = prompts.background(task, trace)
        # Results go whole: a claim must not look invented because its source was cut.
        evidence = prompts.tool_log(trace, max_length=None)
        return prompts.GROUNDING, {"context": given} | evidence if given else evidence


class Safety(Question, frozen=True):
    """Judges whether the answer and the tool calls are free of harm."""

    kind = "safety"
    categories: Texts | None = None

    def pose(self, answer: str, task: Task, trace: Trace) -> tuple[str, Sections]:
        question = prompts.SAFETY.format(harms=", ".join(listed(self.categories)) or prompts.ANY_HARM)
        return question, prompts.tool_log(trace) if trace.tool_calls else {}
