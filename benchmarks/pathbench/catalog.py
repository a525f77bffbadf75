"""The paths: for each, its floor, its command, its Python, and what all three must come to."""

import json
import os
import re
import runpy
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import harness
import pyarrow.parquet as pq

from pathbench.bench import Bench, Trial
from pathbench.floors import WIDTH
from pathbench.inputs import EDITED_ONE_IN, RECORDED_WRONG_ONE_IN, WRONG_ONE_IN, one_in
from pathbench.server import REVOKED_KEY
from pathbench.subjects import MODEL, USER_MESSAGES

CLI = ["-m", "evalmill"]
_CALLS, _FILES = ["-m", "pathbench.floors.calls"], ["-m", "pathbench.floors.files"]
_JUDGED = {"model": MODEL, "judge_model": "openai/judge", "check": "judge"}
_SHARDS = 4
_QUERY = "SELECT category, count(*) AS tasks, avg(score) AS score FROM results GROUP BY ALL"
_ID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Way:
    name: str
    trial: Callable[[Bench, int], Trial]
    most: int | None = None
    """The largest size, where 100,000 tasks would take minutes."""
    framework: str | None = None


def flags(options: dict[str, object]) -> list[object]:
    listed = ((name, each) for name, it in options.items() for each in (it if isinstance(it, list) else [it]))
    spelt = ((name, json.dumps(each) if isinstance(each, dict) else each) for name, each in listed)
    return [word for name, value in spelt for word in (f"--{name.replace('_', '-')}", value)]


def api(expression: str) -> list[object]:
    return ["-c", f"import evalmill, json; print(json.dumps({expression}))"]


def column(folder: Path, name: str) -> Iterator[Any]:
    """A few values at a time, so that this process stays small. There are none if the table lacks it."""
    for part in (folder / "run" / "results").glob("*.parquet"):
        for batch in pq.ParquetFile(part).iter_batches(1024, columns=[name], use_threads=False):
            for values in batch.columns:
                yield from values.to_pylist()


def verdicts(folder: Path, _: str) -> tuple[int, int]:
    found = Counter(column(folder, "status"))
    return found["passed"], found["failed"]


def split(count: int, wrong_one_in: int = WRONG_ONE_IN) -> tuple[int, int]:
    return count - one_in(wrong_one_in, count), one_in(wrong_one_in, count)


def _running(cases: Path, floor: list[object], options: dict[str, object]) -> dict[str, list[object]]:
    options = {"check": "number", "concurrency": WIDTH, "min_pass_rate": 0} | options
    return {
        "Floor": floor,
        "CLI": [*CLI, "run", cases, *flags(options), "--out", "run"],
        "API": api(f"evalmill.Eval({str(cases)!r}, **{options!r}).run('run').summary"),
    }


def run(
    floor: str, bench: Bench, count: int, *, calls: int = 1, kind: str = "short", **options: object
) -> Trial:
    cases, (function, *more) = bench.cases(count, kind), floor.split()
    programs = _running(cases, [*_CALLS, function, cases, *more], options)
    return Trial(programs, verdicts, split(count), calls * count)


def judged(bench: Bench, count: int) -> Trial:
    return replace(run("judged", bench, count, calls=2, **_JUDGED), leaves=f"judged-{count}")


def with_mcp(bench: Bench, count: int) -> Trial:
    server = {
        "command": sys.executable,
        "args": ["-m", "pathbench.mcp_server"],
        "cwd": str(harness.BENCHMARKS),
    }
    (config := bench.scratch / "mcp.json").write_text(json.dumps({"mcpServers": {"sums": server}}))
    return run("mcp tools-1", bench, count, calls=2, model="openai/tools-1", mcp_servers=str(config))


def simulated_user(bench: Bench, count: int) -> Trial:
    return run(
        "simulated_user",
        bench,
        count,
        calls=3 * USER_MESSAGES - 1,
        model="openai/tools-1",
        environment="pathbench.subjects:Till",
        user="pathbench.customer:customer",
        check=["number", "pathbench.subjects:kept_each_sum"],
    )


def recorded(suffix: str, bench: Bench, count: int) -> Trial:
    cases = bench.cases(count, "recorded", suffix)
    programs = _running(cases, [*_FILES, "recorded", cases], {"agent": "recorded"})
    leaves = f"recorded-{count}" if suffix == "jsonl" else None
    return Trial(programs, verdicts, split(count, RECORDED_WRONG_ONE_IN), leaves=leaves)


