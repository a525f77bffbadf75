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
from evalmill.config.build import build, fields_of, flag_of, option_of, validated
from evalmill.config.models import ModelLike, ModelSpec, as_model, given_keys, model_spec
from evalmill.config.settings import Settings
from evalmill.errors import UsageError, did_you_mean

MAX_VARIANTS = 1000

_LABEL_WORDS = 3
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k")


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


def listed_variants(given: Any) -> Sequence[Any]:
    """The entries of `variants`."""
    if isinstance(given, Mapping):
        raise UsageError(
            "`variants` takes a list, with each variant's name as one of its keys: "
            "[{name: plain}, {name: terse, system: Be brief.}]."
        )
    return given if isinstance(given, list | tuple) else [given]


def variant_keys(given: Any) -> dict[str, Any]:
    """What one entry of `variants` sets."""
    if not isinstance(given, Variant | Mapping):
        raise UsageError(
            "Each of `variants` is a Variant or a mapping, such as {name: terse, system: Be brief.}."
        )
    keys, fields = given_keys(vars(given) if isinstance(given, Variant) else given), fields_of(Settings)
    for key, value in keys.items():
        if key not in fields_of(Variant):
            raise UsageError(f"A variant has no {key!r}. {did_you_mean(key, fields_of(Variant))}")
        if isinstance(value, list | tuple) and key != "params":
            varies = key == "model" or (key in fields and option_of(fields[key]).varies)
            raise UsageError(
                f"A variant has one `{key}`, not a list. List a variant for each"
                + f", or give the list as the run's own `{key}`, outside `variants`" * varies
                + "."
            )
        if key in fields and value != "":
            validated(fields[key], value, called=f"A variant's `{key}`")
    return keys


def with_variants(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with `variants` and every repeated option multiplied out into a validated `variants`."""
    fields, listed = fields_of(Settings), options.get("variants") or ()
    repeated = {
        name: values
        for name, values in options.items()
        if option_of(fields[name]).varies and isinstance(values, list | tuple)
    }
    entries = [variant_keys(each) for each in listed_variants(listed)]
    if not (entries or repeated):
        return dict(options)
    for name in options.keys() & {"models", *fields_of(Variant)} - {"params"}:
        if entries and all(("model" if name == "models" else name) in entry for entry in entries):
            flag = flag_of(fields[name])
            raise UsageError(f"--{flag} would have no effect, since every variant sets its own. Remove it.")
    choices = {name: [*zip(values, _labels(name, values), strict=True)] for name, values in repeated.items()}
    variants = []
    for entry in entries or [{}]:
        params = build(Settings, {"params": entry.get("params")}).params
        axes = [name for name in fields if name in choices and name not in (*entry, *params)]
        for chosen in product(*(choices[name] for name in axes)):
            own = entry | {name: value for name, (value, _) in zip(axes, chosen, strict=True)}
            labels = {name: label for name, (_, label) in zip(axes, chosen, strict=True)}
            variants.append(_validated(own) | {"labels": _own_labels(entry) | labels})
            if len(variants) > MAX_VARIANTS:
                raise UsageError(f"A run may have up to {MAX_VARIANTS:,} variants. Repeat fewer options.")
    return {name: value for name, value in options.items() if name not in repeated} | {"variants": variants}


def variants_of(settings: Settings) -> list[VariantSettings]:
    """Every variant of a run, model by model. A variant's or a model's own parameters override the run's."""
    run_wide = _request_params(vars(settings))
    overridden_in_all = set(run_wide)
    found = []
    for place, model in enumerate(settings.models or [None]):
        for entry in settings.variants or [dict[str, Any]()]:
            if "model" in entry and place:
                continue
            own = {key: value for key, value in entry.items() if key not in ("name", "labels", "model")}
            own["models"] = tuple(filter(None, [entry.get("model", model)]))
            specific = _request_params(own)
            if spec := _definition(entry.get("model", model), settings):
                specific = _with_models_params(specific, spec)
            overridden_in_all &= {
                key for key in run_wide if specific.get(key, run_wide[key]) != run_wide[key]
            }
            # A request takes `params` over the named settings, so the overriding values go there.
            overriding = {key: value for key, value in specific.items() if key in run_wide}
            own["params"] = settings.params | overriding | own.get("params", {})
            applied = dataclasses.replace(settings, **own, variants=())
            found.append(VariantSettings(applied, entry.get("name"), entry.get("labels", {})))
    for key in sorted(overridden_in_all):
        flag = f"param {key}" if key in settings.params else key.replace("_", "-")
        raise UsageError(
            f"--{flag} would have no effect, since every model or variant sets its own `{key}`. "
            "Remove one or the other."
        )
    return found


def _request_params(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in _SAMPLING if values.get(key) is not None} | dict(
        values.get("params", {})
    )


def _definition(model: ModelLike | None, settings: Settings) -> ModelSpec | None:
    """The mapping that a model is given as, or that its name refers to."""
    if model is None:
        return None
    if not isinstance(model := as_model(model), str):
        return model_spec(model)
    others = [
        *settings.models,
        *(each.get("model", "") for each in settings.variants),
        *settings.judge_models,
    ]
    named = (it for it in map(as_model, others) if not isinstance(it, str) and it.get("name") == model)
    return next(map(model_spec, named), None)


def _with_models_params(own: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Neither a variant's parameters nor its model's are the more specific, so they must agree."""
    for key, value in own.items():
        if spec.params.get(key, value) != value:
            raise UsageError(
                f"The model {spec.name or spec.model} sets `{key}` to {spec.params[key]!r} in its `params`, and "
                f"a variant or a repeated option sets it to {value!r}. Remove one or the other."
            )
    return spec.params | own


def _validated(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry with its values checked as the run's options are, and its @files read."""
    settings = build(Settings, {key: value for key, value in entry.items() if key != "name"})
    if is_url(settings.agent) and is_sealed(sealed_url(settings.agent)):
        raise UsageError(
            "One of several agents has a secret in its URL, which a run folder cannot hold. Write it as ${NAME}."
        )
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
