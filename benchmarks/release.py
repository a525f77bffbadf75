"""Race this checkout against an earlier commit, run for run in turn, and check that it has not slowed or grown.

The work is that of race.py with instant replies. It exits 1 if a target is missed.
"""

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from entrants import ENTRANTS, ROUTES, Entrant, run

ROOT = Path(__file__).parent.parent
MAX_SLOWDOWN = 1.05


def checked_out(commit: str, folder: Path) -> Entrant:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return dataclasses.replace(ENTRANTS["evalmill"], label=commit, checkout=folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--route", choices=ROUTES, default="openai", help="the provider whose API is called")
    parser.add_argument(
        "--times", type=float, default=1 / MAX_SLOWDOWN, help="how many times as fast it must be"
    )
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=21, help="of each, of which the median counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = dataclasses.replace(ENTRANTS["evalmill"], label="This checkout", checkout=ROOT)
        entrants = [checked_out(options.commit, Path(folder)), ours]
        for entrant in entrants:
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", "stages", "pipeline"], cwd=entrant.checkout
            )
        entrants = [dataclasses.replace(entrant, route=options.route) for entrant in entrants]
        laps = [[run(entrant, options.tasks, 64) for entrant in entrants] for _ in range(options.runs)]
    for lap in (lap for pair in laps for lap in pair if not lap.finished):
        sys.exit(f"{lap.entrant.label} did not finish:\n{lap.last_words}")
    figures = {"Seconds": "wall_s", "CPU seconds": "cpu_s", "Peak MB": "peak_mb"}
    before, now = (
        {
            title: statistics.median(getattr(lap.process, name) for lap in own)
            for title, name in figures.items()
        }
        for own in zip(*laps, strict=True)
    )
    ratio = {title: f"{now[title] / before[title]:.3f}" for title in figures}
    rows = {options.commit: before, ours.label: now, "Ratio": ratio}
    harness.print_table({"": label, **row} for label, row in rows.items())
    return int(options.times * now["Seconds"] > before["Seconds"] or now["Peak MB"] > before["Peak MB"])


if __name__ == "__main__":
    sys.exit(main())
