"""Streams at the level of HTTP, and the ways in which a script or a proxy spoils them."""

import http.client
import json
import math
from contextlib import closing

import pytest

from evalmill.standin import Response

CHAT = {"model": "m", "messages": [{"role": "user", "content": "What is 2 + 3?"}]}


def read(server, stream=True, path="/v1/chat/completions", body=CHAT):
    """The status, the events, and whether the body was whole."""
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": stream}))
        reply = connection.getresponse()
        try:
            data, is_whole = reply.read(), True
        except http.client.IncompleteRead as error:
            data, is_whole = error.partial, False
    return reply.status, data.decode().split("\n\n")[:-1], is_whole


@pytest.mark.parametrize(
    ("wanted", "options", "events", "is_whole", "ok"),
    [
        (Response(), {}, 7, True, 1),
        (Response(), {"token_time": 0.004}, 7, True, 1),
        (Response(stall=0.02), {}, 7, True, 1),
        (Response(cut=True), {}, 3, False, 0),
        (Response(end_early=True, after=-1), {}, 6, True, 0),
        (Response(error="No.", after=1), {"token_time": 0.001}, 2, True, 0),
        (Response(stall=math.inf), {"proxy_timeout": 0.02}, 3, False, 0),
    ],
)
def test_a_stream_ends_as_the_script_says(provider, wanted, options, events, is_whole, ok):
    server = provider(script=lambda _: wanted, **options)
    status, got, was_whole = read(server)
    assert (status, len(got), was_whole) == (200, events, is_whole)
    assert (server.stats()["ok"], server.stats()["faults"]) == (ok, 1 - ok)


def test_a_proxy_ends_a_long_reply_unless_it_is_streamed(provider):
    server = provider(token_time=0.02, proxy_timeout=0.05)
    assert read(server, stream=False)[0] == 524
    assert read(server)[1][-1] == "data: [DONE]"


def test_a_client_that_leaves_a_stream_frees_its_slot(provider):
    replies = [Response(stall=math.inf)]
    server = provider(slots=1, script=lambda _: replies.pop() if replies else None)
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(CHAT | {"stream": True}))
        with connection.getresponse():
            assert read(server)[0] == 429
    assert any(read(server)[0] == 200 for _ in range(100))


def test_gemini_streams_text_in_pieces_and_ends_with_its_usage(provider):
    body = {"contents": [{"parts": [{"text": "What is 2 + 3?"}]}]}
    _, events, _ = read(provider(), path="/v1beta/models/m:streamGenerateContent?alt=sse", body=body)
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [chunk["candidates"][0]["content"]["parts"][0]["text"] for chunk in chunks] == [
        "The answer i",
        "s 5.",
    ]
    assert [chunk["usageMetadata"].get("candidatesTokenCount") for chunk in chunks] == [None, 5]
