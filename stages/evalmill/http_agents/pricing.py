"""Prices what an agent reports."""

from collections.abc import Iterator

from msgspec.structs import replace

from evalmill.cost import catalog
from evalmill.cost.prices import Price
from evalmill.http_agents.data import Data
from evalmill.http_agents.options import ModelOption
from evalmill.models import Models
from evalmill.records import Call, Usage

_FILE_SEARCH_USD = 0.0025
"""For each search. litellm has it as a constant, and not in its table."""


def priced(call: Call, models: Models, model: ModelOption) -> Call:
    """The call with a cost, going by the adapter's `model` option where the agent does not say enough."""
    usage = call.usage
    if usage.cost_usd is not None or not (usage.input_tokens or usage.output_tokens):
        return call
    if usage.input_tokens is None or usage.output_tokens is None:
        return call
    name = call.model or model.name
    if stated := model.pricing:
        cached = [] if stated.cached_per_1m is None else [stated.cached_per_1m]
        price: Price | None = Price.parse(name, [stated.input_per_1m, stated.output_per_1m, *cached])
    else:
        # A provider answers a request for a model with that model's name and a date.
        bare = model.name.rpartition("/")[2]
        names = [*filter(None, [name, model.name] if bare and name.startswith(f"{bare}-20") else [name])]
        prices = [*map(models.given_price, names), *(models.price_of(each, model.provider) for each in names)]
        price = next(filter(None, prices), None)
    return replace(call, model=name or None, usage=price.applied(usage) if price else usage)


def hosted_fees(items: list[Data], model: str, containers: set[str]) -> Iterator[Call]:
    """What OpenAI charges beside tokens for the tools in a response. `containers` are those paid for already."""
    for item in items:
        match item.get("type"):
            case "code_interpreter_call" if (container := str(item.get("container_id"))) not in containers:
                containers.add(container)
                fee = catalog.lookup("openai/container").get("code_interpreter_cost_per_session")
            case "web_search_call":
                fees = catalog.describe("openai", model).get("search_context_cost_per_query") or {}
                fee = fees.get("search_context_size_medium")
            case "file_search_call":
                fee = _FILE_SEARCH_USD
            case "image_generation_call":
                fee = None
            case _:
                continue
        yield Call(model=item["type"].removesuffix("_call"), usage=Usage(0, 0, 0, 0, 0, fee))
