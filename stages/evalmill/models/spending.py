"""One model's calls under a budget: the most each can cost, and what it turned out to cost."""

from collections.abc import Awaitable, Callable

from evalmill.models.budget import Budget
from evalmill.models.faults import Passing
from evalmill.models.prices import Price
from evalmill.models.tokens import Chat
from evalmill.records import Reply

_HIDDEN_TOKENS = 64
_HIDDEN_TOOL_TOKENS = 1024
_ATTACHMENT_TOKENS = 40_000
_FIRST_CAP, _LEAST_CAP = 4096, 256
_SHARE = 16


class Spending:
    """A request with no `max_tokens` could cost anything up to the model's longest reply.

    When that is too great a share of what is left, the request gets a cap of ours, well above any reply so
    far. A reply that our cap cuts off is no answer: it is asked for again with more room, or the run halts.
    """

    def __init__(
        self, budget: Budget, price: Price, longest_possible: int | None, share: int = _SHARE
    ) -> None:
        self.share = share
        self.records_cut_replies = False
        """Whether the run's spend shows a reply that our cap cut off, as it does for batches."""
        self.budget = budget
        self.price = price
        self.longest_possible = longest_possible
        self.longest = self.replies = self.hidden = 0
        self.dearest = 0.0

    def reply_cap(self, affordable: float, is_last: bool, must_exceed: int) -> int | None:
        """Tokens to allow a reply, out of those that the free budget pays for; None if they are too few."""
        usual = max(_FIRST_CAP if self.replies < 10 else _LEAST_CAP, 4 * self.longest)
        if self.longest_possible:
            usual = min(self.longest_possible, max(usual, int(min(affordable / self.share, 1e9))))
        if usual <= affordable:
            return usual
        return int(affordable) if is_last and affordable >= max(self.longest, must_exceed + 1) else None


class Purchase:
    """One call's dealings with the budget, over all its attempts."""

    def __init__(self, spending: Spending, chat: Chat, pack: Callable[[dict[str, object]], bytes]) -> None:
        self._spending = spending
        self._chat = chat
        self._pack = pack
        self._asked = chat.cap
        self._tokens_in = most_input(chat)
        self.held: float | None = None
        self._our_cap: int | None = None
        self._cut_at = 0

    async def make(
        self,
        run: Callable[[Callable[[Chat], Awaitable[Reply]], Chat], Awaitable[Reply]],
        attempt: Callable[[Chat], Awaitable[Reply]],
    ) -> Reply:
        async def metered(chat: Chat) -> Reply:
            try:
                return await attempt(chat)
            except Passing as failure:
                if failure.maybe_billed:
                    self._settle(
                        self._spending.dearest if failure.kind != "timeout" else None, recorded=False
                    )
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

    async def _reserve(self) -> None:
        if self.held is not None:
            return
        chat = self._chat
        self.held = await self._spending.budget.reserve(chat.rank, self._ask)
        if not self._asked and chat.cap != self._our_cap:
            chat.cap = self._our_cap
            chat.body = self._pack({**chat.payload, "max_tokens": chat.cap} if chat.cap else chat.payload)

    def _ask(self, free: float, is_last: bool) -> float | None:
        spending = self._spending
        tokens_in = self._tokens_in + spending.hidden
        per_input, per_output = spending.price.dearest(tokens_in)
        for_input = tokens_in * per_input
        if for_input > free:
            return None
        if not per_output:
            return for_input
        affordable = (free - for_input) / per_output
        cap = self._asked or spending.reply_cap(affordable, is_last, self._cut_at)
        if cap is None or cap > affordable:
            return None
        self._our_cap = None if self._asked or cap == spending.longest_possible else cap
        return for_input + cap * per_output

    def _accept(self, reply: Reply) -> bool:
        spending, usage = self._spending, reply.usage
        cap, tokens_out = self._our_cap, usage.output_tokens
        is_cut = is_cut_by(cap, reply)
        self._cut_at = cap if cap and is_cut else 0
        spending.replies += 1
        spending.longest = max(spending.longest, tokens_out or 0, self._cut_at)
        spending.hidden = max(spending.hidden, (usage.input_tokens or 0) - self._tokens_in)
        spending.dearest = max(spending.dearest, usage.cost_usd or 0)
        is_shown = spending.records_cut_replies or not is_cut
        self._settle(usage.cost_usd, recorded=usage.cost_usd is not None and is_shown)
        return not is_cut

    def _settle(self, cost: float | None, *, recorded: bool) -> None:
        """A cost of None is unknown, so the whole reservation is taken as spent."""
        held, self.held = self.held, None
        if held is not None:
            cost = held if cost is None else cost if recorded else min(cost, held)
            self._spending.budget.unrecorded += 0 if recorded else cost
            self._spending.budget.settle(held, cost)


def is_cut_by(cap: int | None, reply: Reply) -> bool:
    """A reply well short of the cap was cut by something else, such as the context's size."""
    tokens_out = reply.usage.output_tokens
    return bool(cap and reply.finish_reason == "length" and (tokens_out is None or tokens_out >= 0.9 * cap))


def most_input(chat: Chat) -> int:
    """No token is shorter than a byte. Providers add some of their own, and fetch what is attached by URL."""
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
