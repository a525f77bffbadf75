"""Variants as values, and models given as mappings."""

import json
from pathlib import Path

import pytest

from evalmill import Eval, SimulatedUser, Task, UsageError, Variant, judge, rejudge, resume
from evalmill.standin import Response, StandIn
from support.agent_servers import Server
from support.driving import JUDGED, calls_made, rows, sum_cases, write_cases

TEMPLATES = ["{input}", "Think first. {input}", "Be brief. {input}"]


def flags(name, values):
    return [word for value in values for word in (f"--{name}", value)]


def names(folder="run"):
    return sorted({row["variant"] for row in rows(folder)})


def test_three_templates_by_two_models_is_one_table_and_a_third_model_pays_for_three(provider, evalmill):
    server = provider()
    command = ["run", write_cases("sums.jsonl", sum_cases(5, 1)), *JUDGED[2:], "--out", "run"]
    command += flags("template", TEMPLATES)
    with calls_made(server) as first:
        assert evalmill(*command, *flags("model", ["openai/a", "openai/b"])).returncode == 0
    labels = ("be-brief-input", "input", "think-first-input")
    assert names() == [f"openai/{model} template={label}" for model in "ab" for label in labels]
    for row in rows("run"):
        assert row["input"] == json.loads(row["settings"])["template"].format(**json.loads(row["metadata"]))
        assert (row["dataset"], row["model"]) == ("sums", row["variant"].split()[0])
        assert row["served_model"] == row["model"].removeprefix("openai/")
    before = rows("run")
    with calls_made(server) as second:
        done = evalmill(*command, *flags("model", ["openai/c", "openai/a", "openai/b"]))
    assert (first, second) == ({"agent": 24, "judge": 24}, {"agent": 12, "judge": 12})
    assert "24 reused" in done.stderr and rows("run")[:24] == before and len(names()) == 9


def test_work_follows_a_variant_through_every_change_of_name(provider):
    server = provider()

    def paid(**options):
        with calls_made(server) as made:
            run = Eval(sum_cases(4), judge_model="openai/judge", checks="judge", **options).run("run")
        assert run.summary["complete"] and len(rows("run")) == 4 * len(run.summary["variants"])
        return made["agent"] + made["judge"], names()

    one, two = TEMPLATES[:2]
    assert paid(model="openai/a", template=one) == (8, ["openai/a"])
    assert paid(model="openai/a", template=[two, one]) == (
        8,
        ["template=input", "template=think-first-input"],
    )
    assert paid(model=["openai/a", "openai/b"], template=[one, two])[0] == 16
    assert paid(model="openai/a", template=two) == (0, ["openai/a"])
    assert {row["input"][:5] for row in rows("run")} == {"Think"}
    assert paid(variants=[Variant("mine", model="openai/b", template=one)]) == (0, ["mine"])
    assert paid(model="openai/a", template=one) == (0, ["openai/a"])
    assert {row["input"][:4] for row in rows("run")} == {"What"}


def test_variants_that_swap_names_keep_their_own_answers(provider):
    server = provider(script=lambda request: request.body["messages"][0]["content"])
    for first, second in ("xy", "yx"):
        variants = [Variant("one", system=first), Variant("two", system=second)]
        Eval(sum_cases(1), model="openai/a", variants=variants, checks="number").run("run")
        assert [row["output"] for row in rows("run")] == [first, second]
    assert len(server.requests) == 2


