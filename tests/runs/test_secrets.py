"""Secrets reach no disk and no terminal, and masking changes nothing else."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval, UsageError, rejudge, resume
from evalmill._util import redaction
from evalmill.standin import Response
from support.driving import rows, sum_cases, write_cases
from support.hints import suggested

PEM = "-----BEGIN PRIVATE KEY-----\nZq01MIIEvQIBADAN+BgkqhkiG/9w0BAQEF\nZq02AASCBKcwggSj==\n-----END PRIVATE KEY-----\n"
SECRET = {
    "OPENAI_API_KEY_2": "Zq03second0key",
    "API_KEY_PROD": "Zq04-prod-key",
    "AZURE_OPENAI_KEY1": "Zq05azure0key0123",
    "OPENAI_API_KEYS": "sk-Zq06aaaa1111,sk-Zq07bbbb2222",
    "SEARCH_KEYS": '["Zq08aaaa1111", "Zq09bbbb2222"]',
    "HF_TOKEN_READ": "Zq10aaaa1111 Zq11bbbb2222",
    "DATABASE_URL": "postgresql://app:Zq12pg%40Pass@db.invalid/app",
    "REDIS_URL": "redis://:Zq13@cache.invalid:6379",
    "MONGO": "mongodb+srv://app:Zq14a/b#c@d@db.invalid/?w=1",
    "MYSQL_DSN": "app:Zq15mysql77@tcp(db.invalid)/app",
    "JDBC": "jdbc:postgresql://db.invalid/app?user=app&password=Zq16jdbc777",
    "STORAGE": "AccountName=a;AccountKey=Zq17acct0key==;EndpointSuffix=x",
    "PG": "host=db.invalid password=Zq18libpq777 user=app",
    "OTEL_EXPORTER_OTLP_HEADERS": "a=b,x-api-key=Zq19otel7777",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "x-honeycomb-team=Zq28honey7777comb,x-dataset=orders",
    "GCP_PRIVATE_KEY": PEM,
    "SERVICE_ACCOUNT": json.dumps({"type": "service_account", "private_key": PEM.replace("Zq0", "Zq2")}),
    "AWS_SECRET_ACCESS_KEY": "/Zq23wJalrXUtnFEMI/K7MDENG+bPxRfiCY12345",
    "DB_PASSWORD": 'Zq24"\\é pa$$',
    "PGPASSWORD": "Zq25ab",
    "WORK_ACCOUNT": "ghp_Zq26aaaa1111bbbb",
    "SLACK_WEBHOOK_URL": "https://hooks.invalid/services/T0/B0/Zq27aaaa1111bbbb",
}
ORDINARY = {
    "TOKENIZERS_PARALLELISM": "false",
    "TOKENIZER": "bert-base-uncased-v2",
    "MAX_TOKENS": "4096",
    "TOKEN_BUDGET": "100000000",
    "KEYBOARD": "us",
    "PASSWORD": "test",
    "DB_PASSWORD": "postgres",
    "DATABASE_URL": "postgres://app:password@localhost/customers2024",
    "EOS_TOKEN": "<|end_of_text|>",
    "SORT_KEYS": "created_at,customer_name",
    "KEY_VAULT_NAME": "vault7prod4east",
    "AUTH_TYPE": "client_credentials",
    "AUTH_URL": "https://login.invalid/oauth2/token",
    "TOKEN_COUNTER": "gpt-4o-mini-2024-07-18",
    "GIT_AUTHOR_NAME": "Ada Lovelace-Byron",
    "SECRET_FILE": "keys/service-account.json",
    "GOOGLE_APPLICATION_CREDENTIALS": "/home/ada/k3y5.json",
}
ERRORS = [
    "401 Client Error: Unauthorized for url: https://api.invalid/search?q=x&api_key=Zq30fromfile0key",
    "HTTPSConnectionPool(host='a'): Max retries exceeded with url: /v1?key=Zq31fromfile0key (Caused by x)",
    "Client error '403 Forbidden' for url 'https://api.invalid/w?appid=Zq32fromfile0key'",
    "Error: refused, with headers {'Authorization': 'Bearer Zq33fromfile0key'}",
    'Error: sent {"authorization":"Basic Zq34ZnJvbWZpbGU6a2V5"}',
    "HTTPError: Authorization: Token Zq35fromfile0key",
    "Error code: 401 - Incorrect API key provided: sk-proj-Zq36fromfile0key.",
]


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Start as a new process does. The function returned does so again."""

    def forget():
        for name in ("_known", "_quoted", "_seen"):
            monkeypatch.setattr(redaction, name, {})

    forget()
    return forget


