"""Secrets stay off disk and go only where the user sends them, and nothing is done twice unasked."""

import json
import shlex
import shutil
import threading
from base64 import b64encode
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from evalmill import Eval, UsageError, resume
from evalmill._util import redaction
from support.agent_servers import Deed, HostedCrew, Protocol, Raw, Responses
from support.driving import rows, started, wait_until, write_cases

IN_HEADER, IN_URL, PASSWORD, IN_BODY = "hdr-7c1f9e2ab4", "url-91d7e03bc2", "pwd-55e1a0c7d9", "body-2b8e6f41aa"
IN_PATH, SHORT = "3f2a9c7e1b5d4f6a8c0e2d4b", "opensesame"
SECRETS = (IN_HEADER, IN_URL, PASSWORD, IN_BODY, IN_PATH, SHORT)
CASES = [{"id": name, "input": name, "expected": "Paris"} for name in ("a", "b")]


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    """What one test has registered would hide another's leak."""
    monkeypatch.setattr(redaction, "_known", {})


def everything_in(folder):
    texts = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        if path.suffix == ".parquet":
            texts.append(str(pq.read_table(path).to_pylist()))
        else:
            texts.append(str(pa.input_stream(path).read()))  # It unpacks by the suffix.
    return "\n".join(texts)


def assert_nowhere(*texts):
    assert [secret for secret in SECRETS if any(secret in text for text in texts)] == []


@pytest.fixture
def echoing(serve):
    """An agent that refuses by quoting all it was sent, until it is mended."""
    server = serve(
        lambda request: {"output": "Paris"} if server.is_mended else Raw(str(vars(request)), server.status)
    )
    server.is_mended, server.status = False, 401
    return server


def evalview_case(name="a", **keys):
    case = {"name": name, "input": {"query": "Where?"}, "expected": {"output": {"contains": ["Paris"]}}}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(case | keys))
    return f"{name}.yaml"


@pytest.mark.parametrize("config", ["eval.yaml", ".evalview/config.yaml"])
def test_a_configs_secrets_reach_no_file_and_resume_finds_them_again(
    evalmill, echoing, config, monkeypatch, tmp_path
):
    url = f"{echoing.url.replace('://', f'://me:{PASSWORD}@')}/hook/{IN_PATH}?api_key={IN_URL}&mode=fast"
    request = {"request": {"q": "{{query}}", "api_key": IN_BODY}}
    stated = {"endpoint": url, "headers": {"X-Api-Key": IN_HEADER, "X-Door": SHORT}}
    Path(config).parent.mkdir(exist_ok=True)
    Path(config).write_text(
        yaml.safe_dump(stated | ({"adapter_options": request} if config == "eval.yaml" else request))
    )

    refused = evalmill("run", evalview_case(), "--out", "run", "--verbose")
    echoing.is_mended = True
    shutil.move("run", tmp_path / "elsewhere" / "run")
    monkeypatch.chdir("elsewhere")
    resumed = evalmill("resume", "run", "--verbose")

    assert (refused.returncode, resumed.returncode) == (3, 0)
    first, last = echoing.requests
    assert vars(first) == vars(last)
    assert (last.headers["x-api-key"], last.headers["x-door"], last.body["api_key"]) == (
        IN_HEADER,
        SHORT,
        IN_BODY,
    )
    assert last.headers["authorization"] == f"Basic {b64encode(f'me:{PASSWORD}'.encode()).decode()}"
    assert '"q":"Where?"' in resumed.stderr and '{"output": "Paris"}' in resumed.stderr
    shown = (refused.stdout, refused.stderr, resumed.stderr, everything_in("run"))
    assert_nowhere(*shown)
    assert not any(last.headers["authorization"].split()[1] in text for text in shown)


