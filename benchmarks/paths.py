"""Time every path through the command and the Python API, each beside a floor, as one Markdown table.

Each figure is a whole process's seconds, and each run's rows and calls are counted before it is believed.
A cell gives the seconds and then the ratio to the floor, in bold if it is over 3. The floors are in
pathbench/floors/. Standard error shows CPU time and peak memory as each size is measured.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
from pathbench.bench import Bench
from pathbench.catalog import WAYS, Way, framework_env

PROGRAMS = ("Floor", "CLI", "API")
GOAL = 3


def measured_cells(way: Way, bench: Bench, count: int, options: argparse.Namespace) -> Iterator[str]:
    trial = way.trial(bench, count)
    laps = {name: bench.time(trial, name) for name in trial.programs}
    costs = (f"{name} {lap.cpu_s:.2f} CPU s, {lap.peak_mb:.0f} MB" for name, lap in laps.items())
    print(f"  {way.name}, {count:,}: {'; '.join(costs)}", file=sys.stderr)
    if options.profile:
        bench.profile(trial, "CLI" if "CLI" in laps else "API", options.profile)
    seconds = {name: lap.cpu_s if options.cpu else lap.wall_s for name, lap in laps.items()}
    yield harness.cell(seconds["Floor"])
    for name in PROGRAMS[1:]:
        if name in seconds:
            ratio = round(seconds[name] / seconds["Floor"], 1)
            mark = "**" * (ratio > GOAL)
            yield f"{harness.cell(seconds[name])} {mark}×{ratio}{mark}"
        else:
            yield ""


def row(way: Way, bench: Bench, options: argparse.Namespace) -> list[str]:
    """A size past the path's largest is cut down to it, and left out if that has been measured."""
    most = sys.maxsize if options.full else way.most or sys.maxsize
    counts = dict.fromkeys(min(size, most) for size in options.sizes)
    cells = [cell for count in counts for cell in measured_cells(way, bench, count, options)]
    unmeasured = [""] * len(PROGRAMS) * (len(options.sizes) - len(counts))
    return [way.name + f" (to {most:,})" * (most < max(options.sizes)), *cells, *unmeasured]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", metavar="PATTERN", default="", help="the paths whose name has this regex")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 1000, 100_000], metavar="TASKS")
    parser.add_argument("--full", action="store_true", help="take even the slow paths to every size")
    parser.add_argument("--cpu", action="store_true", help="tabulate CPU time, for a busy machine")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="save a cProfile of the last command")
    options = parser.parse_args()
    options.sizes = sorted(set(options.sizes))
    ways = [way for way in WAYS if re.search(options.only, way.name, re.IGNORECASE)]
    if not ways:
        parser.error(f"no path matches. They are: {'; '.join(way.name for way in WAYS)}")
    if [framework_env(way.framework) for way in ways if way.framework]:
        harness.leave_the_network()
    script = "pathbench.server:script"
    with tempfile.TemporaryDirectory() as scratch, harness.provider(script=script, no_repeats=True) as server:
        bench = Bench(Path(scratch), server)
        headings = [
            "Path",
            *(name for size in options.sizes for name in (f"{size:,} tasks: floor", "CLI", "API")),
        ]
        harness.print_row(headings)
        harness.print_row(["---"] * len(headings))
        for way in ways:
            harness.print_row(row(way, bench, options))


if __name__ == "__main__":
    main()
