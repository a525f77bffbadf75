"""Pricing a model call that was made outside evalmill."""

from msgspec.structs import replace

from evalmill.cost.prices import Price
from evalmill.models import Models
from evalmill.records import Call


def priced(
    call: Call, models: Models, asked: str = "", provider: str | None = None, price: Price | None = None
) -> Call:
    """The call with its cost, if its tokens and a price are known. `asked` is the model that it was sent to."""
    usage, name = call.usage, call.model or asked
    tokens = (usage.input_tokens, usage.output_tokens)
    if usage.cost_usd is not None or None in tokens or not any(tokens):
        return call
    if name and not price:
        # A provider answers a request for a model with that model's name and a date.
        undated = name.partition("-20")[0]
        names = [name, asked if asked.rpartition("/")[2] == undated else undated]
        listed = (models.price_of(each, provider) for each in names)
        price = next(filter(None, [*map(models.given_price, names), *listed]), None)
    return replace(call, model=name or None, usage=price.applied(usage) if price else usage)
