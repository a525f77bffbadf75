"""One model's calls under a budget: the most each can cost, and what it turned out to cost."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from evalmill.cost.budget import Budget
from evalmill.cost.prices import Price
from evalmill.errors import TaskError
from evalmill.models.faults import TransientError
from evalmill.models.tokens import Chat
from evalmill.records import Reply, Role, Usage

_HIDDEN_TOKENS = 64
_HIDDEN_TOOL_TOKENS = 1024
_ATTACHMENT_TOKENS = 40_000
_GATEWAY_TOKENS = 50_000
_FIRST_CAP, _LEAST_CAP = 4096, 256
_SMALLEST_USD = 1e-6

C = TypeVar("C", bound=Chat)


@dataclass
class Spending:
    """What one model's calls under a budget have shown of their size, and the reply caps chosen from it.

    A request with no `max_tokens` could cost anything up to the model's longest reply. When that is too great a
    share of what is left, it gets a cap of ours, well above any reply so far. A reply that our cap cuts off is no
    answer: it is asked for again with more room, or the run halts.
    """

    budget: Budget
    price: Price
    longest_possible: int | None
    share: int = 16
    """How many calls the free budget should stretch to at once."""
    least_prompt: int | None = None
    discard: Callable[[Role, Usage], None] | None = None
    """Called with each reply that our cap cuts off. None for batches, which keep their own record."""
    usual: Price | None = None
    """The price that is likely, where `price` is the dearest that could apply."""
    is_guess: bool = False
    """The price is only a high guess, until a reply states its cost."""

    def __post_init__(self) -> None:
        self.longest = self.replies = 0
        self.dearest = 0.0
        self.first_call = asyncio.Lock() if self.discard and self.price.dearest(1 << 31)[0] else None
        """A lock that sends calls one by one until a reply shows how many tokens a gateway adds to each prompt."""
        self._surely_added = 0
        self._likely_added = self.least_prompt or math.inf

    @property
    def added(self) -> float:
        """Input tokens to allow for, beyond those of the request."""
        return max(self._surely_added, 0 if self._likely_added == math.inf else self._likely_added)

    def learn(self, usage: Usage, most_in: int, likely_in: float) -> None:
        self.first_call = None
        self.dearest = max(self.dearest, usage.cost_usd or 0)
        if usage.input_tokens is not None:
            self._surely_added = max(self._surely_added, usage.input_tokens - most_in)
            # The slack in a long prompt's bound would hide what a short one will be billed for.
            self._likely_added = min(self._likely_added, usage.input_tokens - likely_in - _HIDDEN_TOKENS)

    def usually_fits(self, tokens_in: int, tokens_out: int, usd: float) -> bool:
        return self.usual is not None and self.usual.cost(tokens_in, tokens_out) <= usd

    def reply_cap(self, affordable: float, is_last: bool, must_exceed: int) -> int | None:
        """Tokens to allow a reply, out of those that the free budget pays for; None if they are too few."""
        usual = max(_FIRST_CAP if self.replies < 10 else _LEAST_CAP, 4 * self.longest)
        if self.longest_possible:
            usual = min(self.longest_possible, max(usual, int(min(affordable / self.share, 1e9))))
        if usual <= affordable:
            return usual
        return int(affordable) if is_last and affordable >= max(self.longest, must_exceed + 1) else None


class Reservation(Generic[C]):
    """One call's hold on the budget, over all its attempts."""

    def __init__(self, spending: Spending, chat: C, pack: Callable[[dict[str, object]], bytes]) -> None:
        self._spending = spending
        self._chat = chat
        self._pack = pack
        self._asked = chat.cap
        self._tokens_in = most_input(chat)
        self.held: float | None = None
        self._margin = 0.0
        """USD reserved beyond `held`, for what a gateway may add to a first call."""
        self._our_cap: int | None = None
        self._cut_at = 0
        self._first_call_lock: asyncio.Lock | None = None

    async def make(
        self,
        run: Callable[[Callable[[C], Awaitable[Reply]], C], Awaitable[Reply]],
        attempt: Callable[[C], Awaitable[Reply]],
    ) -> Reply:
        """Have `run` make attempts, each under a reservation, until a reply is not cut off by our cap."""

        async def metered(chat: C) -> Reply:
            chat.usage = None
            try:
                return await (self._at_risk(attempt) if self._spending.discard else attempt(chat))
            except TaskError as fault:
                self._failed(fault)
                raise

        self._chat.prepare = self._reserve
        try:
            while True:
                reply = await run(metered, self._chat)
                if self._accept(reply):
                    return reply
        finally:
            self._chat.prepare = None
            self._settle(0, recorded=False)

    async def _at_risk(self, attempt: Callable[[C], Awaitable[Reply]]) -> Reply:
        """Make an attempt that counts as a lost reply if the process is killed or exits meanwhile."""
        budget, held = self._spending.budget, self.held or 0
        risk = min(held, self._likely_cost() or held)
        budget.at_risk += risk
        try:
            budget.before_send()
            return await attempt(self._chat)
        except asyncio.CancelledError:
            self._settle(risk, recorded=False)
            raise
        finally:
            budget.at_risk -= risk

    def _likely_cost(self) -> float | None:
        """What a lost reply counts as: the dearest so far, or more for a longer prompt. None before any is known."""
        spending = self._spending
        own = (spending.usual or spending.price).cost(round(self._chat.tokens_in), spending.longest)
        return max(spending.dearest, own) if spending.dearest else None

    def _failed(self, fault: TaskError) -> None:
        usage = self._chat.usage
        if usage and usage.cost_usd is not None:
            self._spending.learn(usage, self._tokens_in, self._chat.guess)
            self._settle(usage.cost_usd, recorded=True)
        elif isinstance(fault, TransientError) and fault.maybe_billed:
            self._settle(None if fault.timed_out else self._likely_cost(), recorded=False)
        elif self._first_call_lock:  # Another call may go first while this one backs off.
            self._settle(0, recorded=False)

    async def _reserve(self) -> None:
        if self.held is not None:
            return
        if lock := self._spending.first_call:
            await lock.acquire()
            if self._spending.first_call:
                self._first_call_lock = lock
            else:
                lock.release()
        chat = self._chat
        ask = self._ask_with_margin if self._first_call_lock else self._ask
        self.held = await self._spending.budget.reserve(chat.rank, ask) - self._margin
        if chat.cap != (cap := self._our_cap or self._asked):
            name = "max_completion_tokens" if chat.payload.get("max_completion_tokens") else "max_tokens"
            chat.cap, chat.body = cap, self._pack({**chat.payload, name: cap} if cap else chat.payload)

    def _ask_with_margin(self, free: float, is_last: bool) -> float | None:
        """The sum to reserve for a first call. If the budget is too small for the margin, all that is left."""
        wanted = _GATEWAY_TOKENS * self._spending.price.dearest(_GATEWAY_TOKENS)[0]
        if free < 2 * wanted and not is_last:
            return None
        most = self._ask(free - min(wanted, free / 2), is_last)
        if most is None and is_last:
            most = self._ask(free, is_last)
        if most is None and is_last and self._spending.is_guess and free > _SMALLEST_USD:
            self._our_cap = None if self._asked else max(_LEAST_CAP, 2 * self._cut_at)
            return free
        if most is None:
            return None
        self._margin = min(wanted, free - most)
        return most + self._margin

    def _ask(self, free: float, is_last: bool) -> float | None:
        """The most that the call can cost, with a cap of ours if need be; None if `free` is too little."""
        spending = self._spending
        tokens_in = self._tokens_in + math.ceil(spending.added)
        per_input, per_output = spending.price.dearest(tokens_in)
        for_input = tokens_in * per_input + spending.price.per_call
        if for_input > free:
            return None
        if not per_output:
            return for_input
        affordable = (free - for_input) / per_output
        cap = self._asked or spending.reply_cap(affordable, is_last, self._cut_at)
        if cap and cap > affordable and is_last and spending.usually_fits(tokens_in, cap, free):
            # Only a dearer tier would not fit. A lower cap keeps the budget even then.
            cap = int(affordable) if affordable >= max(spending.longest, self._cut_at + 1) else None
        if cap is None or cap > affordable:
            return None
        self._our_cap = None if cap == (self._asked or spending.longest_possible) else cap
        return for_input + cap * per_output

    def _accept(self, reply: Reply) -> bool:
        """Count the reply's cost. Returns False if our cap cut it off."""
        spending, usage = self._spending, reply.usage
        cap, tokens_out = self._our_cap, usage.output_tokens
        is_cut = is_cut_by(cap, reply)
        self._cut_at = cap if cap and is_cut else 0
        spending.replies += 1
        spending.longest = max(spending.longest, tokens_out or 0, self._cut_at)
        spending.learn(usage, self._tokens_in, self._chat.guess)
        if is_cut and spending.discard:
            spending.discard(self._chat.role, usage)
        self._settle(usage.cost_usd, recorded=usage.cost_usd is not None)
        return not is_cut

    def _settle(self, cost: float | None, *, recorded: bool) -> None:
        """Release the reservation and count the cost. An unknown cost, None, counts as the whole reservation."""
        held, margin = self.held, self._margin
        self.held, self._margin = None, 0.0
        if self._first_call_lock:
            self._first_call_lock.release()
            self._first_call_lock = None
        if held is not None:
            cost = held if cost is None else cost if recorded else min(cost, held)
            self._spending.budget.unrecorded += 0 if recorded else cost
            self._spending.budget.settle(held + margin, cost)


def is_cut_by(cap: int | None, reply: Reply) -> bool:
    """Whether the cap cut the reply off. One well short of it was cut by something else, such as the context."""
    tokens_out = reply.usage.output_tokens
    return bool(cap and reply.finish_reason == "length" and (tokens_out is None or tokens_out >= 0.9 * cap))


def most_input(chat: Chat) -> int:
    """An upper bound on input tokens: one a byte, plus what providers add and what they fetch by URL."""
    payload = chat.payload
    parts = (
        part
        for message in payload["messages"]
        if type(message.get("content")) is list
        for part in message["content"]
    )
    attachments = sum(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)
    hidden = _HIDDEN_TOOL_TOKENS if "tools" in payload or "response_format" in payload else _HIDDEN_TOKENS
    return len(chat.body) + hidden + attachments * _ATTACHMENT_TOKENS
