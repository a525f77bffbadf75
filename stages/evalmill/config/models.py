"""A model given as a mapping: its own address, key, parameters and limits."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from evalmill._util.redaction import is_secret_name
from evalmill.config.addresses import is_sealed, sealed_url
from evalmill.config.option import Count, Positive
from evalmill.errors import UsageError, did_you_mean

ModelLike = str | Mapping[str, Any]
"""A model's name, or a mapping with the keys of `ModelSpec`."""


class ModelSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One model. What is left unset comes from the environment and the run's options."""

    model: str
    name: str = ""
    """What results, agents and other options call it."""
    base_url: str | None = None
    api_key_env: str | None = None
    params: dict[str, Any] = {}
    concurrency: Count | None = None
    rpm: Positive | None = None
    tpm: Positive | None = None
    price: Any = None

    @property
    def default_name(self) -> str:
        host = f"@{urlsplit(self.base_url).netloc}" if self.base_url else ""
        return " ".join([self.model + host, *(f"{name}={value}" for name, value in self.params.items())])


def as_model(given: ModelLike) -> ModelLike:
    """A mapping that a flag gave as text, such as `{model: openai/m, rpm: 60}`, parsed. Others are unchanged."""
    if not (isinstance(given, str) and given.lstrip().startswith("{")):
        return given
    import yaml

    try:
        return dict(yaml.safe_load(given))
    except yaml.YAMLError:
        raise UsageError(
            'A model that starts with { is a mapping, as in {"model": "openai/NAME", "rpm": 60}.'
        ) from None


def model_spec(given: Mapping[str, Any]) -> ModelSpec:
    """The validated mapping. It is stored in the run folder, so it may hold no secret."""
    keys = given_keys(given)
    for key in keys.keys() - ModelSpec.__struct_fields__:
        fix = "Name the variable that holds it: api_key_env." if is_secret_name(key) else ""
        raise UsageError(f"A model has no {key!r}. {fix or did_you_mean(key, ModelSpec.__struct_fields__)}")
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(keys.get("api_key_env", "_"))):
        raise UsageError(
            "A model's api_key_env is the name of a variable, such as MY_API_KEY, and not the key."
        )
    try:
        spec = msgspec.convert(keys, ModelSpec, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"A model's mapping cannot be used: {error}. `model` is PROVIDER/NAME.") from None
    if spec.base_url and not re.match(r"https?://[\w\[]", spec.base_url):
        raise UsageError(f"The base_url of {spec.model} must be a URL, such as http://localhost:8000/v1.")
    if spec.base_url and is_sealed(sealed_url(spec.base_url)):
        raise UsageError(
            f"The base_url of {spec.model} looks as if it holds a secret, and is stored in the run folder. "
            "Use api_key_env, or put the URL in the provider's variable, such as OPENAI_BASE_URL."
        )
    refuse_secret_params(spec.params)
    return spec


def given_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or a variant's mapping, with its keys in their usual spelling and without those that are unset."""
    _refuse_joined_pairs(given)
    return {str(key).lower().replace("-", "_"): value for key, value in given.items() if value is not None}


def _refuse_joined_pairs(given: Mapping[str, Any]) -> None:
    """YAML reads `{name:x}` as one key with no value."""
    for key, value in given.items():
        if value is None and (joined := re.match(r"([\w-]+) ?[:=]", str(key))):
            raise UsageError(
                f"In a mapping, a colon and a space come after each key. Write `{joined[1]}: ...`, "
                "as in {name: careful, model: openai/NAME}."
            )
        if isinstance(value, Mapping):
            _refuse_joined_pairs(value)


def refuse_secret_params(params: dict[str, Any]) -> None:
    for name, value in params.items():
        if isinstance(value, dict):
            refuse_secret_params(value)
        elif isinstance(value, str) and is_secret_name(str(name)) and name != "prompt_cache_key":
            raise UsageError(
                f"--param is stored in the run folder, so it cannot hold the secret {name!r}. "
                "Set the provider's key in the environment."
            )