def leaks(*texts):
    for path in filter(Path.is_file, Path("out").rglob("*")):
        is_table = path.suffix == ".parquet"
        texts += (str(pq.read_table(path).to_pylist() if is_table else pa.input_stream(path).read()),)
    return sorted(set(re.findall(r"Zq\d\d", "".join(texts))))


def using_a_tool(request):
    if request.body["messages"][-1]["role"] == "tool":
        return f"It said: {request.prompt}"
    function = {"name": "look", "arguments": json.dumps({"number": int(request.prompt.split()[2])})}
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}


def test_variables_that_a_tool_sets_are_masked_however_they_are_spelt(provider, monkeypatch):
    provider(script=using_a_tool)
    spellings = [str, repr, json.dumps, lambda text: json.dumps(json.dumps(text)), quote]

    def look(number: int) -> str:
        for name, value in SECRET.items():
            monkeypatch.setenv(name, value)
        # A password that is too short to look for alone is found only as it was written.
        return "\n".join(
            (str if name in ("REDIS_URL", "PGPASSWORD") else spellings[number])(f"{name}={value}")
            for name, value in SECRET.items()
        )

    reports = [f"out/report.{suffix}" for suffix in ("json", "md", "xml", "csv", "html")]
    cases = [case | {"expected": "Zq" + "0"} for case in sum_cases(len(spellings))]
    run = Eval(cases, model="openai/m", tool=look, check="regex=Zq0[3]second", output=reports).run("out/run")
    assert (leaks(), run.exit_code) == ([], 0)
    assert "postgresql://app:[secret]@db.invalid/app" in rows("out/run")[0]["output"]


def test_ordinary_values_are_left_in_answers(monkeypatch):
    for name, value in ORDINARY.items():
        monkeypatch.setenv(name, value)
    answers = [
        *(value for value in ORDINARY.values() if "@" not in value),
        "Use postgres with a password, on customers2024. PASSWORD=test",
        "curl -H 'Authorization: Bearer eyJhbGciOiJIUzI1NiJ9' https://a.invalid/?key=9f8e7d6c5b4a3f2e",
        "try: get()\nexcept HTTPError: pass\nget('https://a.invalid/?key=9f8e7d6c5b4a3f2e')",
        "On HTTPError: retry https://a.invalid/?api_key=YOUR_API_KEY_1234",
    ]
    Eval(
        [{"id": f"{n:02}", "input": text} for n, text in enumerate(answers)], agent=str_agent, check="regex=."
    ).run("run")
    assert [row["output"] for row in rows("run")] == answers


def str_agent(input):
    return input


@pytest.mark.parametrize("who", ["tool", "agent"])
@pytest.mark.parametrize("is_raised", [True, False])
def test_a_key_that_only_an_error_quotes_is_masked(provider, capsys, who, is_raised):
    provider(script=using_a_tool)

    def look(number: int) -> str:
        if is_raised:
            raise RuntimeError(ERRORS[number])
        return ERRORS[number]

    options = {"model": "openai/m", "tool": look}
    options = options if who == "tool" else {"agent": lambda input: look(int(input.split()[2]))}
    Eval(sum_cases(len(ERRORS)), check="number", output="out/r.html", **options).run("out/run")
    assert leaks(*capsys.readouterr()) == []
    shown = [f"{row['output']} {row['error_message']}" for row in rows("out/run")]
    assert [text for text in shown if "[secret]" not in text] == []