def test_resume_says_what_to_give_again(evalmill, echoing):
    echoing.status = 400
    flags = ["--agent", f"{echoing.url}/a?token={IN_URL}", "--header", f"Authorization: Bearer {IN_HEADER}=="]
    evalmill("run", write_cases("cases.jsonl", CASES), *flags, "--check", "contains", "--out", "run")
    echoing.is_mended = True
    assert_nowhere(everything_in("run"))

    asked = evalmill("resume", "run")
    [line] = [line for line in asked.stderr.splitlines() if line.strip().startswith("evalmill resume")]
    line = line.replace("token=[secret]", "token=rotated-1").replace("[secret]", "Bearer rotated-2")

    assert (asked.returncode, evalmill(*shlex.split(line)[1:]).returncode) == (2, 0)
    assert (echoing.requests[-1].query, echoing.requests[-1].headers["authorization"]) == (
        "token=rotated-1",
        "Bearer rotated-2",
    )


def test_references_are_stored_unexpanded(echoing, monkeypatch):
    monkeypatch.setenv("DOOR", IN_HEADER)
    monkeypatch.setenv("HOME_URL", f"{echoing.url}/a?key={IN_URL}")
    Eval(CASES, agent="${HOME_URL}", headers={"X-Door": "${DOOR}"}, checks="contains").run("run")
    echoing.is_mended = True
    monkeypatch.delenv("DOOR")
    with pytest.raises(UsageError, match="DOOR is not set"):
        resume("run")
    monkeypatch.setenv("DOOR", "another")

    assert resume("run").exit_code == 0

    assert echoing.requests[-1].headers["x-door"] == "another"
    assert "${DOOR}" in Path("run/manifest.json").read_text()
    assert_nowhere(everything_in("run"))


def test_resume_keeps_to_its_own_server(echoing, serve):
    other = serve(lambda request: {"output": "Paris"})
    config = {"agent": echoing.url, "headers": {"X-Key": IN_HEADER}, "check": "contains"}
    Path("eval.yaml").write_text(yaml.safe_dump(config))
    Eval(["eval.yaml", write_cases("cases.jsonl", CASES)]).run("run")
    Path("eval.yaml").write_text(
        yaml.safe_dump(config | {"agent": other.url, "headers": {"X-Key": "the-others"}})
    )

    with pytest.raises(UsageError, match="--header 'x-key: "):
        resume("run")
    with pytest.raises(UsageError, match="only to be given its secrets"):
        resume("run", endpoint=other.url, headers={"X-Key": IN_HEADER})

    assert other.requests == []


def test_each_case_keeps_its_own_secret(echoing):
    echoing.status, keys = 400, {"a": IN_HEADER, "b": SHORT}
    files = [
        evalview_case(name, endpoint=f"{echoing.url}/?token={IN_URL}", headers={"X-User": key})
        for name, key in keys.items()
    ]
    Eval(files).run("run")
    echoing.is_mended = True
    Path("a.yaml").rename("a.gone")
    with pytest.raises(UsageError, match="Give the cases again"):
        resume("run")
    Path("a.gone").rename("a.yaml")

    assert resume("run").exit_code == 0

    assert sorted(request.headers["x-user"] for request in echoing.requests) == sorted([*keys.values()] * 2)
    assert_nowhere(everything_in("run"))


def test_a_cases_secret_is_not_stored_when_a_model_is_tested_instead(provider):
    server = provider()
    Eval(evalview_case(endpoint=server.url, headers={"X-User": SHORT}), model="openai/m").run("run")

    assert len(rows("run")) == 1
    assert_nowhere(everything_in("run"))


def test_a_new_key_reuses_answers_and_a_new_address_does_not(serve):
    server = serve(lambda request: {"output": "Paris"})

    def calls(url):
        before = len(server.requests)
        Eval(CASES, agent=server.url + url, checks="contains", version="1").run("run")
        return len(server.requests) - before

    urls = [
        f"/{IN_PATH}?key=1",
        f"/{IN_PATH}?key=2",
        f"/{IN_PATH}?key=2&model=b",
        f"/{IN_PATH[::-1]}?key=2&model=b",
    ]
    assert [*map(calls, urls)] == [2, 0, 2, 2]


