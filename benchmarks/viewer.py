"""Time the viewer in Chromium on a large run, from each action until the page has drawn its answer.

python benchmarks/viewer.py [--rows N] [--keep FOLDER]
"""

import argparse
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from analysis import write_run
from harness import EVALMILL, print_table
from playwright.sync_api import Page, sync_playwright

_ANSWER_LENGTH = 1024
_DRAWN = """(before) => location.search !== before && !document.querySelector('[aria-busy=true]')
    && document.querySelector('main:not([hidden]) :is(.pager, .listing .empty)')"""


def write_prose(source: Path, folder: Path) -> None:
    """The same run with answers of made-up words, which compress about as badly as real text does."""
    shutil.copytree(source, folder)
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(20_000)]
    words[0], words[-1] = "the", "Aardvark"
    text = " ".join(chance.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=4_000_000))
    for part in (folder / "results").iterdir():
        table = pq.read_table(part)
        first = chance.randrange(len(text) - len(table) * _ANSWER_LENGTH)
        starts = range(first, len(text), _ANSWER_LENGTH)[: len(table)]
        answers = [text[start : start + _ANSWER_LENGTH] for start in starts]
        table = table.set_column(table.column_names.index("output"), "output", pa.array(answers))
        pq.write_table(table, part, compression="zstd", write_statistics=False)


@contextmanager
def viewer(*runs: Path) -> Iterator[str]:
    command = [EVALMILL, "view", *runs, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield server.stdout.readline().strip() or sys.exit("The viewer did not start.")
        finally:
            server.terminate()


def actions(page: Page, url: str, rare: str, common: str) -> dict[str, Callable[[], object] | None]:
    """None waits for the search before it to end."""

    def search(text: str) -> None:
        page.fill("#search", text)
        page.press("#search", "Enter")

    return {
        "first screen": lambda: page.goto(url, wait_until="commit"),
        "filter by status": lambda: page.click("[data-key=passed]"),
        "filter by category": lambda: page.select_option("[aria-label=Category]", "group-7"),
        "filter by a latency bar": lambda: page.click("[data-measure=latency_s] .column >> nth=3"),
        "clear the filters": lambda: page.click("button.quiet"),
        "sort by latency": lambda: page.click("th.of-latency_s button"),
        "sort by task": lambda: page.click("th.of-task_id button"),
        "last page": lambda: page.click("[aria-label='Last page']"),
        "open a transcript": lambda: page.click(".task-link >> nth=0"),
        "close it": lambda: page.keyboard.press("Escape"),
        "search for rare text: first answer": lambda: search(rare),
        "search for rare text: all counted": None,
        "search for common text: first answer": lambda: search(common),
        "search for common text: all counted": None,
        "filter that search": lambda: page.click("[data-key=failed]"),
        "compare two runs": lambda: page.click("#tabs >> text=Compare"),
        "filter the flipped tasks": lambda: page.click("[data-key=only_b]"),
    }


def timed(page: Page, action: Callable[[], object]) -> float:
    before = None if page.url == "about:blank" else page.evaluate("location.search")
    start = time.monotonic()
    action()
    page.wait_for_function(_DRAWN, arg=before, timeout=120_000)
    page.evaluate("new Promise(requestAnimationFrame)")
    took = time.monotonic() - start
    if problems := page.locator(".problem").all_text_contents():
        sys.exit(f"The page says: {problems}")
    return took


def measure_run(page: Page, run: Path, other: Path, rare: str, common: str) -> dict[str, float]:
    start = time.monotonic()
    duckdb.sql(f"SELECT max(strlen(output)) FROM '{run}/results/*.parquet'").fetchall()
    times = {"floor: DuckDB reads every answer": time.monotonic() - start}
    start = time.monotonic()
    with viewer(run, other) as url, page:
        times["command prints its URL"] = time.monotonic() - start
        for name, action in actions(page, url, rare, common).items():
            if action:
                start = time.monotonic()
                times[name] = timed(page, action)
            else:
                page.wait_for_function("() => !document.querySelector('.searching')", timeout=120_000)
                times[name] = time.monotonic() - start
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="Where to keep the runs, for next time.")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("Install Chromium, and put `chromium` on PATH.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        digits, other, prose = (Path(options.keep or scratch, name) for name in ("digits", "other", "prose"))
        for seed, run in enumerate((digits, other)):
            if not run.exists():
                write_run(run, options.rows, seed, repeats=1, variants=1)
        if not prose.exists():
            write_prose(digits, prose)
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        columns = {
            "repetitive answers, s": measure_run(browser.new_page(), digits, other, "abcde", "a1"),
            "prose answers, s": measure_run(browser.new_page(), prose, other, "aardvark", "the"),
        }
    steps = next(iter(columns.values()))
    print_table(
        {f"{options.rows:,} rows of 1 kB": step, **{name: times[step] for name, times in columns.items()}}
        for step in steps
    )


if __name__ == "__main__":
    main()
