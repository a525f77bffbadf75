"""Holds users' code to --max-cost, by the costs that it reports."""

import dataclasses
from collections.abc import Callable

from evalmill.context.attempt import Attempt
from evalmill.cost.budget import Budget
from evalmill.cost.reported import ReportedCosts, known_cost
from evalmill.errors import Halted
from evalmill.records import Call, Usage
from evalmill.run.evaluation import Evaluation
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.entries import Receipt
from evalmill_pipeline.stages import Stage


class Meter:
    """Charges each receipt to the budget, and starts users' agents and checks only while there is room."""

    def __init__(self, evaluation: Evaluation, budget: Budget, checkpoint: Checkpoint) -> None:
        self._evaluation, self._budget, self._checkpoint = evaluation, budget, checkpoint
        self._costs: dict[tuple[str, str], ReportedCosts] = {}
        self._paid: dict[int, list[Call]] = {}
        """What each attempt under way has reported, by its row key."""
        checkpoint.on_receipt = self._charge

    def metered(self, stage: Stage) -> Stage:
        """The stage, with its work admitted by the budget where that runs users' code."""
        agents = self._evaluation.agents
        runs_code: dict[str, Callable[[Attempt], bool]] = {
            "execute": lambda attempt: not attempt.trace and agents[attempt.job.variant].kind == "code",
            "judge": lambda attempt: self._evaluation.grader.runs_user_code,
        }
        if stage.name not in runs_code or self._evaluation.settings.batch:
            return stage  # With --batch, a task that went alone would have a batch to itself.

        async def work(attempt: Attempt) -> Attempt | None:
            going_on: Attempt | None = await (
                self._admitted(stage, attempt) if runs_code[stage.name](attempt) else stage.work(attempt)
            )
            return going_on

        return dataclasses.replace(stage, work=work)

    async def _admitted(self, stage: Stage, attempt: Attempt) -> Attempt | None:
        costs, row_key = self._costs_of(stage.name, attempt.job.variant), attempt.job.row_key
        try:
            charged = await costs.admit()
        except Halted:
            if stage.name == "judge" and not costs.dearest:  # Checks that cost nothing can still finish.
                judged: Attempt | None = await stage.work(attempt)
                return judged
            attempt.release()
            return None
        paid = self._paid[row_key] = []
        try:
            going_on: Attempt | None = await stage.work(attempt)
            return going_on
        finally:
            del self._paid[row_key]
            # One that broke off may have spent without saying so.
            broke_off = stage.name == "execute" and bool(attempt.trace and attempt.trace.failure)
            costs.settle(charged, paid or [Call(usage=Usage(cost_usd=0.0))], broke_off and not paid)
            if unpriced := [call for call in paid if call.usage.cost_usd is None]:
                self._evaluation.models.halt("unknown_cost", _cannot_be_kept(unpriced[0].model))

    def _costs_of(self, stage: str, variant: str) -> ReportedCosts:
        if (stage, variant) not in self._costs:
            earlier = (
                (receipt.turn_usd, receipt.is_whole)
                for receipt in (self._checkpoint.receipts() if self._budget.spent else ())
                if stage == "execute" or receipt.calls[0].role == "judge"
            )
            self._costs[stage, variant] = ReportedCosts(self._budget, earlier, calls_models=True)
        return self._costs[stage, variant]

    def _charge(self, row_key: int, receipt: Receipt) -> None:
        self._budget.charge(known_cost(receipt.calls)[0])
        self._paid.get(row_key, []).extend(receipt.calls)


def _cannot_be_kept(model: str | None) -> str:
    price = f"give its price in USD per million tokens, as --price {model}=INPUT,OUTPUT, or " if model else ""
    return (
        f"--max-cost cannot be kept, since a call to {model or 'a model'} has no known cost. "
        f"To go on, {price}have the code that made it record its `cost_usd`."
    )