def test_each_combination_gets_its_own_request_and_survives_resume_and_rejudge(provider, evalmill):
    broken = [True]
    server = provider(
        script=lambda request: (
            Response(400)
            if broken and "temperature" in request.body and request.body["temperature"]
            else None
        )
    )
    Path("terse.txt").write_text("Be terse.")
    options = [*flags("system", ["@terse.txt", "Be kind."]), *flags("temperature", ["0", "0.7"])]
    cases = write_cases("c.jsonl", sum_cases(2, 1))
    assert (
        evalmill(
            "run", cases, "--model", "openai/a", *options, "--check", "number", "--out", "run"
        ).returncode
        == 3
    )
    broken.clear()
    Path("terse.txt").unlink()
    assert resume("run").exit_code == rejudge("run", checks="contains").exit_code == 0
    assert names() == [
        f"system={system} temperature={t}" for system in ("be-kind", "terse") for t in ("0", "0.7")
    ]
    sent = {(request["messages"][0]["content"], request["temperature"]) for request in server.requests}
    assert sent == {(system, t) for system in ("Be terse.", "Be kind.") for t in (0, 0.7)}
    assert {tuple(json.loads(row["settings"]).values()) for row in rows("run")} == sent


def test_templates_that_use_other_fields_still_share_their_tasks(provider):
    provider()
    cases = [{"q": f"What is {a} + 1?", "hint": "Count.", "expected": a + 1} for a in range(9)]
    run = Eval(cases, model="openai/a", template=["{q}", "{q} {hint}"], sample=4, checks="number").run("run")
    assert run.query("SELECT count(*) AS n FROM results GROUP BY task_id")["n"].to_pylist() == [2] * 4


def test_agents_of_every_kind_share_a_run(provider, evalmill):
    provider()
    Path("mine.py").write_text("def right(input):\n    return '8'\n")
    cases = write_cases("c.jsonl", [{"input": "What is 1 + 7?", "expected": "8", "output": "9"}])
    with Server(lambda request: {"output": "8"}) as one, Server(lambda request: {"output": "7"}) as two:
        agents = flags("agent", ["mine:right", "recorded", one.url, two.url])
        evalmill("run", cases, *agents, "--header", "X-Team: a", "--check", "number", "--out", "run")
    outputs = {json.loads(row["settings"])["agent"]: row["output"] for row in rows("run")}
    assert outputs == {"mine:right": "8", "recorded": "9", one.url: "8", two.url: "7"}
    assert len(names()) == 4


def test_a_config_lists_variants_and_a_repeated_flag_multiplies_them(provider, evalmill):
    server = provider()
    Path("project").mkdir()
    write_cases("project/c.jsonl", sum_cases(2, 1))
    Path("project/s.txt").write_text("From a file.")
    Path("project/eval.yaml").write_text(
        "cases: c.jsonl\ncheck: number\nparams: {seed: 1}\nvariants:\n"
        "  - {name: filed, system: '@s.txt', params: {user: u}}\n  - {name: own, model: openai/own}\n"
    )
    assert (
        evalmill(
            "run", "project/eval.yaml", *flags("model", ["openai/a", "openai/b"]), "--out", "run"
        ).returncode
        == 0
    )
    assert names() == ["filed openai/a", "filed openai/b", "own"]
    sent = {
        (it["model"], it["seed"], it.get("user"), it["messages"][0]["content"][:4]) for it in server.requests
    }
    assert sent == {("a", 1, "u", "From"), ("b", 1, "u", "From"), ("own", 1, None, "What")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "openai/a", "temperature": [0, 0]}, "given twice"),
        ({"model": "openai/a", "variants": [{"name": "x"}, {"name": "x"}]}, "both called 'x'"),
        ({"variants": [{"modle": "openai/a"}]}, "Did you mean 'model'"),
        ({"model": "openai/a", "variants": [{"model": "openai/b"}]}, "no effect"),
        ({"variants": [{"model": "openai/a", "temperature": "hot"}]}, "takes a number"),
        ({"agent": ["http://u:pw@127.0.0.1:9/a", "recorded"]}, r"\$\{NAME\}"),
        ({"model": {"model": "openai/a", "api_key": "sk-1"}}, "api_key_env"),
        ({"model": {"model": "openai/a", "api_key_env": "sk-abc123"}}, "not the key"),
        ({"model": {"model": "openai/a", "api_key_env": "UNSET_ONE"}}, "UNSET_ONE, which is not set"),
        ({"model": {"model": "openai/a", "base_url": "http://u:pw@127.0.0.1:9"}}, "holds a secret"),
        ({"model": [{"name": "m", "model": "openai/a"}, {"name": "m", "model": "openai/b"}]}, "called 'm'"),
        ({"model": "openai/a", "temperature": list(range(1001))}, "up to 1,000"),
    ],
)
def test_bad_variants_are_refused_with_nothing_written(provider, options, message):
    provider()
    with pytest.raises(UsageError, match=message):
        Eval(sum_cases(1), checks="number", **options).run("run")
    assert not Path("run").exists()


