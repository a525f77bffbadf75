"""Whether a run meets its gates, and so how it exits."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from evalmill.settings.gates import GateSettings
from evalmill.store.manifest import Manifest

Gate = dict[str, Any]
"""Its `gate`, the `variant`, and `met`: None while it cannot be told."""


def stored_gates(manifest: Manifest) -> GateSettings:
    """The gates that the run was given."""
    kept = [field.name for field in fields(GateSettings) if not field.metadata["option"].once]
    return msgspec.convert(
        {name: manifest.settings[name] for name in kept if name in manifest.settings}, GateSettings
    )


def check_gates(
    folder: Path,
    variants: Sequence[dict[str, Any]],
    gates: GateSettings,
    *,
    complete: bool,
    decision: dict[str, Any] | None,
) -> list[Gate]:
    minimum = gates.required_pass_rate
    return [
        {
            "gate": "min_pass_rate",
            "variant": each["variant"],
            "minimum": minimum,
            "met": each["pass_rate"] >= minimum if complete else None,
        }
        for each in variants
    ]


def exit_code(checked: Sequence[Gate], *, settled: bool) -> int:
    outcomes = {gate["met"] for gate in checked}
    if settled and False in outcomes:
        return 1
    return 0 if settled and None not in outcomes else 3
