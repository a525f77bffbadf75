"""What providers do otherwise than OpenAI's chat form says, through whole runs."""

import re
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill import Eval, SimulatedTool
from evalmill.errors import TaskError, UsageError
from evalmill.models.faults import Throttled, sort_status
from evalmill.standin import Response
from evalmill.standin.exchange import KEY, error
from support.driving import rows, sum_cases
from support.hints import suggested
from support.providers import at_home

LUNA = "openai/gpt-6-luna"


def run(count=3, **options):
    cases = sum_cases(count + 1, 1) if isinstance(count, int) else count
    return Eval(cases, **{"model": "openai/agent", "checks": "number"} | options).run("run")


def outcomes():
    return Counter((row["status"], row["error_kind"]) for row in rows("run"))


def completion(text, reason="stop", tokens=9, **fields):
    usage = {"prompt_tokens": tokens, "completion_tokens": 3, "total_tokens": tokens + 3}
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return Response(body={"choices": [choice | fields.pop("choice", {})], "usage": usage, **fields})


@pytest.fixture
def serve(provider, monkeypatch):
    def start(script=None, **options):
        server = provider(script=script, **options)
        for prefix, path in {"DEEPSEEK": "/v1", "GROQ": "/v1", "OLLAMA": "/v1", "GEMINI": "/v1beta"}.items():
            monkeypatch.setenv(f"{prefix}_API_BASE", server.url + path)
            monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
        return server

    return start


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"model": LUNA, "temperature": 0}, "temperature=0"),
        ({"model": LUNA, "top_p": 0.5}, "top_p"),
        ({"model": LUNA, "top_k": 5}, "top_k"),
        ({"model": LUNA, "params": {"logprobs": True}}, "logprobs"),
        ({"model": "openai/gpt-5.4", "temperature": 0, "params": {"reasoning_effort": "low"}}, "temperature"),
        ({"model": "openai/gpt-6.2-sol", "params": {"reasoning_effort": "none"}}, "reasoning_effort"),
        ({"judge_model": LUNA, "judge_temperature": 0}, "judge.*temperature"),
        ({"judge_model": "anthropic/claude-opus-5-5", "judge_temperature": 0}, "judge.*temperature"),
        ({"judge_model": "deepseek/deepseek-flash", "judge_format": "schema"}, "judge.*json_schema"),
        ({"user": {"model": LUNA, "params": {"temperature": 0}}}, "simulated user.*temperature"),
        ({"tools": [SimulatedTool(LUNA, "t", "A tool.", params={"top_p": 0})]}, "simulated tool.*top_p"),
    ],
)
def test_a_parameter_known_to_be_refused_stops_the_run_unpaid(options, told, serve):
    server = serve()
    with pytest.raises(UsageError, match=told):
        run(checks="judge", **options)
    assert not server.requests


@pytest.mark.parametrize(
    "options",
    [
        {"model": "openai/gpt-5.4", "temperature": 0},
        {"model": LUNA, "temperature": 1},
        {"model": LUNA, "temperature": 0, "params": {"reasoning_effort": "none"}},
        {"model": "openai/gpt-3.5-turbo", "top_k": 5},
        {"model": "openai/gpt-oss-120b", "temperature": 0, "top_k": 5},
    ],
)
def test_parameters_that_work_are_let_through(options, serve):
    serve()
    assert run(**options).exit_code == 0


@pytest.mark.parametrize(
    ("role", "flag"), [("model", "--temperature"), ("judge-model", "--judge-temperature")]
)
def test_the_advice_to_turn_reasoning_off_works(role, flag, provider, evalmill, sums):
    server = provider(strict="openai")

    def command(model):
        models = {"model": "openai/gpt-5.4", "judge-model": "openai/gpt-5.4", role: model}
        named = [word for option, name in models.items() for word in (f"--{option}", name)]
        return evalmill("run", sums(2), *named, flag, 0, "--check", "judge", "--out", "run")

    refused = command(LUNA)
    assert (refused.returncode, server.requests) == (2, [])
    assert command(re.search("'(.*)'", " ".join(refused.stderr.split()))[1]).returncode == 0


