"""Replies that are no answer, and requests that a proxy gave up on, by every route to a model."""

from collections import Counter

import pytest

from evalmill import Eval
from evalmill.standin import Response
from evalmill.standin.exchange import error
from support.driving import rows, sum_cases

DIRECT, ON_OUR_POOL, ON_LITELLMS_POOL, ANTHROPIC = "openai/m", "deepseek/m", "deepinfra/m", "anthropic/m"
NO_TOKENS = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
TOKENS = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}


def chat(content, reason="stop", choice=None, **fields):
    message = {"role": "assistant", "content": content}
    choices = [{"index": 0, "message": message, "finish_reason": reason, **(choice or {})}]
    return Response(body={"id": "c", "created": 1, "model": "m", "choices": choices, **fields})


def claude(text, reason, tokens, **fields):
    content = [{"type": "text", "text": text}] if text else []
    usage = {"input_tokens": tokens, "output_tokens": tokens}
    body = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": content}
    return Response(body=body | {"stop_reason": reason, "usage": usage, **fields})


IN_OPENAIS_FORM = [
    chat("", None, usage=NO_TOKENS),
    chat(None, None),
    chat(""),
    chat("\n\n", usage=NO_TOKENS),
    chat("", "length"),
    chat(None, "tool_calls", usage=NO_TOKENS),
    chat("", usage={"prompt_tokens": 9, "completion_tokens": 0, "total_tokens": 9}),
    Response(body={"choices": [{"message": {}}]}),
    chat("", error={"code": 502, "message": "upstream error"}),
    chat("The ans", usage=TOKENS, error={"message": "upstream error"}),
    chat("The ans", usage=TOKENS, error="upstream error"),
    chat("The ans", usage=TOKENS, choice={"error": {"message": "upstream error"}}),
    chat("The ans", usage=TOKENS, choice={"native_finish_reason": "error"}),
    *(
        chat("The ans", why, usage=TOKENS)
        for why in ("timeout", "error", "TIMED_OUT", "cancelled", "aborted")
    ),
]
IN_ANTHROPICS_FORM = [
    claude("", None, 0),
    claude("", "end_turn", 0),
    claude("The ans", "timeout", 3),
    claude("The ans", "end_turn", 3, error={"type": "api_error", "message": "upstream error"}),
]
PAGES = [
    Response(status, f"<html><h1>{words}</h1></html>")
    for status, words in [
        (200, "Wait"),
        (400, "Bad Request"),
        (403, "Flagged"),
        (404, "No site"),
        (405, "No"),
    ]
] + [Response(404, "404 page not found")]


@pytest.fixture
def serve(provider, monkeypatch):
    def start(faults, times=1):
        """Case n gets fault n so many times, and then its right answer. Returns the requests by case."""
        sent = Counter()

        def script(request):
            sent[case := int(request.prompt.split()[2])] += 1
            return faults[case] if sent[case] <= times else str(case + 7)

        server = provider(script=script)
        for prefix in ("DEEPSEEK", "DEEPINFRA"):
            monkeypatch.setenv(f"{prefix}_API_BASE", f"{server.url}/v1")
            monkeypatch.setenv(f"{prefix}_API_KEY", "sk-other-0123456789")
        return sent

    return start


def run(model, count, **options):
    return Eval(sum_cases(count), model=model, check="number", quiet=True, **options).run("run")


@pytest.mark.parametrize(
    ("model", "batch", "faults"),
    [
        (DIRECT, False, IN_OPENAIS_FORM),
        (DIRECT, False, PAGES),
        (DIRECT, True, IN_OPENAIS_FORM),
        (ON_OUR_POOL, False, IN_OPENAIS_FORM),
        (ON_LITELLMS_POOL, False, IN_OPENAIS_FORM),
        (ON_LITELLMS_POOL, False, PAGES),
        (ANTHROPIC, False, IN_ANTHROPICS_FORM + PAGES),
        (ANTHROPIC, True, IN_ANTHROPICS_FORM),
    ],
)
def test_what_is_no_answer_is_asked_again(serve, model, batch, faults):
    sent = serve(faults)
    finished = run(model, len(faults), batch=batch, price={model: [1, 1]})
    assert [row["task_id"] for row in rows("run") if row["status"] != "passed"] == []
    assert sent == dict.fromkeys(range(len(faults)), 2)
    assert faults is PAGES or finished.summary["spend"]["cost_usd"] is None


