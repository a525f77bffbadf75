"""Which models can be called in batches, and at what price."""

from collections.abc import Iterable
from dataclasses import dataclass

from evalmill.batch.api import REQUEST_SECONDS, BatchApi, BatchNotFound
from evalmill.batch.openai import OpenAI
from evalmill.errors import TaskError, UsageError
from evalmill.models.billing import IN_BATCH, Billing
from evalmill.models.direct import DirectTransport
from evalmill.models.http import Http
from evalmill.models.reservation import Spending, most_input
from evalmill.models.tokens import Chat
from evalmill.models.transport import Transport
from evalmill_pipeline.ratelimit.retry import Alarm

_UNKNOWN_LONGEST_REPLY = 32_768


@dataclass
class BatchModel:
    """One model's batch API, batch price and use of the budget."""

    api: BatchApi
    billing: Billing
    spending: Spending | None

    def most_usd(self, chat: Chat) -> float:
        """The most that the call can cost, stored for a later invocation's --max-cost."""
        if (price := self.billing.price(IN_BATCH)) is None:
            return 0.0
        tokens_in = most_input(chat)
        per_input, per_output = price.dearest(tokens_in)
        longest: int = chat.cap or self.api.transport.row.get("max_output_tokens") or _UNKNOWN_LONGEST_REPLY
        return tokens_in * per_input + longest * per_output


def check_offered(transport: Transport) -> type[BatchApi]:
    """The model's kind of batch API. Raises UsageError if it has none."""
    if transport.prefix == "anthropic":
        from evalmill.batch.anthropic import Anthropic

        return Anthropic
    if transport.prefix == "openai" and isinstance(transport, DirectTransport):
        return OpenAI
    raise UsageError(
        f"--batch cannot call {transport.name}: it works with anthropic/ and openai/ models. "
        "Choose one of those, or leave --batch out."
    )


async def probe(transports: Iterable[Transport]) -> None:
    """Raise UsageError for a model or address with no batch API. Other faults are met, and waited out, by the run."""
    http = Http(REQUEST_SECONDS)
    apis = {(one.prefix, one.url): check_offered(one)(one, http, 0, Alarm()) for one in transports}
    try:
        for api in apis.values():
            try:
                await api.page(limit=1)
            except TaskError as fault:
                if isinstance(fault, BatchNotFound) or fault.kind == "bad_reply":
                    raise UsageError(no_batch_api(api.transport, fault)) from None
    finally:
        await http.close()


def no_batch_api(transport: Transport, fault: TaskError) -> str:
    return f"{transport.name} has no batch API at {transport.endpoint} ({fault}). Leave --batch out."