@pytest.mark.parametrize(
    "said",
    [
        "Unsupported value: 'temperature' does not support 0.5 with this model.",
        "`temperature` is deprecated for this model.",
        "temperature: Extra inputs are not permitted",
    ],
)
@pytest.mark.parametrize("option", ["temperature", "judge_temperature"])
def test_a_refusal_that_every_call_would_meet_stops_the_run(option, said, serve):
    server = serve(lambda request: error(400, "invalid", said) if "temperature" in request.body else None)
    stopped = run(900, checks="judge", concurrency=4, **{option: 0.5}).summary["stopped"]
    assert "Leave temperature out" in stopped["message"]
    assert len(server.requests) < 200 and not outcomes()["error", "bad_request"]
    assert run(5, checks="judge").exit_code == 0


@pytest.mark.parametrize(
    "said", ["Invalid image.", "max_tokens must be at least 1, got -5.", "prompt + max_tokens must be <= 9"]
)
def test_a_refusal_of_one_prompt_does_not(said, serve):
    serve(lambda request: error(400, "invalid", said) if "1 + 7" in request.prompt else None)
    run(max_tokens=9, temperature=0, concurrency=1)
    assert outcomes() == {("passed", None): 2, ("error", "bad_request"): 1}


@pytest.mark.parametrize("judge", ["openai/gpt-6.1-terra", "anthropic/claude-haiku-5-5"])
def test_a_judges_wrong_key_is_found_before_any_answer(judge, provider, monkeypatch):
    judges = provider(strict=judge.partition("/")[0])
    base_url = judges.url + "/v1" * judge.startswith("openai")
    agents = provider()
    monkeypatch.setenv("JUDGE_KEY", "sk-wrong-0123456789")
    options = {"judge_model": {"model": judge, "base_url": base_url, "api_key_env": "JUDGE_KEY"}}
    with pytest.raises(UsageError, match=r"judge cannot be used.*JUDGE_KEY"):
        run(checks="judge", **options)
    assert not agents.requests and not Path("run").exists()
    monkeypatch.setenv("JUDGE_KEY", KEY)
    assert run(checks="judge", **options).exit_code == 0
    assert judges.stats()["ok"] == agents.stats()["ok"] == 3


def test_a_judge_that_does_not_exist_is_found_before_any_answer(provider, monkeypatch):
    at_home(server := provider(strict="openai"), monkeypatch)
    with pytest.raises(UsageError, match=r"gpt-6-lunna was not found"):
        run(model=LUNA, checks="judge", judge_model="openai/gpt-6-lunna")
    assert not server.stats().get("ok")


@pytest.mark.parametrize(
    ("refusal", "calls"),
    [
        (error(403, "forbidden", "Missing scopes: api.model.read"), 4),
        (error(404, "not_found_error", "No route /v1/models/judge"), 3),
        (Response(404, "Not found"), 3),
        (Response(drop=True), 3),
    ],
)
def test_a_lookup_alone_refuses_no_judge(refusal, calls, provider, monkeypatch):
    judges = provider()
    handle = judges.provider._route
    monkeypatch.setattr(
        judges.provider, "_route", lambda asked, send: handle(asked, send) if asked.body else send(refusal)
    )
    provider()
    judge = {"model": "openai/judge", "base_url": f"{judges.url}/v1"}
    assert run(checks="judge", judge_model=judge).exit_code == 0
    assert len(judges.requests) == calls


def test_a_large_run_tries_its_judges_parameters_first(serve, monkeypatch):
    refusal = error(400, "invalid", "Unknown parameter: 'temperature'.")
    at_home(server := serve(lambda request: refusal if "temperature" in request.body else None), monkeypatch)
    with pytest.raises(UsageError, match="Leave temperature out"):
        run(1000, checks="judge", judge_model="openai/gpt-5.4", judge_temperature=0)
    assert len(server.requests) == 1
    done = run(1000, checks="judge", judge_model="openai/gpt-5.4", judge_max_tokens=99)
    assert done.summary["spend"]["roles"]["judge"]["calls"] == 1001


