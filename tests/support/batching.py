"""Holding a stand-in's batches open, and getting between a client and its batch endpoints."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

GPT, CLAUDE = "openai/gpt-4.1-mini", "anthropic/claude-haiku-4-5"
both = pytest.mark.parametrize("model", [GPT, CLAUDE], ids=["openai", "anthropic"])
FOREVER = 3600


def intercept(server, change):
    """`change(request)` returns None, or a Response to send instead, or fields to change in the real one."""
    provider = server.provider
    handle = type(provider).handle

    def intercepted(request, send):
        wanted = change(request)
        if wanted is None or isinstance(wanted, dict):
            handle(provider, request, lambda response: send(replace(response, **(wanted or {}))))
        else:
            send(wanted)

    provider.handle = intercepted


def is_creation(request):
    return request.method == "POST" and request.path.endswith("/batches")


def is_download(request):
    return request.path.endswith(("/content", "/results"))


def first(count, applies, change):
    """For `intercept`. The function's `seen` holds the requests that it applied to."""

    def chosen(request):
        if applies(request):
            chosen.seen.append(request)
            return change if len(chosen.seen) <= count else None
        return None

    chosen.seen = []
    return chosen


def sizes(server):
    return [len(batch.bodies) for batch in server.batches.by_id.values() if not batch.failure]


def records(folder):
    return [json.loads(path.read_text()) for path in Path(folder).glob("checkpoint/batches/*.json")]
