"""Variants: the combinations of agent, model, prompt and parameters that one run compares."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from evalmill._util.jsonio import fingerprint
from evalmill.config.addresses import is_sealed, is_url, sealed_url
from evalmill.config.build import build, fields_of, flag_of, option_of
from evalmill.config.models import ModelLike
from evalmill.config.settings import Settings
from evalmill.errors import UsageError, did_you_mean

MAX_VARIANTS = 1000

_LABEL_WORDS = 3


@dataclass(frozen=True)
class Variant:
    """One thing to test. What it leaves unset comes from the run's options, and `params` adds to the run's."""

    name: str | None = None
    agent: Any = None
    model: ModelLike | None = None
    system: str | None = None
    params: Mapping[str, Any] | None = None
    template: str | None = None
    version: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class VariantSettings:
    """The run's settings as they apply to one variant, which has at most one model."""

    settings: Settings
    name: str | None
    """The name that the user gave it."""
    labels: dict[str, str]
    """A short text for each repeated option's value."""


def variant_keys(given: Any) -> dict[str, Any]:
    """What one entry of `variants` sets."""
    if not isinstance(given, Variant | Mapping):
        raise UsageError(
            "Each of `variants` is a Variant or a mapping, such as {name: terse, system: Be brief.}."
        )
    items = (vars(given) if isinstance(given, Variant) else given).items()
    keys = {str(key).lower().replace("-", "_"): value for key, value in items if value is not None}
    for key in keys.keys() - fields_of(Variant).keys():
        raise UsageError(f"A variant has no {key!r}. {did_you_mean(key, fields_of(Variant))}")
    return keys


def with_variants(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with `variants` and every repeated option multiplied out into a validated `variants`."""
    fields, listed = fields_of(Settings), options.get("variants") or ()
    repeated = {
        name: values
        for name, values in options.items()
        if option_of(fields[name]).varies and isinstance(values, list | tuple)
    }
    entries: list[dict[str, Any]] = [
        variant_keys(each) for each in (listed if isinstance(listed, list | tuple) else [listed])
    ]
    if not (entries or repeated):
        return dict(options)
    for name in options.keys() & {"models", *fields_of(Variant)} - {"params"}:
        if entries and all(("model" if name == "models" else name) in entry for entry in entries):
            flag = flag_of(fields[name])
            raise UsageError(f"--{flag} would have no effect, since every variant sets its own. Remove it.")
    choices = {name: [*zip(values, _labels(name, values), strict=True)] for name, values in repeated.items()}
    variants = []
    for entry in entries or [{}]:
        axes = [name for name in fields if name in choices and name not in entry]
        for chosen in product(*(choices[name] for name in axes)):
            own = entry | {name: value for name, (value, _) in zip(axes, chosen, strict=True)}
            labels = {name: label for name, (_, label) in zip(axes, chosen, strict=True)}
            variants.append(_validated(own) | {"labels": _own_labels(entry) | labels})
            if len(variants) > MAX_VARIANTS:
                raise UsageError(f"A run may have up to {MAX_VARIANTS:,} variants. Repeat fewer options.")
    return {name: value for name, value in options.items() if name not in repeated} | {"variants": variants}


def variants_of(settings: Settings) -> list[VariantSettings]:
    """Every variant of a run, model by model."""
    found = []
    for place, model in enumerate(settings.models or [None]):
        for entry in settings.variants or [dict[str, Any]()]:
            if "model" in entry and place:
                continue
            own = {key: value for key, value in entry.items() if key not in ("name", "labels", "model")}
            own["params"] = settings.params | own.get("params", {})
            own["models"] = tuple(filter(None, [entry.get("model", model)]))
            applied = dataclasses.replace(settings, **own, variants=())
            found.append(VariantSettings(applied, entry.get("name"), entry.get("labels", {})))
    return found


def _validated(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry with its values checked as the run's options are, and its @files read."""
    settings = build(Settings, {key: value for key, value in entry.items() if key != "name"})
    if is_url(settings.agent) and is_sealed(sealed_url(settings.agent)):
        raise UsageError(
            "One of several agents has a secret in its URL, which a run folder cannot hold. Write it as ${NAME}."
        )
    if len(settings.models) > 1:
        raise UsageError("A variant has one model. List a variant for each, or repeat --model.")
    own = {key: getattr(settings, key) for key in entry.keys() - {"name", "model"}}
    named = {"name": str(entry.get("name", "")).strip(), "model": next(iter(settings.models), None)}
    return dict(sorted(own.items())) | {key: value for key, value in named.items() if value}


def _own_labels(entry: dict[str, Any]) -> dict[str, str]:
    if "name" in entry:
        return {}
    flat = {key: value for key, value in entry.items() if key not in ("model", "params")}
    params = entry.get("params")
    flat |= params if isinstance(params, Mapping) else {}
    return {key: _labels(key, [value])[0] for key, value in flat.items()}


def _labels(option: str, values: Sequence[Any]) -> list[str]:
    """A short text for each value: a file's stem, a number, or the first words in which texts differ."""
    if option == "agent":  # It goes by its own name.
        return [""] * len(values)
    if len({fingerprint(value) for value in values}) < len(values):
        raise UsageError(f"The same --{option} is given twice. For more tries of one variant, use --repeats.")
    words = [re.findall(r"\w+(?:\.\d+)?", str(value).lower()) for value in values]
    shared = (
        len([*takewhile(lambda same: len(set(same)) == 1, zip(*words, strict=False))]) if values[1:] else 0
    )
    labels = [
        Path(value[1:]).stem
        if isinstance(value, str) and value.startswith("@")
        else "-".join((own[shared:] or own[-1:])[:_LABEL_WORDS])[:24] or "none"
        for value, own in zip(values, words, strict=True)
    ]
    return labels if len(set(labels)) == len(labels) else [str(place) for place in range(1, len(values) + 1)]
