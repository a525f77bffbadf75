"""Prices what an agent reports, and adds it to the run's spend."""

import time
from collections.abc import Iterator
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from evalmill._util.jsonio import fingerprint
from evalmill.config import Settings
from evalmill.context import Context
from evalmill.cost import catalog
from evalmill.cost.prices import Price
from evalmill.http_agents.data import Data
from evalmill.http_agents.options import ModelOption
from evalmill.records import Call, Trace, Usage
from evalmill.store.checkpoint import Checkpoint, Entry

_BOOKED = fingerprint("an agent's reported usage")
_FILE_SEARCH_USD = 0.0025
"""For each search. litellm has it as a constant, and not in its table."""
_PART = "partly priced"


class Prices:
    """A stated cost stands. Tokens are priced only by the user's figures, or by a model that is listed."""

    def __init__(self, model: ModelOption, settings: Settings) -> None:
        self._model = model
        self._given = {name: Price.parse(name, given) for name, given in settings.prices.items()}
        self._price_of = lru_cache(64)(self._find)

    def priced(self, call: Call) -> Call:
        usage = call.usage
        if usage.cost_usd is not None or not (usage.input_tokens or usage.output_tokens):
            return call
        if usage.input_tokens is None or usage.output_tokens is None:
            return call
        name = call.model or self._model.name or None
        if not (price := self._price_of(name or "")):
            return replace(call, model=name)
        return replace(call, model=name, usage=price.applied(usage))

    def _find(self, name: str) -> Price | None:
        model = self._model
        if stated := model.pricing:
            cached = [] if stated.cached_per_1m is None else [stated.cached_per_1m]
            return Price.parse(name, [stated.input_per_1m, stated.output_per_1m, *cached])
        # A provider answers a request for a model with that model's name and a date.
        bare = model.name.rpartition("/")[2]
        names = [name, model.name] if bare and name.startswith(f"{bare}-20") else [name]
        for known in filter(None, names):
            for given, price in self._given.items():
                if known in (given, given.partition("/")[2]) or given == known.partition("/")[2]:
                    return price
        return next(filter(None, (_listed(known, model.provider) for known in names if known)), None)


def _listed(name: str, provider: str | None) -> Price | None:
    provider, bare = name.split("/", 1) if "/" in name else (provider, name)
    row = catalog.describe(provider, bare) if provider else catalog.lookup(name)
    return Price.listed(row) if row else None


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


def book(ctx: Context, calls: list[Call], turn_so_far: list[Call]) -> None:
    """Add to the run's spend at once, since the task may never have an answer to store these calls with."""
    cost, is_whole = known_cost(turn_so_far)
    receipt = Trace(
        calls=calls, state=cost, finish_reason=None if is_whole else _PART, started_at=time.time()
    )
    ctx.session.checkpoint.keep(ctx.job, _BOOKED, Entry(answer=receipt))


def booked_turns(checkpoint: Checkpoint) -> Iterator[tuple[float, bool]]:
    """The `known_cost` of each turn of earlier invocations."""
    for part in checkpoint.memory.scan(["key", "value"]):
        for place, key in enumerate(part["key"].to_pylist()):
            if key == _BOOKED:
                receipt = msgspec.json.decode(part["value"][place].as_py())["answer"]
                yield receipt["state"], receipt.get("finish_reason") != _PART


def known_cost(calls: list[Call]) -> tuple[float, bool]:
    """And whether that is all of it."""
    costs = [call.usage.cost_usd for call in calls]
    return sum(filter(None, costs)), bool(costs) and None not in costs
