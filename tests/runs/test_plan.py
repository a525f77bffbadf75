import json
from pathlib import Path

from evalmill import Eval
from evalmill._util.terminal import printable
from evalmill.run.plan import describe_plan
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


def lookup(city: str) -> str:
    """Look a city up."""
    return city


def test_the_first_request_is_the_one_that_the_model_gets(provider):
    server = provider()
    rows = [{"question": f"Q{n}?", "choices": ["x", "y"], "answer": 1, "level": 2} for n in range(3)]
    evaluation = Eval(
        rows, model="openai/m", system="Hush.", max_tokens=9, tools=[lookup], checks="choice", concurrency=1
    )
    plan = evaluation.plan()
    evaluation.run()

    sent = next(request for request in server.requests if "Q0?" in str(request))
    assert plan["first_request"]["messages"] == sent["messages"]
    assert (plan["first_request"]["tools"], plan["first_request"]["max_tokens"]) == (sent["tools"], 9)
    assert plan["unused_fields"] == ["level"]
    assert "  system:\n    Hush.\n  user:\n    Q0?\n\n    A. x\n    B. y\n  max_tokens: 9" in describe_plan(
        plan
    )


def test_what_is_shown_is_short_and_holds_no_secret(evalmill):
    secret = "sk-" + "a1B2" * 8
    Path("a.jsonl").write_text(json.dumps({"input": f"\x1b[2J{secret} {'word ' * 9000}end", "expected": "a"}))
    for flags in ([], ["--json"]):
        done = evalmill("plan", "a.jsonl", "--model", "standin/a", *flags, env={"MY_API_KEY": secret})
        assert "word end" in done.stdout
        assert (secret in done.stdout, len(done.stdout) < 3000, printable(done.stdout)) == (
            False,
            True,
            done.stdout,
        )


def test_an_agents_first_input_is_shown():
    plan = Eval([{"input": "Hi", "expected": "a"}], agent=lambda input: "a", checks="exact").plan()
    assert describe_plan(plan).startswith("First input to the agent:\n  user:\n    Hi\n")
