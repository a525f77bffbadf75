"""The limits on a reply's size and nesting, just under and just over, through the command."""

import json

import pytest

from evalmill.models.decoding import MAX_DEPTH
from evalmill.models.http import MAX_REPLY_BYTES
from support.agent_servers import Raw
from support.driving import rows


def of_size(size):
    head = b'{"output": "Paris", "padding": "'
    return head + b"a" * (size - len(head) - 2) + b'"}'


def of_depth(depth):
    arguments = "[" * (depth - 3) + "]" * (depth - 3)
    return f'{{"output": "Paris", "steps": [{{"tool": "a", "parameters": {arguments}}}]}}'


@pytest.mark.parametrize(("adapter", "unread"), [("http", "bad_reply"), ("streaming", "broken_stream")])
def test_a_reply_is_read_up_to_each_limit_and_no_further(serve, evalmill, tmp_path, adapter, unread):
    replies = {
        "large": of_size(MAX_REPLY_BYTES),
        "too large": of_size(MAX_REPLY_BYTES + 1),
        "deep": of_depth(MAX_DEPTH),
        "too deep": of_depth(MAX_DEPTH + 1),
        "far too deep": of_depth(100_000),
    }
    server = serve(lambda request: Raw(replies[request.body["query"]]))
    cases = (json.dumps({"id": name, "input": name, "expected": "Paris"}) for name in replies)
    (tmp_path / "cases.jsonl").write_text("\n".join(cases))

    evalmill(
        "run", "cases.jsonl", "--agent", server.url, "--adapter", adapter, "--check", "exact", "--out", "run"
    )

    assert {row["task_id"]: row["error_kind"] or row["status"] for row in rows("run")} == {
        "large": "passed",
        "too large": "reply_too_large",
        "deep": "passed",
        "too deep": unread,
        "far too deep": unread,
    }
