import json
from pathlib import Path

from evalmill import Eval
from support.driving import sum_cases


def test_a_killed_runs_own_latency_is_used_for_the_time(provider):
    provider(latency=0.05, spread=0)
    options = {"model": "openai/agent", "checks": "number", "concurrency": 2}
    Eval(sum_cases(4), **options).run("run")
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["invocations"][-1] |= {"finished_at": None, "wall_s": None, "calls": 0}  # As a kill leaves it.
    Path("run/manifest.json").write_text(json.dumps(manifest))

    plan = Eval(sum_cases(44), **options).plan("run")

    assert plan["seconds_basis"].startswith("this run's")
    assert 1 <= plan["seconds"] < 60