@pytest.mark.parametrize(
    ("judge", "said", "most"),
    [
        ("deepseek/deepseek-flash", "This response_format type is unavailable now", 0),
        ("openai/gpt-5.4", "'response_format' of type 'json_schema' is not supported", 1),
        ("groq/openai/gpt-oss-20b", "This model does not support response format `json_schema`", 1),
        ("openai/gpt-5.4", "Bad request.", 40),
    ],
)
def test_a_judge_that_refuses_a_schema_is_asked_for_text(judge, said, most, serve):
    server = serve(lambda request: error(400, "invalid", said) if "response_format" in request.body else None)
    summary = run(80, checks="judge", judge_model=judge, concurrency=8).summary
    assert summary["complete"] and summary["spend"]["calls"] == 160
    assert sum("response_format" in request for request in server.requests) <= most


def gemini_quota(quota, wait):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": wait}]
    said = "You exceeded your current quota, please check your plan and billing details."
    return Response(429, {"error": {"code": 429, "message": said, "details": details}})


IN_FLIGHT = {"code": 402, "message": "Add credits.", "metadata": {"reason": "in_flight_budget_exhausted"}}


@pytest.mark.parametrize(
    ("model", "refusal", "wait"),
    [
        ("openai/m", Response(402, {"error": IN_FLIGHT}, {"retry-after": "0.2"}), 0.2),
        ("openai/m", Response(200, {"error": IN_FLIGHT}), 0),
        ("groq/m", error(498, "capacity_exceeded", "Flex tier capacity exceeded."), 0),
        ("gemini/m", gemini_quota("GenerateRequestsPerMinutePerProjectPerModel", "1.5s"), 1.5),
    ],
)
def test_a_refusal_for_now_is_waited_out(model, refusal, wait, serve):
    times = []
    serve(lambda _: times.append(time.monotonic()) or (refusal if len(times) == 1 else None))
    summary = run(1, model=model).summary
    assert summary["complete"] and not summary["spend"]["lost_requests"]
    assert times[1] - times[0] >= 0.95 * wait


