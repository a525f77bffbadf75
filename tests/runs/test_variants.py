"""Variants as values, and models given as mappings."""

import json
from pathlib import Path

import pytest
import yaml

from evalmill import Eval, SimulatedUser, Task, UsageError, Variant, judge, rejudge, resume
from evalmill.standin import Response, StandIn
from support.agent_servers import Server
from support.driving import JUDGED, calls_made, rows, sum_cases, write_cases

TEMPLATES = ["{input}", "Think first. {input}", "Be brief. {input}"]
COLD = {"name": "cold", "model": "openai/m", "params": {"temperature": 0}}
HOT = {"name": "hot", "model": "openai/m", "params": {"temperature": 1}}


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
        (
            {"variants": [{"model": "openai/a", "temperature": "hot"}]},
            "variant's `temperature` takes a number",
        ),
        ({"model": "openai/a", "variants": {"x": {"system": "s"}}}, "takes a list"),
        ({"model": "openai/a", "variants": [{"temperature": [0, 1]}]}, "one `temperature`, not a list"),
        ({"variants": [{"model": ["openai/a", "openai/b"]}]}, "one `model`, not a list"),
        ({"model": "{name:careful,model:openai/x}"}, "Write `name: ...`"),
        ({"model": "{model: openai/x, params: {seed:1}}"}, "Write `seed: ...`"),
        ({"model": "{model=openai/x}"}, "Write `model: ...`"),
        ({"model": [COLD, HOT], "temperature": 0.5}, "--temperature would have no effect"),
        ({"model": COLD, "params": {"temperature": 0.5}}, "--param temperature would have no effect"),
        ({"model": [COLD, HOT], "temperature": [0, 0.5]}, "cold sets `temperature` to 0 .* to 0.5"),
        ({"variants": [{"model": HOT, "params": {"temperature": 0}}]}, "hot sets `temperature` to 1"),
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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  plain: {}\n  terse: {system: s}", "line 3: `variants` takes a list"),
        ("- name: a\n- name: b\n  temperature: [0, 1]", "line 6: A variant has one `temperature`"),
        ("- name: a\n- name: b\n  top_p: 7", "line 6: A variant's `top_p` takes"),
        ("- name: a\n- modle: b", "line 5: A variant has no 'modle'"),
        ("- name: a\n- {name:b}", "line 5: .* Write `name: ...`"),
        ("- name: a\n- b", "line 5: Each of `variants`"),
    ],
)
def test_a_mistake_in_a_configs_variants_is_given_its_line(text, message):
    Path("eval.yaml").write_text(f"cases: c.jsonl\nmodel: openai/a\nvariants:\n{text}\n")
    with pytest.raises(UsageError, match=f"eval.yaml, {message}"):
        Eval("eval.yaml").run("run")


@pytest.mark.parametrize("run_wide", [{"temperature": 0.5}, {"params": {"temperature": 0.5}}])
@pytest.mark.parametrize(
    "own",
    [
        {"models": [COLD, HOT, "openai/m"]},
        {"models": [json.dumps(COLD), json.dumps(HOT), "openai/m"]},
        {"model": "openai/m", "variants": [{"model": COLD}, {"model": HOT}, {}]},
        {"model": "openai/m", "variants": [{"model": "cold"}, {"model": HOT}, {}], "judge_model": COLD},
        {"model": "openai/m", "variants": [{"temperature": 0}, {"params": {"temperature": 1}}, {}]},
    ],
)
def test_a_models_or_a_variants_own_parameter_overrides_the_runs(provider, own, run_wide):
    server = provider()
    Eval(sum_cases(1), checks="number", **own, **run_wide).run("run")
    assert sorted(request["temperature"] for request in server.requests) == [0, 0.5, 1]
    assert sorted(json.loads(row["settings"])["temperature"] for row in rows("run")) == [0, 0.5, 1]
    assert resume("run").summary["complete"] and len(server.requests) == 3