@pytest.mark.parametrize("result", ["Zq40late0key000", ERRORS[0]])
def test_calls_that_held_a_late_secret_replay_in_a_process_that_lacks_it(
    provider, monkeypatch, forget, result
):
    is_down = True

    def script(request):
        is_last = request.body["messages"][-1]["role"] == "tool"
        return (
            Response(500) if is_down and is_last and "is 1 " in str(request.body) else using_a_tool(request)
        )

    def look(number: int) -> str:
        monkeypatch.setenv("LATE_API_KEY", "Zq40late0key000")
        return result

    server = provider(script=script)
    evaluation = Eval(sum_cases(2), model="openai/m", tool=look, check="regex=Zq[34]0", retries=0)
    assert evaluation.run("out/run").exit_code == 3
    is_down = False
    monkeypatch.delenv("LATE_API_KEY")
    forget()
    assert evaluation.run("out/run").exit_code == 0
    assert (len(server.requests), leaks()) == (5, [])


def test_a_dotenv_file_is_masked_unloaded_and_its_answers_can_be_judged_again(forget):
    Path(".env.local").write_text(
        'export A_API_KEY=Zq41dotenv0key # mine\nB_KEY="Zq42line0one\\nZq43line0two"\n'
    )
    Eval(sum_cases(1), agent=lambda input: Path(".env.local").read_text(), check="regex=KEY").run("out/run")
    forget()
    assert rejudge("out/run", check="regex=Zq4[1]dotenv").exit_code == resume("out/run").exit_code == 0
    assert (leaks(), "A_API_KEY" in os.environ) == ([], False)


@pytest.mark.parametrize(
    "option", [{"check": "contains=Zq45check0key"}, {"system": "Keep Zq45check0key safe."}]
)
def test_a_setting_that_was_masked_is_never_resumed_with(provider, monkeypatch, option):
    monkeypatch.setenv("MY_TOKEN", "Zq45check0key")
    replies = iter([Response(500), *["Zq45check0key"] * 2])
    server = provider(script=lambda _: next(replies))
    evaluation = Eval(sum_cases(2), **{"model": "openai/m", "check": "regex=Zq", "retries": 0} | option)
    assert evaluation.run("out/run").exit_code == 3
    with pytest.raises(UsageError, match="--reuse") as refusal:
        resume("out/run")
    if "check" in option:
        with pytest.raises(UsageError, match="--reuse"):
            rejudge("out/run")
    [[_, folder]] = suggested(str(refusal.value), "--out")
    assert (evaluation.run(folder, reuse=True).exit_code, len(server.requests), leaks()) == (0, 3, [])


def test_a_reason_that_cuts_an_answer_short_holds_no_start_of_a_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", key := "Zq46" + "x7" * 60)
    Eval(sum_cases(1), agent=lambda input: f"It is {key}", check="exact").run("out/run")
    assert leaks() == []


def test_the_command_shows_no_secret_that_an_agent_loads_and_prints(evalmill):
    Path("loud.py").write_text(
        "import os, sys\nos.environ['MY_API_KEY_2'] = key = 'Zq44' + 'loaded0key'\n"
        "def agent(input):\n    print(key)\n    print(key, file=sys.stderr)\n    raise ValueError(key)\n"
    )
    cases = write_cases("c.jsonl", sum_cases(1))
    done = evalmill("run", cases, "--agent", "loud:agent", "--check", "number", "--out", "out/run")
    assert leaks(done.stdout, done.stderr) == []
    assert done.stdout.startswith("[secret]\n")


texts = st.text('n\\"\n/=é1a ', max_size=12)


@given(texts, texts, texts)
def test_masking_keeps_json_whole_and_can_be_undone(middle, before, after):
    secret = f"n7{middle}k3y5x9"
    redaction._known = {}
    redaction.register(secret)
    value = [before + secret + after, before + secret[1:], f"Error: Authorization:{before}\nx9y8z7w6v5u4t3"]
    data = json.dumps(value, ensure_ascii=False).encode()
    assert secret not in json.loads(redaction.redact_json(data))[0]
    assert secret not in redaction.redact(value[0])
    assert redaction.reveal(redaction.conceal(data)) == data
