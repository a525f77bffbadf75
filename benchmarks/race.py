"""Race evalmill against other eval tools and a bare-HTTP floor, and check its speed targets.

The work is sums, each one agent call and one judge call to the stand-in provider. Every figure is a whole
process's, start-up included, and calls are counted by the provider. It exits 1 if a target is missed.
"""

import argparse
import heapq
import random
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import harness
from entrants import ENTRANTS, Entrant, Lap, prepare, run


@dataclass(frozen=True)
class Race:
    title: str
    concurrency: int
    provider: dict[str, float]
    field: tuple[str, ...]
    """Who runs when `--only` is not given."""
    times_the_fastest_peer: float
    times_the_floor: float | None = None
    peak_mb: float | None = None
    route: str = "openai"


RACES = {
    "instant": Race("Instant replies", 64, {}, tuple(ENTRANTS), 15, times_the_floor=2.5, peak_mb=250),
    "slow": Race("1 s replies", 1024, {"latency": 1, "spread": 0.3}, ("evalmill", "floor", "promptfoo"), 5),
    "anthropic": Race(
        "Instant replies, Anthropic's API", 64, {}, ("evalmill", "inspect"), 10, route="anthropic"
    ),
}
HELP_SECONDS = 0.3

Target = tuple[str, float, str, float]


def median_lap(entrant: Entrant, race: Race, concurrency: int, options: argparse.Namespace) -> Lap:
    """Peers are slow enough for one run to tell."""
    laps = []
    for _ in range(1 if entrant.is_peer else options.runs):
        lap = run(entrant, options.tasks, concurrency, options.limit, **race.provider)
        print(f"{race.title}: {entrant.label}, {lap.process.wall_s:.2f} s", file=sys.stderr)
        if not lap.finished:
            print(f"It judged {lap.judged} of {lap.tasks}:\n{lap.last_words}", file=sys.stderr)
            return lap
        laps.append(lap)
    return sorted(laps, key=lambda lap: lap.process.wall_s)[len(laps) // 2]


def reply_time_alone(race: Race, tasks: int, seed: int) -> float:
    """The seconds that the race takes a program with no cost at all, and the full concurrency for each model."""
    chance, ready = random.Random(seed), [0.0] * tasks
    for _ in ("agent", "judge"):
        free, done = [0.0] * race.concurrency, []
        for moment in ready:
            reply_s = race.provider["latency"] * chance.lognormvariate(0, race.provider["spread"])
            done.append(max(moment, free[0]) + reply_s)
            heapq.heapreplace(free, done[-1])
        ready = sorted(done)
    return ready[-1]


def row(label: str, lap: Lap, floor: Lap | None, peer: Lap | None) -> dict[str, object]:
    return {
        "Entrant": label if lap.finished else f"{label} (unfinished: {lap.judged:,} judged)",
        "Seconds": lap.process.wall_s,
        "Tasks/s": lap.tasks_per_s,
        "Time / floor's": lap.process.wall_s / floor.process.wall_s if floor and lap.finished else None,
        "Speed / fastest peer's": lap.tasks_per_s / peer.tasks_per_s if peer else None,
        "CPU ms a task": 1000 * lap.process.cpu_s / lap.judged if lap.judged else None,
        "Peak MB": lap.process.peak_mb,
        "Most in flight": lap.stats["peak_in_flight"] if lap.stats["peak_in_flight"] > 1 else None,
    }


def hold(race: Race, entrants: list[Entrant], options: argparse.Namespace) -> Iterator[Target]:
    laps = {entrant.label: median_lap(entrant, race, race.concurrency, options) for entrant in entrants}
    ours, floor = laps.get("evalmill"), laps.get(ENTRANTS["floor"].label)
    floor = floor if floor and floor.finished else None
    peers = [lap for lap in laps.values() if lap.entrant.is_peer and lap.judged]
    peer = max(peers, key=lambda lap: lap.tasks_per_s, default=None)
    if ours and race.provider:
        # Its ceiling is per model, so with an agent and a judge it can have twice a peer's calls in flight.
        half = race.concurrency // 2
        laps[f"evalmill at {half} a model"] = median_lap(ours.entrant, race, half, options)
    print(f"## {race.title}: {options.tasks:,} tasks, concurrency {race.concurrency:,}\n")
    ranked = sorted(laps.items(), key=lambda item: -item[1].tasks_per_s)
    harness.print_table(row(label, lap, floor, peer) for label, lap in ranked)
    if race.provider:
        least, *_, most = ideal = sorted(reply_time_alone(race, options.tasks, seed) for seed in range(21))
        print(
            f"Reply time alone takes {statistics.median(ideal):.2f} s ({least:.2f} to {most:.2f} by seed).\n"
        )
    if ours:
        yield from targets(race, ours, floor, peer)


def targets(race: Race, ours: Lap, floor: Lap | None, peer: Lap | None) -> Iterator[Target]:
    if not ours.finished:
        yield f"{race.title}: exit code", abs(ours.process.exit), "at most", 0
        yield f"{race.title}: tasks judged", ours.judged, "at least", ours.tasks
        return
    if peer:
        speed = ours.tasks_per_s / peer.tasks_per_s
        yield f"{race.title}: speed / {peer.entrant.label}'s", speed, "at least", race.times_the_fastest_peer
    if floor and race.times_the_floor:
        time = ours.process.wall_s / floor.process.wall_s
        yield f"{race.title}: time / floor's", time, "at most", race.times_the_floor
    if race.peak_mb:
        yield f"{race.title}: peak MB", ours.process.peak_mb, "at most", race.peak_mb


def help_time() -> Target:
    runs = [harness.measure([harness.EVALMILL, "--help"]) for _ in range(11)]
    if runs[0].exit:
        sys.exit(runs[0].stderr)
    return (
        "`evalmill --help`: seconds",
        statistics.median(each.wall_s for each in runs),
        "at most",
        HELP_SECONDS,
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ENTRANTS, metavar="NAME", help=f"entrants: {', '.join(ENTRANTS)}")
    add("--race", choices=RACES, help="hold this race alone")
    add("--tasks", type=int, default=5000, help="the targets are set for the default, 5,000")
    add("--runs", type=int, default=5, help="runs of evalmill and the floor, of which the median counts")
    add("--limit", type=float, default=600, help="seconds after which an entrant is stopped")
    options = parser.parse_args()
    if min(options.tasks, options.runs, options.limit) <= 0:
        parser.error("--tasks, --runs and --limit must be above 0")
    return options


def main() -> int:
    options = parse()
    races = [RACES[options.race]] if options.race else list(RACES.values())
    fields = [options.only or race.field for race in races]
    prepare(dict.fromkeys(name for field in fields for name in field))
    found: list[Target] = []
    for race, field in zip(races, fields, strict=True):
        able = [ENTRANTS[name] for name in field if race.route in ENTRANTS[name].routes]
        if able:
            found += hold(race, [replace(entrant, route=race.route) for entrant in able], options)
    found.append(help_time())
    met = [value >= goal if side == "at least" else value <= goal for _, value, side, goal in found]
    print("## Targets\n")
    harness.print_table(
        {"Figure": name, "Measured": value, "Target": f"{side} {goal:g}", "Met": "yes" if ok else "NO"}
        for (name, value, side, goal), ok in zip(found, met, strict=True)
    )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