def test_what_is_never_answered_is_an_error_that_resume_mends(serve):
    serve(IN_OPENAIS_FORM[:8], times=2)
    assert run(DIRECT, 8, retries=1).exit_code == 3
    assert {row["status"] for row in rows("run")} == {"error"}
    assert run(DIRECT, 8, retries=1).exit_code == 0


@pytest.mark.parametrize("model", [DIRECT, ON_OUR_POOL])
def test_a_model_that_ran_and_said_nothing_has_failed(serve, model):
    thought = {"message": {"role": "assistant", "content": "", "reasoning_content": "Hm."}}
    silences = [
        chat("", usage=TOKENS),
        chat(None, "length", usage=TOKENS),
        chat("", "length", choice=thought),
        chat("", "content_filter"),
        chat("No idea.", error=None, choice={"stop_reason": "error"}),
    ]
    sent = serve(silences)
    run(model, len(silences))
    assert ([row["status"] for row in rows("run")], sent.total()) == (["failed"] * 5, 5)


def test_a_page_at_an_address_that_never_answers_stops_the_run(serve):
    sent = serve([Response(404, "<html>Not Found</html>")], times=99)
    stopped = run(DIRECT, 1).summary["stopped"]
    assert (stopped["kind"], sent.total(), rows("run")) == ("unknown_model", 3, [])


TIMEOUTS = [
    Response(504, "<html>504 Gateway Time-out</html>"),
    Response(524, "<html>A timeout occurred</html>"),
    Response(504, {"message": "Endpoint request timed out"}, {"x-should-retry": "false"}),
    error(408, "timeout", "Your request timed out."),
    error(500, "timeout", "Upstream timed out"),
    Response(200, {"error": {"code": 524, "message": "Provider returned error"}}),
]


@pytest.mark.parametrize("model", [DIRECT, ANTHROPIC, ON_LITELLMS_POOL])
def test_a_proxys_timeout_is_sent_three_times_and_may_be_billed(serve, model):
    faults = TIMEOUTS if model == DIRECT else TIMEOUTS[:-1]
    sent = serve(faults, times=99)
    spend = run(model, len(faults), price={model: [0, 10]}, max_tokens=1000, max_cost=5).summary["spend"]
    assert sent == dict.fromkeys(range(len(faults)), 3)
    assert (spend["lost_requests"], spend["cost_usd"]) == (sent.total(), None)
    assert spend["assumed_usd"] == pytest.approx(sent.total() / 100)


def test_a_timeout_in_a_batch_is_sent_three_times_and_may_be_billed(serve):
    sent = serve([error(504, "timeout", "No reply."), None], times=99)
    spend = run(DIRECT, 2, price={DIRECT: [0, 10]}, batch=True).summary["spend"]
    assert (sent[0], spend["cost_usd"]) == (3, None)


def test_the_cap_holds_while_a_proxy_gives_up_on_an_origin_that_works_on(serve):
    sent = serve(TIMEOUTS * 2, times=99)
    finished = run(DIRECT, 12, price={DIRECT: [0, 10]}, max_tokens=1000, max_cost=0.08)
    assert (sent.total(), finished.summary["stopped"]["kind"]) == (8, "budget")


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        (Response(502, "<html>Bad Gateway</html>"), 3),
        (Response(520, "<html>Unknown error</html>"), 3),
        (Response(522, "<html>Connection timed out</html>"), 0),
        (Response(408, "<html>Request Timeout</html>"), 0),
        (error(502, "server_error", "Oops"), 0),
        (error(503, "overloaded", "Busy"), 0),
    ],
)
def test_a_proxys_broken_connection_may_be_billed_and_a_stated_error_is_not(serve, fault, lost):
    serve([fault], times=3)
    finished = run(DIRECT, 1, price={DIRECT: [1, 1]})
    assert (finished.exit_code, finished.summary["spend"]["lost_requests"]) == (0, lost)
