"""An EvalView project's .evalview/config.yaml, as evalmill options."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalmill._util.redaction import is_secret_name, register
from evalmill._util.spelt import unspelt
from evalmill.errors import UsageError
from evalmill.formats.evalview.block import Block

_CONFIG = Path(".evalview", "config.yaml")
_CASE_SUFFIXES = (".yaml", ".yml", ".toml")
_LEVELS_UP = 2  # Cases are usually in the project's tests/test-cases.
_NON_AGENT_KEYS = {
    *("judge", "no_judge", "scoring", "tool_categories", "budget", "test_dir"),
    *("ci", "diff", "monitor", "retry"),
}
_SWITCHES = ("streaming", "allow_private_urls")  # EvalView takes yes and no for them.
# By EvalView's name for a provider: ours, and the model that EvalView takes by default.
_JUDGES = {
    "openai": ("openai", "gpt-5.4-mini"),
    "anthropic": ("anthropic", "claude-sonnet-4-6"),
    "gemini": ("gemini", "gemini-2.0-flash"),
    "grok": ("xai", "grok-3-mini"),
    "deepseek": ("deepseek", "deepseek-chat"),
    "huggingface": ("huggingface", "meta-llama/Llama-3.1-8B-Instruct"),
    "ollama": ("ollama", "llama3.2"),
}


def find_config(sources: Sequence[Path]) -> Path | None:
    """The config nearest to the cases, or else the working folder's."""
    found = {
        _nearest(source.resolve())
        for source in sources
        if source.suffix.lower() in _CASE_SUFFIXES or os.path.isdir(source)  # noqa: PTH112, since Path's own raises for a long name
    }
    configs = sorted(filter(None, found))
    if len(configs) > 1:
        raise UsageError(f"The cases fall under both {configs[0]} and {configs[1]}. Run each set by itself.")
    return configs[0] if configs else None


def _nearest(source: Path) -> Path | None:
    here, folder = Path.cwd(), source if source.is_dir() else source.parent
    folders = [folder, *folder.parents[:_LEVELS_UP]]
    folders = folders[: folders.index(here) + 1] if here in folders else [*folders, here]
    return next((folder / _CONFIG for folder in folders if (folder / _CONFIG).is_file()), None)


def hidden_cases(path: Path) -> Path | None:
    """The folder of cases within `path`, if that is a project's .evalview folder and has one."""
    return path / "test-cases" if path.name == ".evalview" and (path / "test-cases").is_dir() else None


def config_options(path: Path) -> dict[str, Any]:
    """Read an EvalView config as evalmill options."""
    from evalmill._util.yamlio import load_yaml

    document = load_yaml(path)
    try:
        return _options(Block(document, "", None))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _options(config: Block) -> dict[str, Any]:
    categories = config.block("tool_categories", None)
    options = {
        "judge_models": None if config.flag("no_judge") else _judges(config),
        "weights": config.block("scoring", ("weights",)).weights(),
        "tool_categories": {str(name): categories.texts(name) for name in categories.values},
    }
    options = {name: value for name, value in options.items() if value}
    budget = {"max_cost": config.number("budget")} if "budget" in config else {}
    agents = {key: value for key, value in config.values.items() if key not in _NON_AGENT_KEYS}
    return options | budget | agent_options(Block(agents, "", None), endpoint_key="agent")


def _judges(config: Block) -> list[str]:
    stated = config.block("judge", ("provider", "model")).values
    variables = {key: os.environ.get(f"EVAL_{key.upper()}") or None for key in ("provider", "model")}
    judge = Block(stated or variables, "judge", None)
    model = judge.text("model")
    if "provider" not in judge:
        return [model] if model else []
    provider, usual_model = _JUDGES[judge.choice("provider", _JUDGES, "")]
    return [f"{provider}/{model or usual_model}"]


def agent_options(keys: Block, endpoint_key: str) -> dict[str, Any]:
    """Return the agent's options from a config or a case. `${NAME}` in a header is left as it is."""
    stated = keys.block("headers", None)
    headers = {str(name): stated.text(name) or "" for name in stated.values}
    for name, value in headers.items():
        if is_secret_name(name) and "${" not in value:
            register(value)
    options = {
        endpoint_key: keys.text("endpoint"),
        "adapter": keys.text("adapter"),
        "headers": headers,
        "timeout": keys.number("timeout"),
        "adapter_options": {
            key: keys.flag(key) if key in _SWITCHES else unspelt(value)
            for key, value in keys.values.items()
            if key not in ("endpoint", "adapter", "headers", "timeout")
        },
    }
    return {name: value for name, value in options.items() if value}