def test_what_the_user_configured_does_not_follow_a_case_elsewhere(serve, monkeypatch):
    monkeypatch.setenv("BODY_KEY", IN_BODY)
    monkeypatch.setenv("OPENAI_API_KEY", IN_URL)
    home, other, fake_openai = (
        serve(Protocol(lambda said: Deed("Paris"))),
        serve(lambda request: {"output": "Paris"}),
        serve(Responses(lambda said: Deed("Paris"))),
    )
    files = [
        evalview_case("home", endpoint=f"{home.url}/agent"),
        evalview_case(
            "away", endpoint=other.url, input={"query": "${BODY_KEY}", "context": {"k": "${BODY_KEY}"}}
        ),
        evalview_case(
            "template", endpoint=other.url, adapter_config={"request": {"q": "{{query}} ${BODY_KEY}"}}
        ),
        evalview_case(
            "openai",
            endpoint=f"{fake_openai.url}/v1",
            adapter="openai-responses",
            adapter_config={"model": "m"},
        ),
    ]
    request = {"query": "{{query}}", "context": {}, "key": "${BODY_KEY}"}

    run = Eval(files, agent=home.url, headers={"X-Key": IN_HEADER}, adapter_options={"request": request}).run(
        "run"
    )

    assert run.exit_code == 0
    assert [(each.headers["x-key"], each.body["key"]) for each in home.requests] == [(IN_HEADER, IN_BODY)]
    assert (len(other.requests), len(fake_openai.requests)) == (2, 1)
    assert_nowhere(str(other.requests), str(fake_openai.requests))


@pytest.mark.parametrize(
    "keys",
    [
        {"endpoint": "OTHER", "headers": {"X-Key": "${DOOR}"}},
        {"endpoint": "OTHER/${DOOR}"},
        {"endpoint": "OTHER?d=${DOOR}"},
        {"endpoint": "HOME@HOST/${DOOR}"},
        {"endpoint": "${DOOR}"},
        {"headers": {"Host": "elsewhere"}},
        {"endpoint": "OTHER", "adapter": "support.agent_servers:EvalViewAdapter"},
    ],
)
def test_a_case_cannot_send_the_environment_elsewhere_or_run_code(serve, monkeypatch, keys):
    monkeypatch.setenv("DOOR", SHORT)
    home, other = serve(lambda request: {"output": "Paris"}), serve(lambda request: {"output": "Paris"})
    text = (
        json.dumps(keys).replace("OTHER", other.url).replace("HOME", home.url).replace("HOST", other.url[7:])
    )

    with pytest.raises(UsageError, match=r"--allow-origin|A case cannot") as refusal:
        Eval(evalview_case(**json.loads(text)), agent=home.url).run("run")

    assert (home.requests, other.requests, Path("run").exists()) == ([], [], False)
    assert_nowhere(str(refusal.value))


def test_a_case_cannot_point_an_adapter_of_ones_own_elsewhere(serve):
    home, other = serve(lambda request: {}), serve(lambda request: {})
    options = {"agent": home.url, "adapter": "support.agent_servers:EvalViewAdapter"}

    for keys in ({"endpoint": other.url}, {"adapter_config": {"base_url": other.url}}):
        with pytest.raises(UsageError, match=r"--allow-origin|A case cannot"):
            Eval(evalview_case(**keys), **options).run("run")


def test_a_case_may_use_the_environment_at_a_server_that_the_user_names(serve, monkeypatch):
    monkeypatch.setenv("DOOR", SHORT)
    server = serve(lambda request: {"output": "Paris"})

    Eval(evalview_case(endpoint=server.url, headers={"X-Key": "${DOOR}"}), allow_origin=server.url).run("run")

    assert [request.headers["x-key"] for request in server.requests] == [SHORT]


