"""Carries what a run has cost from one invocation to the next, and holds --max-cost to it."""

import os
from contextlib import suppress
from functools import cache

from evalmill._util.jsonio import plain
from evalmill.cost.prices import BATCH_SHARE, Price
from evalmill.errors import UsageError
from evalmill.models import Models
from evalmill.records import Role, Usage
from evalmill.store.checkpoint import Checkpoint
from evalmill.store.folder import RunFolder
from evalmill.store.manifest import Manifest, Spend

_AT_RISK = "at-risk"
"""Under --max-cost, what `unrecorded_usd` would be if the process were killed now."""


def has_new_prices(models: Models, previous: Manifest) -> bool:
    """Whether a --price was added or corrected, for a run that has made calls."""
    return bool(previous.spend) and any(
        previous.prices.get(name) != plain(new) for name, new in models.given_prices.items()
    )


def unrecorded_usd(folder: RunFolder, manifest: Manifest) -> float:
    """What is assumed spent, with the calls that were in flight if the last invocation was killed under --max-cost."""
    if manifest.is_open:
        with suppress(OSError, ValueError):
            return max(manifest.unrecorded_usd, float((folder.checkpoint / _AT_RISK).read_bytes()))
    return manifest.unrecorded_usd


class SpendHistory:
    """A run folder's spend so far, which it hands to the budget and keeps up to date."""

    def __init__(self, models: Models, folder: RunFolder) -> None:
        self._models, self._budget = models, models.budget
        self._folder = folder
        self._pricer = self._priced if models.given_prices else None
        self._price_of = cache(self._find_price)
        self._unpriced: dict[str, str] = {}
        """For each role, a model whose stored replies have tokens and no price."""
        self._path = folder.checkpoint / _AT_RISK
        self._file: int | None = None
        self._written = b""

    def review(self, previous: Manifest, *, has_work: bool) -> None:
        """Bring the earlier invocations' count up to date, in memory. Raises UsageError if a cap cannot hold."""
        previous.unrecorded_usd = unrecorded_usd(self._folder, previous)
        is_outdated = previous.is_open or has_new_prices(self._models, previous)
        may_price = self._pricer and any(spend.unpriced_calls for spend in previous.spend.values())
        if is_outdated or may_price or (self._budget and has_work):
            self._recount(previous.spend, is_outdated)
        for role, model in self._unpriced.items():
            if self._budget and has_work and previous.spend[role].unpriced_calls:
                raise UsageError(
                    f"--max-cost covers this run's earlier calls too, and {model} has no known price. "
                    f"Give it in USD per million tokens: --price {model}=INPUT,OUTPUT. Or use another --out."
                )

    def _recount(self, spend: dict[str, Spend], is_outdated: bool) -> None:
        found = Checkpoint(self._folder.memory, {}, self._pricer)
        found.recount_spend(self._see)
        for role, new in found.spend.items():
            old = spend.setdefault(role, new)
            # A damaged checkpoint holds less than was paid for, and a price given once need not be given again.
            if new.calls >= old.calls and (is_outdated or new.unpriced_calls < old.unpriced_calls):
                spend[role] = new

    def _see(self, role: Role, model: str, usage: Usage) -> None:
        if self._budget and (tokens := usage.input_tokens) is not None:
            least = self._budget.least_prompts
            least[model] = min(tokens, least.get(model, tokens))
            if self._models.price_of(model) is None:
                self._budget.learn_rates(model, usage)
            if usage.cost_usd is None:
                self._unpriced[role] = model

    def _find_price(self, model: str, is_batch: bool) -> Price | None:
        price = self._models.given_price(model)
        return price.times(BATCH_SHARE) if price and is_batch else price

    def _priced(self, model: str, usage: Usage, is_batch: bool) -> Usage:
        """Only the user's price replaces a stored cost: a listed one depends on the call's tier and hour."""
        price = self._price_of(model, is_batch)
        return price.applied(usage) if price else usage

    def open(self, manifest: Manifest) -> Checkpoint:
        """The checkpoint, into which all that is paid for from now on is counted."""
        self._manifest = manifest
        checkpoint = Checkpoint(self._folder.memory, manifest.spend, self._pricer)
        self._models.on_discard = checkpoint.put_discard
        for model, usage in self._models.trial_calls:
            checkpoint.put_discard(model, "judge", usage)
        known = sum(spend.priced_usd for spend in manifest.spend.values())
        self._models.count_spent(known, manifest.unrecorded_usd)
        if self._budget:
            self._budget.before_send = self.update
            self._models.earlier_turns = lambda: ((it.turn_usd, it.is_whole) for it in checkpoint.receipts())
        return checkpoint

    def update(self) -> None:
        if not (budget := self._budget):
            return
        self._manifest.unrecorded_usd = budget.unrecorded
        figure = b"%32.12f" % (budget.unrecorded + budget.at_risk)  # Of one width, so one write replaces it.
        if figure != self._written:
            with suppress(OSError):  # A full disk is noticed by the journal.
                if self._file is None:
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
                os.lseek(self._file, 0, os.SEEK_SET)
                os.write(self._file, figure)
                self._written = figure

    def close(self) -> None:
        self.update()
        if self._file is not None:
            os.close(self._file)
            self._file = None
        with suppress(OSError):
            self._path.unlink()
