import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill.standin import Response, StandIn


def connect(server, timeout=30):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=timeout))


def post(server, body, path="/v1/chat/completions", timeout=30):
    with connect(server, timeout) as connection:
        connection.request("POST", path, json.dumps(body), {"X-Trace": "7"})
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def ask(server, prompt="What is 1 + 1?", path="/v1/chat/completions", timeout=30, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}
    return post(server, body, path, timeout)


def text(reply):
    return json.loads(reply[2])["choices"][0]["message"]["content"]


def test_it_gets_four_sums_in_five_right_and_counts_repeats(provider):
    server = provider()
    answers = [text(ask(server, f"What is {a} + 7?")) for a in (4, 5, 4)]
    ask(server, model="judge")
    assert answers == ["The answer is 11.", "The answer is 13.", "The answer is 11."]
    wanted = {"requests": 4, "ok": 4, "agent_ok": 3, "agent_repeats": 1, "judge_ok": 1, "judge_repeats": 0}
    assert server.stats().items() >= wanted.items()
    with connect(server) as connection:
        connection.request("GET", "/stats")
        assert json.load(connection.getresponse()) == server.stats()


def test_any_other_prompt_gets_an_answer_that_says_what_it_is(provider):
    reply = ask(provider(), "Write a poem \ud83d")
    assert "stand-in" in text(reply)
    assert "stand-in" in reply[1]["server"]


def test_replay_answers_from_a_file(provider):
    Path("replay.jsonl").write_text('{"input": "Q", "output": "Recorded"}\n\n', encoding="utf-8-sig")
    assert text(ask(provider(replay=Path("replay.jsonl")), "Q")) == "Recorded"


def test_a_request_quota_is_per_model_and_reported_in_each_providers_headers(provider):
    server = provider(rpm=1, burst=120)
    replies = [ask(server) for _ in range(3)]
    assert [(status, headers["x-ratelimit-remaining-requests"]) for status, headers, _ in replies] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert 30 < int(replies[2][1]["retry-after"]) <= 61
    status, headers, _ = ask(server, path="/v1/messages", model="other")
    assert (status, headers["anthropic-ratelimit-requests-limit"]) == (200, "1")
    assert server.stats()["throttled"] == 1


def test_only_openai_charges_the_tokens_that_a_request_reserves(provider):
    for path, second in ("/v1/chat/completions", 429), ("/v1/messages", 200):
        server = provider(tpm=100, burst=60)
        assert [ask(server, path=path, max_tokens=90)[0] for _ in range(2)] == [200, second]


def test_limit_headers_can_be_withheld(provider):
    server = provider(rpm=1, no_headers=True)
    ask(server)
    status, headers, _ = ask(server)
    assert status == 429
    assert not [name for name in headers if "ratelimit" in name or name == "retry-after"]


def test_requests_beyond_the_slots_are_refused(provider):
    server = provider(slots=1, script=lambda request: Response(delay=600))
    with pytest.raises(TimeoutError):
        ask(server, timeout=0.2)
    assert ask(server)[0] == 429


def test_slow_replies_overlap(provider):
    server = provider(latency=0.5, spread=0)
    start = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        assert {reply[0] for reply in pool.map(lambda _: ask(server), range(8))} == {200}
    assert time.monotonic() - start >= 0.45
    assert server.stats()["peak_in_flight"] > 1


def test_credit_runs_out(provider):
    server = provider(credit=2)
    assert [ask(server)[0] for _ in range(3)] == [200, 200, 429]
    assert (server.stats()["no_credit"], server.stats()["throttled"]) == (1, 0)


def test_faults_are_of_every_kind_and_follow_the_seed(provider):
    def outcome(server):
        try:
            return ask(server)[0]
        except http.client.IncompleteRead:
            return "cut"
        except ConnectionError:
            return "dropped"

    first, second = provider(faults=0.5, seed=3), provider(faults=0.5, seed=3)
    outcomes = [outcome(first) for _ in range(80)]
    assert outcomes == [outcome(second) for _ in range(80)]
    assert set(outcomes) == {200, 500, 502, 503, 529, "cut", "dropped"}
    assert first.stats()["faults"] == 80 - outcomes.count(200)