@pytest.mark.parametrize(("model", "path"), [("openai/m", "/v1"), ("anthropic/claude-haiku-4-5", "")])
def test_two_servers_of_one_model_each_get_only_their_own_key(provider, monkeypatch, model, path):
    usual, keys = provider(), {}
    monkeypatch.setenv("SECOND_KEY", "sk-second-0123456789")

    def noting(name):
        def script(request):
            keys[name] = request.headers.get("x-api-key") or request.headers.get("authorization")
            return name

        return script

    with StandIn(script=noting("one")) as one, StandIn(script=noting("two")) as two:
        models = [
            {"name": "one", "model": model, "base_url": one.url + path, "price": [1e6, 0]},
            {"name": "two", "model": model, "base_url": two.url + path, "api_key_env": "SECOND_KEY"},
        ]
        Eval(sum_cases(1), models=models, checks="number").run("run")
    first, second = rows("run")
    assert [(row["variant"], row["output"], row["model"]) for row in (first, second)] == [
        ("one", "one", model),
        ("two", "two", model),
    ]
    assert first["cost_usd"] == first["input_tokens"] != second["cost_usd"]
    assert first["served_model"] == model.partition("/")[2]
    assert keys["one"] in (None, "none") and keys["two"].endswith("sk-second-0123456789")
    assert not usual.requests and "sk-second" not in Path("run/manifest.json").read_text()


def test_a_models_own_limit_holds_beside_one_without(provider):
    usual = provider(latency=0.05)
    with StandIn(latency=0.02) as small:
        models = ["openai/m", {"model": "openai/m", "base_url": f"{small.url}/v1", "concurrency": 2}]
        assert Eval(sum_cases(30), models=models, checks="number").run("run").summary["complete"]
    assert small.stats()["peak_in_flight"] == 2 < usual.stats()["peak_in_flight"]


def test_a_judges_own_parameters_are_sent_and_are_part_of_the_verdict(provider):
    server = provider()
    for effort, judged in (("low", 2), ("low", 0), ("high", 2)):
        mine = {"name": "grader", "model": "openai/judge", "params": {"reasoning_effort": effort}}
        with calls_made(server) as made:
            Eval(sum_cases(2), model="openai/a", judge_model=mine, checks="judge").run("run")
        assert made["judge"] == judged
    assert {(it["model"], it.get("reasoning_effort")) for it in server.requests} == {
        ("a", None),
        ("judge", "low"),
        ("judge", "high"),
    }


def test_a_mapping_works_wherever_a_model_is_named(provider):
    server = provider()

    def seeded(seed, model="openai/m"):
        return {"model": model, "params": {"seed": seed}}

    async def agent(input, ctx, model):
        await ctx.chat(seeded(2), input)
        return await ctx.chat(model, input)

    user, check = SimulatedUser(seeded(3), max_messages=2), judge.quality(model=seeded(4, "openai/judge"))
    assert (
        Eval(sum_cases(1), agent=agent, model=seeded(1), user=user, checks=[check]).run("run").exit_code == 0
    )
    assert {request["seed"] for request in server.requests} == {1, 2, 3, 4}


def test_a_case_cannot_define_a_model(provider):
    from evalmill.records import Expectation

    provider()
    own = Expectation("quality", {"model": {"model": "openai/j", "api_key_env": "HOME"}})
    with pytest.raises(UsageError, match="can only name its judge"):
        Eval([Task("q", expectations=(own,))], model="openai/a").run("run")