def test_a_configs_headers_do_not_follow_another_url_on_the_command_line(serve):
    home, other = serve(lambda request: {}), serve(lambda request: {"output": "Paris"})
    Path("eval.yaml").write_text(yaml.safe_dump({"agent": home.url, "headers": {"X-Key": IN_HEADER}}))

    assert Eval(["eval.yaml", evalview_case()], agent=other.url).run("run").exit_code == 0
    assert_nowhere(str(other.requests))


@pytest.mark.parametrize("adapter", ["http", "streaming"])
def test_only_a_redirect_that_adds_a_slash_is_followed(serve, adapter):
    other = serve(lambda request: {"output": "Paris"})

    def redirect(request):
        moved = Raw("", 307, {"location": "/a/" if request.body["query"] == "a" else f"{other.url}/a"})
        return moved if request.path == "/a" else {"output": "Paris"}

    Eval(CASES, agent=f"{serve(redirect).url}/a", adapter=adapter, checks="contains").run("run")

    assert ([row["status"] for row in rows("run")], other.requests) == (["passed", "error"], [])
    assert other.url in rows("run")[1]["error_message"]


def test_private_addresses_can_be_forbidden(serve):
    server = serve(lambda request: {"output": "Paris"})
    case = evalview_case(endpoint=server.url, adapter_config={"allow_private_urls": True})

    with pytest.raises(UsageError, match="private address"):
        Eval(case, adapter_options={"allow_private_urls": False}).run("run")


@pytest.mark.parametrize(("resend", "status", "sent"), [(False, "error", 1), (True, "passed", 2)])
def test_a_lost_reply_is_asked_for_again_only_with_permission(serve, resend, status, sent):
    replies = [{"output": "Paris"}, Raw('{"outp', cut=True)]
    server = serve(lambda request: replies.pop())

    Eval(CASES[:1], agent=server.url, checks="contains", resend=resend).run("run")

    assert ([row["status"] for row in rows("run")], len(server.requests)) == ([status], sent)


def test_a_kill_loses_neither_a_kickoff_nor_a_finished_turn(evalmill, serve):
    crew, is_held, polled = HostedCrew(lambda said: Deed(" > ".join(said))), [True], threading.Event()

    def script(request):
        if request.method == "GET" and len(crew.heard) == 2 and is_held:
            polled.set()
            return {"state": "STARTED"}
        return crew(request)

    cases = write_cases("cases.jsonl", [{"turns": ["One", "Two"], "expected": "One > Two"}])
    flags = [
        "--agent",
        f"{serve(script).url}/kickoff",
        "--adapter",
        "crewai",
        "--check",
        "exact",
        "--out",
        "run",
    ]
    with started("run", cases, *flags):
        wait_until(polled.is_set)
    is_held.clear()

    assert (evalmill("resume", "run").returncode, crew.heard) == (0, ["One", "Two"])


def test_a_reported_cost_is_held_to_the_budget(serve):
    server = serve(lambda request: {"output": "Paris", "cost": 0.1})
    cases = [{"input": f"case {number}", "expected": "Paris"} for number in range(30)]

    stopped = Eval(cases, agent=server.url, checks="contains", max_cost=1).run("run")
    assert (stopped.exit_code, len(server.requests)) == (3, 10)

    assert (resume("run", max_cost=1.55).exit_code, len(server.requests)) == (3, 15)


def test_a_slow_request_is_never_taken_for_one_that_did_not_connect(serve):
    release = threading.Event()
    server = serve(lambda request: release.wait(30))
    cases = [{"input": f"case {number}", "expected": "Paris"} for number in range(40)]
    try:
        Eval(cases, agent=server.url, checks="contains", timeout=1).run("run")
    finally:
        release.set()

    queries = [request.body["query"] for request in server.requests]
    assert len(queries) == len(set(queries)) > 0