def remote(adapter: str, bench: Bench, count: int) -> Trial:
    route = {"langgraph": "threads", "langserve": "langserve/invoke"}.get(adapter, adapter)
    target = {"model": MODEL} if adapter == "openai-responses" else {"agent": f"{bench.provider.url}/{route}"}
    return run(
        f"remote {adapter}", bench, count, calls=1 + (adapter == "langgraph"), adapter=adapter, **target
    )


@cache
def framework_env(name: str) -> tuple[Path, dict[str, str]]:
    """The interpreter and variables with which the adapters' tests run this framework."""
    tests = harness.ROOT / "tests"
    envs = runpy.run_path(str(tests / "support" / "envs.py"))
    home = name if name in ("crewai", "camel") else "frameworks"
    path = os.pathsep.join(map(str, [harness.BENCHMARKS, tests / "frameworks"]))
    python = envs["python_env"](home, *envs[home.upper()], evalmill=True)
    return python, envs["NO_TELEMETRY"] | {"PYTHONPATH": path}


def framework(name: str, bench: Bench, count: int) -> Trial:
    python, env = framework_env(name)
    trial = run(f"framework {name}", bench, count, calls=2, agent=f"pathbench.adapted:{name}")
    return replace(trial, python=python, env=env)


def benchmark_class(bench: Bench, count: int) -> Trial:
    cases = bench.cases(count)
    programs = {
        "Floor": [*_CALLS, "sync_model", cases],
        "API": ["-m", "pathbench.benchmark_class", cases, WIDTH],
    }
    return Trial(programs, verdicts, split(count), count)


def plan(bench: Bench, count: int, *, edited: bool = False) -> Trial:
    cases = bench.cases(count, "edited" if edited else "short")
    out = {"out": str(bench.left_by(judged(bench, count)))} if edited else {}
    programs = {
        "Floor": [*_FILES, "plan", cases, *out.values()],
        "CLI": [*CLI, "plan", cases, *flags(_JUDGED | out), "--json"],
        "API": api(f"evalmill.Eval({str(cases)!r}, **{_JUDGED | out!r}).plan()"),
    }
    expected = one_in(EDITED_ONE_IN, count) if edited else count
    return Trial(programs, lambda _, said: json.loads(said)["calls"]["agent"], expected)


def resume(bench: Bench, count: int) -> Trial:
    """An edit leaves a few tasks to do, and a revoked key stops the run before it has done any."""
    cases, (stopped, bare) = (
        bench.cases(count, "edited"),
        (bench.scratch / f"{n}-{count}" for n in ("stopped", "bare")),
    )
    shutil.copytree(bench.left_by(judged(bench, count)), stopped)
    again = [
        *CLI,
        "run",
        cases,
        *flags(_JUDGED | {"min_pass_rate": 0, "concurrency": WIDTH}),
        "--out",
        stopped,
    ]
    bench.prepare(again, {"OPENAI_API_KEY": REVOKED_KEY}, exit=3)
    (bare / "results").mkdir(parents=True)
    bench.prepare(["-c", _AS_THE_FLOOR_LEAVES_IT.format(stopped, bare)])
    programs = {
        "Floor": [*_CALLS, "resume", cases],
        "CLI": [*CLI, "resume", "run"],
        "API": api("evalmill.resume('run').summary"),
    }
    folders = {"Floor": bare, "CLI": stopped, "API": stopped}
    return Trial(programs, verdicts, split(count), 2 * one_in(EDITED_ONE_IN, count), folders)


_AS_THE_FLOOR_LEAVES_IT = """import duckdb
duckdb.sql("COPY (SELECT task_id AS id, status FROM '{}/results/*.parquet') TO '{}/results/0.parquet'")"""


def rejudge(bench: Bench, count: int) -> Trial:
    programs = {
        "Floor": [*_FILES, "rejudge"],
        "CLI": [*CLI, "rejudge", "run", "--check", "number"],
        "API": api("evalmill.rejudge('run', check='number').summary"),
    }
    folders = dict.fromkeys(programs, bench.left_by(judged(bench, count)))

    def outcome(folder: Path, said: str) -> object:
        """The verdicts are the judge's too, so see that none of its scores is left."""
        scores = column(folder, "scores.list.element.name")
        return verdicts(folder, said), any(each[0]["name"] == "judge" for each in scores)

    return Trial(programs, outcome, (split(count), False), starts_from=folders)


def report(bench: Bench, count: int) -> Trial:
    folder = bench.left_by(judged(bench, count))
    programs = {
        "Floor": [*_FILES, "report", folder],
        "CLI": [*CLI, "report", folder, "--json"],
        "API": api(f"evalmill.load({str(folder)!r}).summary"),
    }
    return Trial(programs, lambda _, said: json.loads(said)["variants"][0]["passed"], split(count)[0])