def test_a_script_sees_the_request_and_may_leave_it_to_the_default(provider):
    seen = []
    server = provider(script=seen.append)
    parts = [{"type": "text", "text": "What is "}, {"type": "tool_result", "content": [{"text": "1 + 2?"}]}]
    assert text(ask(server, parts)) == "The answer is 3."
    [request] = seen
    assert (request.path, request.model, request.prompt) == ("/v1/chat/completions", "m", "What is 1 + 2?")
    assert request.headers["x-trace"] == "7"
    assert server.requests == [request.body]


def test_a_scripted_response_is_sent_as_given_and_counted_by_its_status(provider):
    replies = iter(
        [
            Response(429, headers={"Retry-After": 3}),
            Response(502, b"<html>"),
            Response(message="Hi", delay=0.01),
        ]
    )
    server = provider(script=lambda request: next(replies))
    assert ask(server)[1]["retry-after"] == "3"
    assert ask(server)[::2] == (502, b"<html>")
    assert text(ask(server)) == "Hi"
    assert server.stats().items() >= {"throttled": 1, "faults": 1, "ok": 1}.items()


@pytest.mark.parametrize(
    ("response", "seen_as"),
    [
        (Response(hang=True), TimeoutError),
        (Response(trickle=600), TimeoutError),
        (Response(drop=True), ConnectionError),
        (Response(cut=True), http.client.IncompleteRead),
    ],
)
def test_a_response_can_break_the_connection(provider, response, seen_as):
    with pytest.raises(seen_as):
        ask(provider(script=lambda request: response), timeout=0.2 if seen_as is TimeoutError else 30)


def test_a_trickled_reply_arrives_whole(provider):
    assert text(ask(provider(script=lambda request: Response(trickle=0.0001)))) == "The answer is 2."


def test_a_script_may_serve_other_paths(provider):
    server = provider(script=lambda request: Response(body=[1]) if request.path == "/agent" else None)
    assert post(server, {}, "/agent?x=1")[::2] == (200, b"[1]")
    assert post(server, {}, "/other")[0] == 404


def test_a_scripts_exception_is_raised_when_the_block_ends():
    with pytest.raises(ZeroDivisionError), StandIn(script=lambda request: 1 / 0) as server:
        status = ask(server)[0]
    assert status == 500


def test_only_recent_requests_are_kept_and_chunked_ones_are_read(provider):
    server = provider()
    with connect(server) as connection:
        for number in range(1010):
            connection.request("POST", "/elsewhere", iter([b'{"n": ', b"%d}" % number]))
            connection.getresponse().read()
    assert server.requests == [{"n": number} for number in range(10, 1010)]


def test_the_end_of_the_block_closes_the_port_and_its_connections():
    with StandIn() as server:
        address = ("127.0.0.1", int(server.url.rsplit(":", 1)[1]))
        client = socket.create_connection(address, timeout=30)
        ask(server)
    with client:
        assert client.recv(1) == b""
    StandIn(port=address[1]).__enter__().__exit__()


def test_a_malformed_request_gets_a_400_or_an_answer(provider):
    server = provider(tpm=10**9)
    keys = [
        "role",
        "content",
        "text",
        "name",
        "schema",
        "json_schema",
        "properties",
        "$ref",
        "type",
        "function",
    ]
    values = st.recursive(
        st.none() | st.booleans() | st.floats() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(keys), inner, max_size=2),
    )
    names = ["model", "messages", "system", "tools", "tool_choice", "response_format", "max_tokens", "stream"]

    @given(st.dictionaries(st.sampled_from(names), values, max_size=3))
    def check(fields):
        status, _, body = ask(server, **fields)
        assert status in {200, 429} or (status == 400 and b"plain HTTP" not in body)

    check()
    assert ask(server, max_tokens=float("inf"))[0] == post(server, [])[0] == 400
