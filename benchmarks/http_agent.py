"""Race evalmill against EvalView on one local HTTP agent, with no judge and equal concurrency.

Both run the same EvalView project, with one YAML file for each case. Every figure is a whole process's,
start-up included, and calls are counted by the agent. It exits 1 if the target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import harness
from entrants import ENTRANTS, PEERS

TIMES_EVALVIEW = 10
QUIET = {"EVALVIEW_TELEMETRY_DISABLED": "1", "EVALVIEW_DISABLE_UPDATE_CHECK": "1", "NO_PROXY": "127.0.0.1"}

# It serves until its input closes.
AGENT = """
import re, sys
from evalmill.standin import Response, StandIn
calls = 0
def script(request):
    global calls
    if request.path == "/calls":
        return Response(body={"calls": calls})
    if not (found := re.search(r"(\\d+) \\+ (\\d+)", request.body.get("query", ""))):
        return Response(body={"output": "Ready."})
    calls += 1
    a, b = map(int, found.groups())
    step = {"id": "1", "name": "Add", "tool": "add", "parameters": {"a": a, "b": b}, "output": a + b}
    reply = {"output": f"The answer is {a + b}.", "steps": [step], "cost": 0.001}
    return Response(body=reply, delay=float(sys.argv[1]))
with StandIn(script=script) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""

CASE = """\
name: sum {a}
input:
  query: What is {a} + 7?
expected:
  tools: [add]
  output:
    contains: ["{sum}"]
thresholds:
  min_score: 70
  max_cost: 0.5
"""


def write_project(folder: Path, url: str, count: int) -> Path:
    (cases := folder / "tests" / "test-cases").mkdir(parents=True)
    for a in range(count):
        (cases / f"sum-{a}.yaml").write_text(CASE.format(a=a, sum=a + 7))
    (folder / ".evalview").mkdir()
    (folder / ".evalview" / "config.yaml").write_text(f"adapter: http\nendpoint: {url}/agent\ntimeout: 120\n")
    return folder


def calls_at(url: str) -> int:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/calls") as reply:
        return int(json.load(reply)["calls"])


def lap(name: str, command: list[object], url: str, count: int) -> harness.Measured:
    with tempfile.TemporaryDirectory() as scratch:
        project, before = write_project(Path(scratch), url, count), calls_at(url)
        process = harness.measure(command, QUIET | {"HOME": scratch}, cwd=project, limit=1800)
    if process.exit or calls_at(url) - before != count:
        made = calls_at(url) - before
        sys.exit(f"{name} made {made} of {count} calls:\n{process.stdout[-900:]}{process.stderr[-900:]}")
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--latency", type=float, default=0, help="Seconds that the agent takes to answer.")
    parser.add_argument("--runs", type=int, default=3, help="Of evalmill and the floor; the median counts.")
    options = parser.parse_args()
    evalview = harness.python_env("evalview", "evalview==0.8.1").with_name("evalview")
    floor, _ = ENTRANTS["floor"].install()
    harness.leave_the_network()

    def commands(url: str, count: int) -> dict[str, list[object]]:
        width = options.concurrency
        return {
            "evalmill": [harness.EVALMILL, "run", "--concurrency", width],
            "Floor: the HTTP calls alone": [
                floor,
                PEERS / "http_floor_peer.py",
                f"{url}/agent",
                count,
                width,
            ],
            "EvalView 0.8.1": [evalview, "run", "--no-judge", "--no-open", "--max-workers", width],
        }

    serve = [sys.executable, "-c", AGENT, str(options.latency)]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as agent:
        url = agent.stdout.readline().strip() if agent.stdout else ""
        for name, command in commands(url, 5).items():
            lap(name, command, url, 5)
        found = {}
        for name, command in commands(url, options.cases).items():
            runs = 1 if name.startswith("EvalView") else options.runs
            laps = [lap(name, command, url, options.cases) for _ in range(runs)]
            found[name] = sorted(laps, key=lambda process: process.wall_s)[runs // 2]
    ours = found["evalmill"].wall_s
    harness.print_table(
        {
            "Tool": name,
            "Wall s": it.wall_s,
            "CPU s": it.cpu_s,
            "Peak MB": it.peak_mb,
            "Times evalmill's": it.wall_s / ours,
        }
        for name, it in found.items()
    )
    ratio = found["EvalView 0.8.1"].wall_s / ours
    print(f"evalmill is {ratio:.1f} times as fast as EvalView; the target is {TIMES_EVALVIEW}.")
    sys.exit(ratio < TIMES_EVALVIEW)


if __name__ == "__main__":
    main()