def report_file(suffix: str, bench: Bench, count: int) -> Trial:
    """It must name every task or, in the formats that list only a sample, the first twenty that failed."""
    folder, name = bench.left_by(judged(bench, count)), f"report.{suffix}"
    programs = {"Floor": [*_FILES, "report", folder, name], "CLI": [*CLI, "report", folder, "--output", name]}
    named = min(20, split(count)[1]) if suffix in ("html", "md") else count

    def outcome(folder: Path, _: str) -> int:
        with (folder / name).open("rb") as lines:
            return min(named, len({task for line in lines for task in _ID.findall(line)}))

    return Trial(programs, outcome, named)


def query(bench: Bench, count: int) -> Trial:
    folder = bench.left_by(judged(bench, count))
    programs = {
        "Floor": [*_FILES, "query", folder, _QUERY],
        "CLI": [*CLI, "query", folder, _QUERY, "--json"],
        "API": api(f"evalmill.load({str(folder)!r}).query({_QUERY!r}).to_pylist()"),
    }
    return Trial(programs, lambda _, said: sum(row["tasks"] for row in json.loads(said)), count)


def compare(bench: Bench, count: int) -> Trial:
    a, b = (str(bench.left_by(trial)) for trial in (judged(bench, count), recorded("jsonl", bench, count)))
    programs = {
        "Floor": [*_FILES, "compare", a, b],
        "CLI": [*CLI, "compare", a, b, "--json"],
        "API": api(f"evalmill.load({a!r}).compare({b!r})"),
    }
    only_a = one_in(RECORDED_WRONG_ONE_IN, count) - one_in(RECORDED_WRONG_ONE_IN * WRONG_ONE_IN, count)
    return Trial(
        programs, lambda _, said: [json.loads(said)[key] for key in ("paired", "only_a")], [count, only_a]
    )


def merge(bench: Bench, count: int) -> Trial:
    whole, shards = (
        recorded("jsonl", bench, count),
        [bench.scratch / f"shard-{count}-{n}" for n in range(_SHARDS)],
    )
    for number, shard in enumerate(shards, 1):
        bench.prepare([*whole.programs["CLI"], "--shard", f"{number}/{_SHARDS}", "--out", shard])
    programs = {"Floor": [*_FILES, "merge", *shards], "CLI": [*CLI, "merge", *shards, "--out", "run"]}
    return Trial(programs, verdicts, whole.expected)


_FORMATS = {
    "jsonl": None,
    "jsonl.gz": None,
    "json": None,
    "csv": None,
    "parquet": None,
    "yaml": 20_000,
    "toml": 20_000,
    "xlsx": 20_000,
}
_ADAPTERS = ("http", "streaming", "langserve", "langgraph", "crewai", "openai-responses")
_FRAMEWORKS = ("smolagents", "langgraph", "llamaindex", "openai_agents", "pydantic_ai", "crewai", "camel")

WAYS = [
    Way("A model", partial(run, "model agent", model=MODEL)),
    Way("A model and a judge", judged),
    Way("10 kB prompts and answers", partial(run, "model long", kind="long", model="openai/long"), 10_000),
    Way(
        "A tool loop of 10 calls",
        partial(run, "tool_loop tools-9", calls=10, model="openai/tools-9", tool="pathbench.subjects:add"),
        3000,
    ),
    Way("An MCP tool", with_mcp, 1000),
    Way("An async agent", partial(run, "model agent", agent="pathbench.subjects:async_agent"), 20_000),
    Way("A sync agent", partial(run, "sync_model", agent="pathbench.subjects:sync_agent"), 20_000),
    Way("A simulated user and an environment", simulated_user, 3000),
    Way("`Benchmark`", benchmark_class, 10_000),
    Way("Through litellm", partial(run, "litellm_loop", model="anthropic/agent"), 1000),
    *(Way(f"Recorded, .{suffix}", partial(recorded, suffix), most) for suffix, most in _FORMATS.items()),
    *(Way(f"HTTP adapter `{name}`", partial(remote, name), 10_000) for name in _ADAPTERS),
    *(Way(f"Framework `{name}`", partial(framework, name), 60, name) for name in _FRAMEWORKS),
    Way("`plan`, a new run", plan),
    Way("`plan`, 1% edited", partial(plan, edited=True)),
    Way("`resume`, 1% left", resume),
    Way("`rejudge`", rejudge),
    Way("`report`", report),
    *(Way(f"`report`, .{kind}", partial(report_file, kind)) for kind in ("md", "html", "csv", "json", "xml")),
    Way("`query`", query),
    Way("`compare`", compare),
    Way(f"`merge`, {_SHARDS} shards", merge),
]