def test_what_a_refusal_of_variants_advises_gives_the_rows_that_were_meant(provider):
    server = provider()
    sums = Eval(sum_cases(1), model="openai/m", checks="number")
    with pytest.raises(UsageError, match="takes a list") as refused:
        sums.run("listed", variants={"plain": {}})
    sums.run("listed", variants=yaml.safe_load(str(refused.value).partition("keys: ")[2].rstrip(".")))
    assert names("listed") == ["plain", "terse"]
    with pytest.raises(UsageError, match="the run's own `temperature`"):
        sums.run("outside", variants=[{"name": "x", "temperature": [0, 1]}])
    sums.run("outside", variants=[{"name": "x"}], temperature=[0, 1])
    assert sorted(request["temperature"] for request in server.requests[2:]) == [0, 1]
    with pytest.raises(UsageError, match="given twice") as refused:
        sums.run("twice", temperature=[1, 1])
    sums.run("twice", temperature=1, **{str(refused.value).rpartition("--")[2].rstrip("."): 2})
    assert [row["repeat"] for row in rows("twice")] == [0, 1]


def test_a_repeated_option_does_not_multiply_a_variant_that_has_it_among_its_params(provider):
    server = provider()
    variants = [{"name": "own", "params": {"temperature": 2}}, {"name": "rest"}]
    Eval(sum_cases(1), model="openai/m", checks="number", variants=variants, temperature=[0, 1]).run("run")
    assert sorted(request["temperature"] for request in server.requests) == [0, 1, 2]


def test_a_breakdown_by_a_setting_pools_the_other_settings_and_counts_each_task_once(provider, evalmill):
    provider()
    start = "You are a careful assistant who adds up numbers for a living. "
    templates = [f"{start}{ending} {{input}}" for ending in ("Go.", "Think.", "Hurry.")]
    options = {"model": ["openai/a", "openai/b"], "template": templates, "by": ["template", "model"]}
    summary = Eval(sum_cases(10), checks="number", **options).run("run").summary
    one = summary["variants"][0]
    assert 0 < one["pass_rate"] < 1
    for key, values, pooled in (("template", templates, 2), ("model", options["model"], 3)):
        assert [*summary["by"][key]] == sorted(values)
        for group in summary["by"][key].values():
            assert (len(group["variants"]), group["total"]) == (pooled, 10 * pooled)
            # Every variant gets the same tasks right, so more of them are no more evidence.
            assert group["stderr"] == pytest.approx(one["stderr"])
            assert group["interval"] == pytest.approx(one["interval"], abs=0.02)
    shown = evalmill("report", "run", "--by", "template").stdout
    assert "By template, pooled over variants" in shown and "... living. Hurry. {input}" in shown
    assert "Did you mean 'template'" in evalmill("report", "run", "--by", "templat").stderr


def test_a_cases_own_field_comes_before_a_setting_of_its_name(provider):
    provider()
    cases = [case | {"temperature": "mild"} for case in sum_cases(2)]
    keys = ["temperature", "settings.temperature"]
    summary = Eval(cases, model="openai/a", temperature=[0, 1], checks="number", by=keys).run("run").summary
    assert {key: [*groups] for key, groups in summary["by"].items()} == {keys[1]: ["0.0", "1.0"]}
    assert [*summary["variants"][0]["by"]["temperature"]] == ["mild"]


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


@pytest.mark.parametrize(
    ("repeated", "advice"),
    [
        (["--max-tokens", "1", "--max-tokens", "100"], "variants:"),
        (["--timeout=5", "--timeout", "9"], "Keep one"),
        (["--rubric", "Strict.", "--rubric", "Kind."], "Keep one"),
        (["--param", "seed=1", "--param", "seed=2"], "'seed' twice"),
        (["--field", "expected=input", "--field", "expected=id"], "'expected' twice"),
    ],
)
def test_a_repeated_flag_that_makes_no_variants_is_refused(evalmill, sums, repeated, advice):
    done = evalmill("run", sums(2), "--model", "standin/agent", *repeated, "--out", "run")
    assert (done.returncode, Path("run").exists()) == (2, False)
    assert f"{repeated[-2]} is given" in done.stderr
    assert advice in done.stderr
