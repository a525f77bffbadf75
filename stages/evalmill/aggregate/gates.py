"""Whether a run meets its gates, and so how it exits."""

import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import msgspec

from evalmill.aggregate.layout import counted, p_value, percent, points
from evalmill.aggregate.types import BriefComparison, EarlyDecision, GateSummary, VariantSummary
from evalmill.aggregate.variant_ref import VariantRef, baseline_for
from evalmill.config.gates import GateSettings
from evalmill.errors import UsageError
from evalmill.store.manifest import Manifest

_FEWEST_FOR_A_TEST = 6
"""Even if every one of fewer tasks gets worse, a sign test's p is over 0.05."""


def stored_gates(manifest: Manifest) -> GateSettings:
    """The gates that the run was given."""
    kept = [field.name for field in fields(GateSettings) if not field.metadata["option"].once]
    return msgspec.convert(
        {name: manifest.settings[name] for name in kept if name in manifest.settings}, GateSettings
    )


def check_gates(
    folder: Path,
    variants: Sequence[VariantSummary],
    gates: GateSettings,
    *,
    complete: bool,
    decision: EarlyDecision | None,
) -> list[GateSummary]:
    """The state of each gate for each variant."""
    checked = [_rate_gate(each, gates, complete) for each in variants] if gates.required_pass_rate else []
    if gates.baseline:
        checked += _baseline_gates(folder, variants, gates.baseline, complete)
    if decision:
        for gate in checked:
            _apply(decision, gate)
    return checked


def _rate_gate(variant: VariantSummary, gates: GateSettings, complete: bool) -> GateSummary:
    minimum = gates.required_pass_rate
    # Division rounds as the literal does, so 80 / 100 is exactly 0.8. Multiplying would not be.
    met = (variant["pass_rate"] or 0) >= minimum if complete else None
    name, wanted = variant["variant"], f"--min-pass-rate {minimum:.10g}"
    wanted += " (the default)" * (gates.min_pass_rate is None)
    if met is None:
        message = f"{name}: {wanted} is not settled while rows are missing."
    else:
        finding = "meets" if met else "is below"
        rate = f"{percent(variant['pass_rate'])} ({variant['passed']:,} of {variant['total']:,})"
        message = f"{name}: a pass rate of {rate} {finding} {wanted}."
    return {
        "gate": "min_pass_rate",
        "variant": name,
        "min_pass_rate": minimum,
        "met": met,
        "message": message,
    }


def _baseline_gates(
    folder: Path, variants: Sequence[VariantSummary], baseline: str, complete: bool
) -> list[GateSummary]:
    from evalmill.aggregate.compare import brief_comparison

    checked: list[GateSummary] = []
    for name in (each["variant"] for each in variants):
        try:
            comparison = brief_comparison(baseline_for(baseline, name), VariantRef(folder, name))
            met, finding = _regression(comparison, complete)
        except UsageError as error:  # The baseline may be gone by now, and the summary is still wanted.
            comparison, met, finding = None, None, f"the baseline cannot be compared. {error}"
        checked.append(
            {
                "gate": "baseline",
                "variant": name,
                "baseline": baseline,
                "comparison": comparison,
                "met": met,
                "message": f"{name}: {finding}",
            }
        )
    return checked


def _regression(comparison: BriefComparison, complete: bool) -> tuple[bool | None, str]:
    if not complete:
        return None, "--baseline is not settled while rows are missing."
    if not comparison["paired"]:
        return None, "no scored task has the same id and input in the baseline, so nothing was compared."
    tasks = counted(comparison["paired"], "task")
    change = f"{points(comparison['difference'])} points on {tasks}, p {p_value(comparison['p_value'])}"
    if unpaired := sum(
        comparison[key] for key in ("input_differs", "unscored", "absent_from_a", "absent_from_b")
    ):
        change += f"; {counted(unpaired, 'task')} not paired"
    sides = (shlex.quote(f"{comparison[key]['run']}:{comparison[key]['variant']}") for key in ("a", "b"))
    advice = f"See which tasks: evalmill compare {' '.join(sides)}"
    is_behind = (comparison["difference"] or 0) < 0
    if comparison["verdict"] == "worse":
        return False, f"a regression from the baseline ({change}). {advice}"
    if comparison["undecided_by_missing"] and is_behind:
        return None, f"behind the baseline ({change}), whose missing rows could reverse that. Resume it."
    if is_behind and _is_untestable(comparison):
        return False, f"behind the baseline ({change}), on too few tasks to call that noise. {advice}"
    return True, f"no significant regression from the baseline ({change})."


def _is_untestable(comparison: BriefComparison) -> bool:
    """With repeats a few tasks can show a regression, but not if all fall alike, which leaves a sign test."""
    by_signs = comparison["test"] == "exact McNemar" or comparison["only_a"] == comparison["paired"]
    return by_signs and comparison["paired"] < _FEWEST_FOR_A_TEST


def _apply(decision: EarlyDecision, gate: GateSummary) -> None:
    """Settle a gate as `--until-decided` did, provided that it was asked the same question."""
    kind, name = gate["gate"], gate["variant"]
    met = next(
        (each["met"] for each in decision["gates"] if (each["gate"], each["variant"]) == (kind, name)), None
    )
    if met is None or decision[kind] != gate[kind]:
        return
    if kind == "min_pass_rate":
        finding = f"{'meets' if met else 'is below'} --min-pass-rate {gate['min_pass_rate']:.10g}"
    elif gate["comparison"] and not gate["comparison"]["input_differs"]:
        finding = f"is {'better' if met else 'worse'} than the baseline"
    else:  # The decision paired tasks by id alone.
        return
    gate["met"], gate["message"] = met, f"{name} {finding}, by the sequential test."


def exit_code(checked: Sequence[GateSummary], *, settled: bool) -> int:
    """0 if the gates are met, 1 if one is missed, and 3 while that cannot be told."""
    outcomes = {gate["met"] for gate in checked}
    if settled and False in outcomes:
        return 1
    return 0 if settled and None not in outcomes else 3
