"""All the models and channels of one run, and what they share: the HTTP pool, the budget and the halt."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Self

from anyio import CancelScope

from evalmill._util.halt import Halt
from evalmill.config.limits import LimitSettings
from evalmill.cost import catalog
from evalmill.cost.budget import Budget
from evalmill.cost.prices import FREE, Price
from evalmill.errors import Halted
from evalmill.models.bottleneck import name_bottleneck
from evalmill.models.direct import DirectTransport
from evalmill.models.http import Http, usable_sockets
from evalmill.models.litellm_transport import LitellmTransport
from evalmill.models.model import Model
from evalmill.models.providers import STAND_IN, provider_named, qualify
from evalmill.models.rate_limited import Channel
from evalmill.models.tokens import CEILING
from evalmill.models.transport import Transport
from evalmill.records import Role, Usage
from evalmill_pipeline.ratelimit.pacing import Pacer
from evalmill_pipeline.ratelimit.quotas import Ceiling


class Models:
    """Calls are made inside `async with`; everything else works outside it too."""

    def __init__(self, settings: LimitSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self.http = Http(settings.timeout)
        self._settings = settings
        self._clock = clock
        self.switch = Halt()
        self.budget = Budget(settings.max_cost, self.switch) if settings.max_cost else None
        self.on_discard: Callable[[str, Role, Usage | None], None] = lambda *_: None
        """Hears of each request that gave no answer and may be billed, with its usage if that is known."""
        self.expected_calls: int | None = None
        """Of each model, roughly."""
        self._prices = {name: Price.parse(name, given) for name, given in settings.prices.items()}
        self._models: dict[str, Model] = {}
        self._channels: dict[str, Channel] = {}
        self._began = self._ended = 0.0

    async def __aenter__(self) -> Self:
        self._began, self._ended = self._clock(), 0.0
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ended = self._clock()
        with CancelScope(shield=True):
            await self.http.close()
            for model in set(self._models.values()):
                await model.close()

    def get(self, name: str) -> Model:
        if model := self._models.get(name):
            return model
        full_name = qualify(name)
        if full_name not in self._models:
            transport = self._transport(full_name)
            prices = cache(partial(self._price, transport.name, transport.row))
            # The stand-in serves from this process, so each of its calls takes two sockets.
            channel = partial(
                self.channel, full_name, sockets_per_call=2 if transport.prefix == STAND_IN else 1
            )
            self._models[full_name] = Model(
                transport,
                prices,
                channel,
                self.budget,
                self.switch,
                lambda role, usage: self.on_discard(full_name, role, usage),
            )
        return self._models.setdefault(name, self._models[full_name])

    def channel(self, name: str, *, concurrency: int | None = None, sockets_per_call: int = 1) -> Channel:
        """The quota of this name, which messages show. `concurrency` applies where the option is unset."""
        if name not in self._channels:
            settings = self._settings
            pacer = Pacer(
                concurrency=settings.concurrency or concurrency,
                per_minute=settings.rpm,
                ceiling=Ceiling(CEILING, settings.tpm) if settings.tpm else None,
                timeout=settings.timeout,
                calls=self.expected_calls,
                clock=self._clock,
            )
            self._channels[name] = Channel(name, pacer, settings, self.switch, sockets_per_call)
            share = usable_sockets() // len(self._channels)
            for channel in self._channels.values():
                channel.pacer.limit_sockets(max(1, share // channel.sockets_per_call))
        return self._channels[name]

    def count_spent(self, usd: float, unrecorded_usd: float = 0.0) -> None:
        """Add what earlier invocations spent, and are assumed to have spent, to what --max-cost counts."""
        if self.budget:
            self.budget.spent += usd + unrecorded_usd
            self.budget.unrecorded += unrecorded_usd

    def price_of(self, name: str) -> Price | None:
        """Of any model, whether or not this invocation could call it."""
        prefix, _, bare_name = name.partition("/")
        return self._price(name, catalog.describe(prefix, bare_name), None)

    def given_price(self, name: str) -> Price | None:
        return self._prices.get(name) or self._prices.get(name.partition("/")[2])

    def halt(self, kind: str, message: str) -> None:
        """Calls that wait and new calls raise Halted; calls in flight land. The first cause stands."""
        self.switch(kind, message)

    @property
    def halted(self) -> Halted | None:
        return self.switch.cause

    def width(self, role: Role) -> int:
        """How many tasks should be under way in this role to keep its models' quotas full."""
        return sum(channel.width() for channel in self._channels.values() if role in channel.roles)

    def is_overdue(self, work_s: float) -> bool:
        """Whether a task has had its time. What it spent in a queue that we built at a server is not its own."""
        timeout_s = self._settings.timeout
        return work_s > timeout_s and all(
            work_s > timeout_s * channel.pacer.stretch for channel in self._channels.values()
        )

    def bottleneck(self) -> tuple[str, str] | None:
        """The limit that held calls back for much of the run, and what would lift it."""
        seconds = (self._ended or self._clock()) - self._began
        # Calls that wait for a quota hold reservations meanwhile, so the quota is asked first.
        quota = name_bottleneck(self._channels.values(), seconds)
        return quota or (self.budget.bottleneck(seconds) if self.budget else None)

    def _transport(self, name: str) -> Transport:
        prefix, _, bare_name = name.partition("/")
        row = {} if prefix == STAND_IN else catalog.describe(prefix, bare_name)
        needs_responses_api = row.get("mode") == "responses" or bare_name.startswith("responses/")
        is_direct = provider_named(prefix).direct and not (prefix == "openai" and needs_responses_api)
        return (DirectTransport if is_direct else LitellmTransport)(name, row, self.http)

    def _price(self, name: str, row: catalog.Row, tier: str | None) -> Price | None:
        return self.given_price(name) or (
            FREE if name.startswith(f"{STAND_IN}/") else Price.listed(row, tier)
        )
