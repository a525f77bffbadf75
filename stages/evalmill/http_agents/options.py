"""The options of the built-in adapters, under EvalView's names where it has them."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from evalmill.config.addresses import expand, with_texts
from evalmill.errors import UsageError, did_you_mean

Usd = Annotated[float, Meta(ge=0)]


class Pricing(Struct, forbid_unknown_fields=True):
    """USD for a million tokens."""

    input_per_1m: Usd
    output_per_1m: Usd
    cached_per_1m: Usd | None = None


class ModelOption(Struct):
    """The `model` option in its long form."""

    name: str = ""
    provider: str | None = None
    pricing: Pricing | None = None


class AdapterOptions(Struct):
    """What --adapter-option can set."""

    model: str | ModelOption = ""
    allow_private_urls: bool = True
    max_turn_cost: Usd | None = None
    reports_tool_calls: bool = False
    request: dict[str, Any] | list[Any] | None = None
    response: str | dict[str, str] | None = None
    streaming: bool = False
    assistant_id: str | None = None
    input_key: str | None = None
    graph_config: dict[str, Any] = {}
    status_path: str = "/status/{id}"
    poll_interval: Annotated[float, Meta(gt=0)] = 2.0
    instructions: str | None = None
    system_prompt: str | None = None
    tools: list[str | dict[str, Any]] = []
    vector_store_ids: list[str] = []
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    tool_resources: dict[str, dict[str, list[str]]] = {}
    temperature: float | None = None
    top_p: float | None = None
    params: dict[str, Any] = {}

    @property
    def named_model(self) -> ModelOption:
        return ModelOption(self.model) if isinstance(self.model, str) else self.model


NOT_SHAPING = ("allow_private_urls", "max_turn_cost", "poll_interval", "status_path")
USERS_OWN = ("allow_private_urls", "max_turn_cost")
"""Safeguards, which a case cannot change."""
COMMON = ("model", "reports_tool_calls", *USERS_OWN)
"""The options that evalmill reads itself, whatever the adapter."""


def expanded(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(with_texts(dict(options), lambda _, text: expand(text)))


def read_options(given: Mapping[str, Any]) -> AdapterOptions:
    known = AdapterOptions.__struct_fields__
    for name in given:
        if name not in known:
            raise UsageError(f"There is no adapter option {name!r}. {did_you_mean(str(name), known)}")
    try:
        return msgspec.convert(dict(given), AdapterOptions, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"An adapter option is not valid: {error}.") from None