@pytest.mark.parametrize(
    ("model", "refusal", "kind"),
    [
        ("gemini/m", gemini_quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier", "3s"), "daily_quota"),
        ("openai/m", error(429, "429", "Rate limit exceeded: free-models-per-day"), "daily_quota"),
        ("openai/m", error(402, "402", "Insufficient credits."), "no_credit"),
    ],
)
def test_a_quota_that_is_used_up_stops_the_run_until_it_is_back(model, refusal, kind, serve):
    replies = [None, refusal]
    server = serve(lambda _: replies.pop(0) if replies else None)
    assert run(model=model, concurrency=1).summary["stopped"]["kind"] == kind
    assert run(model=model).exit_code == 0 and len(server.requests) == 4


GROQS = {"code": "tool_use_failed", "message": "Failed.", "failed_generation": "<f>credit balance</f>"}
BROKEN_CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{a: "}}


def add(a: int) -> int:
    """Add 7."""
    return a + 7


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("groq/m", Response(400, {"error": GROQS})),
        ("openai/m", Response(400, {"error": GROQS})),
        ("openai/m", Response(200, {"error": GROQS})),
        ("gemini/m", {"tool_calls": [BROKEN_CALL]}),
        ("openai/m", completion("", "error", choice={"native_finish_reason": "MALFORMED_FUNCTION_CALL"})),
        ("openai/m", completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL")),
        ("ollama/m", error(500, "api_error", "error parsing tool call: raw='{a: '")),
    ],
)
def test_a_malformed_tool_call_is_the_models_failure(model, reply, serve):
    server = serve(lambda _: reply)
    assert run(model=model, tools=[add]).summary["complete"]
    assert outcomes() == {("failed", "malformed_tool_call"): 3} and len(server.requests) == 3


@pytest.fixture
def bedrock(serve, monkeypatch):
    caps = []

    def script(request):
        caps.append(cap := request.body.get("inferenceConfig", {}).get("maxTokens", 4096))
        usage = {"inputTokens": 9, "outputTokens": min(cap, 5000), "totalTokens": 9 + min(cap, 5000)}
        message = {"role": "assistant", "content": [{"text": "8" if cap > 5000 else "Well"}]}
        reason = "end_turn" if cap > 5000 else "max_tokens"
        return Response(body={"output": {"message": message}, "stopReason": reason, "usage": usage})

    monkeypatch.setenv("BEDROCK_API_BASE", serve(script).url)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    monkeypatch.setenv("AWS_REGION_NAME", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return caps


@pytest.mark.parametrize("route", ["", "converse/"])
@pytest.mark.parametrize("options", [{}, {"max_cost": 0.01}, {"tpm": 20_000}])
def test_bedrock_is_told_the_models_own_limit(route, options, bedrock):
    run(1, model=f"bedrock/{route}us.anthropic.claude-haiku-5-5", **options)
    assert outcomes() == {("passed", None): 1}


def test_bedrocks_own_cut_is_not_scored_and_the_advice_mends_it(bedrock):
    model = "bedrock/converse/unlisted"
    run(1, model=model)
    assert outcomes() == {("error", "default_cap"): 1}
    [[_, cap]] = suggested(rows("run")[0]["error_message"], "--max-tokens")
    assert run(1, model=model, max_tokens=int(cap)).exit_code == 0
    run(1, model=model, max_tokens=4096)
    assert outcomes() == {("failed", "truncated"): 1}


PROSE = "The quick brown fox jumps over the lazy dog. "


def asked(text, earlier=()):
    turns = [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate([*earlier, text])]
    return [{"input": turns, "expected": "8"}]


@pytest.mark.parametrize(
    ("case", "counted", "is_cut"),
    [
        (asked(PROSE * 2000), 4096, True),
        (asked(PROSE * 440), 4096, True),
        (asked(PROSE * 500), 2050, True),
        (asked(PROSE * 2000), 3000, True),
        (asked("x" * 40_000), 2047, True),
        (asked("今天的天气很好" * 1500), 4096, True),
        (asked(PROSE, [PROSE * 400, PROSE * 300]), 3020, True),
        (asked(PROSE * 400), 4010, False),
        (asked(PROSE * 400), 4096, False),
        (asked(PROSE * 400), 14, False),
        (asked("-" * 65_000 + " " * 65_000), 2048, False),
        (asked("responsibilities " * 3000), 3010, False),
    ],
)
@pytest.mark.parametrize("model", ["ollama/m", "openai/m"])
def test_ollamas_count_shows_a_cut_prompt(model, case, counted, is_cut, serve):
    reply = completion("8", tokens=counted, system_fingerprint="fp_ollama")
    serve(lambda request: reply if request.body else None)
    run(case, model=model)
    assert outcomes() == {("error", "too_long") if is_cut else ("passed", None): 1}


@pytest.mark.parametrize(
    ("earlier", "counted", "native", "status"),
    [
        ([PROSE * 450, "Yes."], 30, Response(400, {"error": "longer than the context length"}), "error"),
        (["-" * 9000, "Yes."], 170, Response(200, {"done": True}), "passed"),
        ([PROSE * 9, "Yes."], 120, None, "passed"),
    ],
)
def test_ollama_is_asked_when_it_may_have_dropped_a_message(earlier, counted, native, status, serve):
    replies = {
        "/api/ps": Response(body={"models": [{"name": "m:latest", "context_length": 4096}]}),
        "/api/chat": native,
        "/v1/chat/completions": completion("8", tokens=counted),
    }
    server = serve(lambda request: replies[request.path])
    run(asked("And?", earlier), model="ollama/m")
    assert rows("run")[0]["status"] == status
    assert [request["truncate"] for request in server.requests[1:]] == ([False] if native else [])


def test_the_context_that_ollamas_error_suggests_is_enough(provider):
    case = asked(PROSE * 1000 + "What is 1 + 7?")
    provider(strict="ollama")
    run(case, model="ollama/m")
    enough = re.search(r"OLLAMA_CONTEXT_LENGTH=(\d+)", rows("run")[0]["error_message"])[1]
    provider(strict="ollama", context=int(enough))
    assert run(case, model="ollama/m").exit_code == 0


@given(st.integers(300, 599), st.text(max_size=30), st.sampled_from(["retryDelay", "quotaId", "code"]))
def test_any_error_body_is_sorted(status, text, key):
    fault = sort_status(status, f'{{"{key}": "{text}s"}}')
    assert isinstance(fault, TaskError)
    assert not isinstance(fault, Throttled) or fault.wait is None or 0 <= fault.wait < 1e10
