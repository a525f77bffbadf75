"""The judge stage: which checks a case gets, and the verdict that they come to."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from evalmill._util.code_fingerprint import source_fingerprint
from evalmill._util.hooks import Hook, name_of
from evalmill._util.jsonio import encode
from evalmill._util.patterns import compiled, extract
from evalmill.config.judging import JudgeSettings
from evalmill.context import Context
from evalmill.errors import Halted, UsageError
from evalmill.judge.answers import without_reasoning
from evalmill.judge.base import Check, NoAnswer, Rule
from evalmill.judge.custom import OFFERED, CustomStep
from evalmill.judge.llm import Behavior, Judge, Quality, Question
from evalmill.judge.panel import PanelStep
from evalmill.judge.specs import build, parse, spec_of
from evalmill.judge.steps import RuleStep, Step, combined, stopped_by
from evalmill.judge.weighting import OUTPUT, Weighting, dimension_of, merged_weights
from evalmill.models import Models
from evalmill.records import Task, Trace, Verdict

REVISION = 1
"""Raise it when a prompt or a built-in check changes, so that stored verdicts are made again."""

_MAX_KINDS_OF_CASE = 1024

AnyCheck = Check | Callable[..., Any]
_CaseChecks = tuple[list[Step], Weighting | None]
"""The checks of one kind of case."""


class Grader:
    """Judges answers by the run's checks and each case's own."""

    def __init__(self, settings: JudgeSettings, default_model: str | None, models: Models) -> None:
        self._models = models
        self._settings = settings = replace(
            settings, judge_models=tuple(self._names_of(settings.judge_models))
        )
        self._judges = self._names_of(settings.judge_models or default_model)
        self._checks = [parse(spec) for spec in settings.checks]
        self._plans: dict[bytes | None, _CaseChecks] = {}
        self.models: list[str] = []
        self.self_judged = False
        self.waits = False

        if settings.extract is not None:
            compiled(settings.extract)
        merged_weights(settings.weights)
        self._steps = self._steps_of([(check, None) for check in self._checks], [])
        own = [step.check for step in self._steps if isinstance(step, CustomStep)]
        self.runs_user_code = bool(own)
        self.needs_environment = any(hook.takes("environment") for hook in own)
        self.specs = [
            spec_of(check) if isinstance(check, Check) else spec
            for spec, check in zip(settings.checks, self._checks, strict=True)
        ]
        self.identity = _identity(settings, self._checks, default_model)

    def _names_of(self, given: Any) -> list[str]:
        """The names of one model or several, any of which may be a mapping."""
        several = given if isinstance(given, list | tuple) else [given]
        return [each if isinstance(each, str) else self._models.get(each).name for each in several if each]

    def admit(self, task: Task) -> None:
        """Raise UsageError if this case cannot be judged."""
        for step in self._plan_for(task)[0]:
            if isinstance(step.check, Check):
                step.check.admit(task)

    async def grade(self, task: Task, trace: Trace, ctx: Context) -> Verdict:
        """Run the case's checks on a trace. One that ended in a failure is not checked."""
        if failure := trace.failure:
            if failure.by_agent:
                return Verdict("failed", 0.0, [], failure)
            return Verdict("error", None, [], failure)
        steps, weighting = self._plan_for(task)
        verdicts = []
        answer = halted = None
        for step in steps:
            try:
                if step.turn is not None:
                    seen = _one_turn(trace, step.turn)
                    text = without_reasoning(seen.output or "")
                else:
                    seen = trace
                    text = answer = self._answer(trace) if answer is None else answer
                verdicts.append(await step.run(text, task, seen, ctx))
            except Halted as error:  # The other checks go on, so that a plan counts every call.
                halted = error
            except Exception as error:
                verdicts.append(stopped_by(error, step.name))
        if halted:
            raise halted
        if weighting:
            return weighting.combine(steps, verdicts)
        return verdicts[0] if len(verdicts) == 1 else combined(verdicts)

    def _answer(self, trace: Trace) -> str:
        answer = without_reasoning(trace.output or "")
        if not answer and trace.output and not trace.tool_calls:
            raise NoAnswer("The output is all reasoning, with no answer after it.")
        pattern = self._settings.extract
        if (found := answer if pattern is None else extract(pattern, answer)) is None:
            raise NoAnswer("The --extract pattern does not match the output.")
        return found

    def _plan_for(self, task: Task) -> _CaseChecks:
        key = None
        if task.expectations or task.scoring:
            key = encode((task.expectations, task.scoring, task.expected is None, len(task.turns)))
        if key not in self._plans:
            if len(self._plans) >= _MAX_KINDS_OF_CASE:
                self._plans.clear()
            self._plans[key] = self._new_plan(task)
        return self._plans[key]

    def _new_plan(self, task: Task) -> _CaseChecks:
        for stated in task.expectations:
            if b"{" in encode(stated.args.get("model")):  # It could send any variable's value to any address.
                raise UsageError("A case can only name its judge. Define that model with --judge-model.")
            if stated.turn is not None and not 0 <= stated.turn < max(len(task.turns), 1):
                raise UsageError(f"The check {stated.check!r} is about a turn that this case does not have.")
        own = [(build(stated.check, stated.args), stated.turn) for stated in task.expectations]
        steps = self._steps
        describes = not task.scoring and any(isinstance(check, Behavior | Quality) for check, _ in own)
        if describes and task.expected is None:
            # The case says what to ask the judge, so a bare `--check judge` has nothing to add.
            steps = [step for step, check in zip(steps, self._checks, strict=True) if check != Judge()]
        steps = self._steps_of(own, steps)
        weighting = Weighting.of(task.scoring, self._settings.weights) if task.scoring else None
        steps = self._steps_of([(check, None) for check in self._implied(task, steps, weighting)], steps)
        for step in steps:
            self._note_needs(step)
        return steps, weighting

    def _implied(self, task: Task, steps: list[Step], weighting: Weighting | None) -> list[Check]:
        """The judge that a case gets without asking for it."""
        if not self._checks and (task.expected is not None or not (steps or weighting)):
            return [Judge(exact_first=True)]
        if weighting is None:
            has_rubric = any(isinstance(step.check, Behavior | Quality) for step in steps)
            return [Quality()] if self._settings.rubric and not (self._checks or has_rubric) else []
        if any(isinstance(step.check, Quality) for step in steps):
            return []
        asserted = set(map(dimension_of, steps)) - {None}
        wanted = self._settings.judge_models and (OUTPUT in asserted or not asserted)
        if wanted or self._settings.rubric or not steps:
            return [Quality(threshold=None if weighting.min_score is None else 0.0)]  # `min_score` decides.
        return []

    def _steps_of(self, checks: list[tuple[Any, int | None]], earlier: list[Step]) -> list[Step]:
        """The earlier steps and then these, each under a name of its own."""
        steps = list(earlier)
        for check, turn in checks:
            label = _label(check) if turn is None else f"turn{turn + 1}.{_label(check)}"
            taken = {step.name for step in steps}
            names = (f"{label}_{count}" if count > 1 else label for count in range(1, len(steps) + 2))
            steps.append(self._step(next(name for name in names if name not in taken), check, turn))
        return steps

    def _step(self, name: str, check: AnyCheck, turn: int | None) -> Step:
        settings = self._settings
        if isinstance(check, Rule):
            return RuleStep(name, check.prepare(settings), turn, settings)
        if isinstance(check, Question):
            models = list(dict.fromkeys(self._names_of(check.model) or self._judges))
            return PanelStep(name, check.prepare(settings), turn, settings, models)
        assert not isinstance(check, Check)
        return CustomStep(name, Hook(check, OFFERED, "check"), turn, settings)

    def _note_needs(self, step: Step) -> None:
        """Record what a step needs of the run: time to wait in, and its judges."""
        self.waits |= not isinstance(step, RuleStep)
        if not isinstance(step, PanelStep):
            return
        if not step.models:
            is_implied = step.name == "judge" and not self._checks
            other = ", or a check that needs none, such as --check exact" if is_implied else ""
            raise UsageError(
                f"The check {step.name!r} needs an LLM judge, and there is none. "
                f"Give --judge-model PROVIDER/NAME{other}."
            )
        self.models += [model for model in step.models if model not in self.models]
        self.self_judged |= not (step.check.model or self._settings.judge_models)


