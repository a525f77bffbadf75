"""Naming a run's variants, and finding the stored work of each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from evalmill._util.jsonio import fingerprint
from evalmill.config.addresses import is_url
from evalmill.config.variants import VariantSettings
from evalmill.errors import UsageError
from evalmill.execute.agent import Agent
from evalmill.execute.model_agent import sampling_params
from evalmill.models import Model
from evalmill.store.manifest import VariantRecord


def variant_names(variants: Sequence[VariantSettings], agents: Sequence[Agent]) -> list[str]:
    """Each variant's given name or its agent's, followed by whatever else tells it from the others."""
    urls = {variant.settings.agent for variant in variants if is_url(variant.settings.agent)}
    subjects = [
        f"{agent.name}@{_address(url)}"
        if is_url(url := variant.settings.agent) and len(urls) > 1
        else agent.name
        for variant, agent in zip(variants, agents, strict=True)
    ]
    names = []
    for variant, subject in zip(variants, subjects, strict=True):
        peers = [
            (each, its) for each, its in zip(variants, subjects, strict=True) if each.name == variant.name
        ]
        words = [variant.name] if variant.name else []
        words += [subject] if any(its != subject for _, its in peers) else []
        words += [
            f"{option}={label}"
            for option, label in variant.labels.items()
            if label and any(each.labels.get(option) != label for each, _ in peers)
        ]
        names.append(" ".join(words) or subject)
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(
                f"The same variant is given twice, or two are both called {name!r}. "
                "For more tries of one, use --repeats. Otherwise give each a `name` under `variants:`."
            )
    return names


def _address(url: str) -> str:
    parts = urlsplit(url)
    return (parts.netloc + parts.path).rstrip("/")


def distinguishing_settings(
    variants: Sequence[VariantSettings], agents: Sequence[Agent], models: Sequence[Model | None]
) -> list[dict[str, Any]]:
    """For each variant, the settings in which the run's variants differ. The model has a column of its own."""
    described = []
    for variant, agent, model in zip(variants, agents, models, strict=True):
        settings = variant.settings
        own_name = agent.name.removesuffix(f"@{model.name}") if model else agent.name
        described.append(
            {
                "agent": settings.agent if is_url(settings.agent) else settings.agent and own_name,
                "base_url": model and model.spec.base_url,
                **{name: getattr(settings, name) for name in ("version", "system", "template")},
                **(model.spec.params if model else {}),
                **sampling_params(settings),
            }
        )
    keys = dict.fromkeys(key for each in described for key in each)
    differing = [key for key in keys if len({fingerprint(each.get(key)) for each in described}) > 1]
    return [{key: each.get(key) for key in differing} for each in described]


def with_stored_keys(variants: list[VariantRecord], earlier: Sequence[VariantRecord]) -> list[VariantRecord]:
    """The variants, each with the key of the earlier one that it continues.

    Names change as variants come and go, so one continues the variant that has its identity, and only
    failing that its namesake.
    """

    def content(variant: VariantRecord) -> int:
        return fingerprint(variant.identity, variant.template)

    keys: dict[str, str] = {}
    for trait in (lambda each: (each.name, content(each)), content, lambda each: each.name):
        free = {trait(old): old.key for old in earlier if old.key not in keys.values()}
        keys |= {
            new.name: key for new in variants if new.name not in keys and (key := free.pop(trait(new), None))
        }
    for new in variants:
        key = new.name
        while new.name not in keys and key in keys.values():
            key += "'"
        keys.setdefault(new.name, key)
    return [replace(variant, key=keys[variant.name]) for variant in variants]
