"""A run's summary: what `--json` prints and summary.json holds."""

from collections.abc import Sequence
from math import comb
from pathlib import Path
from typing import Any

from evalmill.aggregate.figures import is_stand_in, variant_figures
from evalmill.aggregate.gates import check_gates, exit_code, stored_gates
from evalmill.aggregate.parts import count_pending, refuse_copies, retry_if_parts_changed
from evalmill.aggregate.stats import ALPHA
from evalmill.aggregate.tally import tally_run
from evalmill.config.gates import GateSettings
from evalmill.store.manifest import Manifest, Spend, read_manifest


def summarize(folder: Path, gates: GateSettings | None = None, by: Sequence[str] = ()) -> dict[str, Any]:
    """The summary of what the folder holds now. The gates default to those that the run was given."""
    return retry_if_parts_changed([folder], lambda: _summarize(folder, gates, by))


def _summarize(folder: Path, gates: GateSettings | None, by: Sequence[str]) -> dict[str, Any]:
    manifest = read_manifest(folder)
    gates = gates or stored_gates(manifest)
    variants = _variants(folder, manifest)
    shard = manifest.settings.get("shard")
    has_tasks = any(each["total"] for each in variants)  # Only a shard can rightly have none.
    complete = bool(has_tasks or shard) and all(
        each["total"] == each["passed"] + each["failed"] for each in variants
    )
    decision = manifest.decision if any(each["pending"] for each in variants) else None
    if decision:
        for variant in variants:
            variant |= decision["headlines"].get(variant["variant"], {})
    if keys := list(dict.fromkeys([*gates.by, *by])):
        from evalmill.aggregate.breakdown import add_breakdowns

        add_breakdowns(folder, variants, keys)
    _rank(variants)
    if not decision:
        _test_against_best(folder, variants)
    checked = check_gates(folder, variants, gates, complete=complete, decision=decision) if has_tasks else []
    decided = bool(decision and (checked or decision["best"]))
    return {
        "run": str(folder),
        **({"shard": shard} if shard else {}),
        "complete": complete,
        "exit_code": exit_code(checked, settled=complete or decided),
        "stopped_early": bool(decision),
        "decision": decision,
        "gates": checked,
        "variants": variants,
        "judge": {"models": [], "self_judged": False}
        | {key: manifest.judge[key] for key in ("models", "self_judged") if key in manifest.judge},
        "stand_in": any(map(is_stand_in, _models(variants))),
        "spend": _spend(manifest),
        **_invocations(manifest),
    }


def _variants(folder: Path, manifest: Manifest) -> list[dict[str, Any]]:
    tallies = tally_run(folder)
    refuse_copies(folder)
    for each in manifest.variants:
        count_pending(folder, each.name, each.total, tallies[each.name].counts.statuses.total())
    repeats = manifest.settings.get("repeats", 1)
    return [variant_figures(each.name, each.total, repeats, tallies[each.name]) for each in manifest.variants]


def _rank(variants: list[dict[str, Any]]) -> None:
    variants.sort(key=lambda each: (each["pass_rate"] is None, -(each["pass_rate"] or 0)))
    rates = [each["pass_rate"] for each in variants]
    for variant in variants:
        variant["rank"] = None if variant["pass_rate"] is None else rates.index(variant["pass_rate"]) + 1


def _test_against_best(folder: Path, variants: list[dict[str, Any]]) -> None:
    scored = [each for each in variants if each["rank"]]
    if len(scored) < 2:
        return
    from evalmill.aggregate.compare import brief_comparison
    from evalmill.aggregate.side import Side

    # The best was picked after the fact, so the verdicts allow for every pair that could have been tested.
    alpha = ALPHA / comb(len(scored), 2)
    best = Side(folder, scored[0]["variant"])
    for each in scored[1:]:
        each["versus_best"] = brief_comparison(best, Side(folder, each["variant"]), alpha)


def _models(variants: Sequence[dict[str, Any]]) -> list[str]:
    called = [model for each in variants for role in each["usage"].values() for model in role["models"]]
    return [*(each["variant"] for each in variants), *called]


def _spend(manifest: Manifest) -> dict[str, Any]:
    """All that the folder's work has used, including what was since redone."""
    # A killed process leaves no record of the calls that it had in flight.
    is_open = any(invocation.finished_at is None for invocation in manifest.invocations)

    def totals(spends: Sequence[Spend], assumed_usd: float = 0.0) -> dict[str, Any]:
        priced = sum(spend.priced_usd for spend in spends)
        unpriced = sum(spend.unpriced_calls for spend in spends)
        calls = sum(spend.calls for spend in spends)
        lost = sum(spend.lost_requests for spend in spends)
        return {
            "calls": calls,
            "unpriced_calls": unpriced,
            "lost_requests": lost,
            "input_tokens": sum(spend.input_tokens for spend in spends),
            "output_tokens": sum(spend.output_tokens for spend in spends),
            "cost_usd": priced
            if calls and not (unpriced or lost or assumed_usd or (is_open and priced))
            else None,
            "known_cost_usd": priced,
        }

    return {
        **totals(list(manifest.spend.values()), manifest.unrecorded_usd),
        "assumed_usd": manifest.unrecorded_usd,
        "roles": {role: totals([spend]) for role, spend in manifest.spend.items()},
        "set_aside_usd": manifest.set_aside_usd,
    }


def _invocations(manifest: Manifest) -> dict[str, Any]:
    fields = ("command", "started_at", "finished_at", "wall_s", "reuse", "stopped", "stages", "bottleneck")
    invocations = [{name: getattr(each, name) for name in fields} for each in manifest.invocations]
    latest = invocations[-1] if invocations else dict.fromkeys(fields)
    return {**{name: latest[name] for name in fields[2:]}, "invocations": invocations}