def _label(check: AnyCheck) -> str:
    if isinstance(check, Check):
        return check.name or (f"not_{check.kind}" if check.negate else check.kind)
    return name_of(check).partition(":")[2].rpartition("<locals>.")[2].strip("<>")


def _one_turn(trace: Trace, turn: int) -> Trace:
    outputs = trace.turn_outputs or [trace.output or ""]
    if turn >= len(outputs):
        raise NoAnswer(f"The conversation ended before turn {turn + 1}.")
    events = [event for event in trace.events if event.turn == turn or not event.tool_call]
    return replace(trace, output=outputs[turn], turn_outputs=outputs[: turn + 1], events=events)


def _identity(settings: JudgeSettings, checks: list[AnyCheck], default_model: str | None) -> dict[str, Any]:
    defaults = JudgeSettings()
    identity = {
        field.name: list(value) if isinstance(value, tuple) else value
        for field in fields(JudgeSettings)
        if (value := getattr(settings, field.name)) != getattr(defaults, field.name)
    }
    if checks:
        identity["checks"] = [
            spec_of(check)
            if isinstance(check, Check)
            else {"code": _label(check), "source": source_fingerprint(check)}
            for check in checks
        ]
    if default_model and not settings.judge_models:
        identity["default_judge"] = default_model
    return identity | {"grading_revision": REVISION}
