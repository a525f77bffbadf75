from contextlib import ExitStack

import pytest

from support.raw_server import serving


@pytest.fixture
def raw_server(monkeypatch):
    """Start a scripted server at OpenAI's address."""
    with ExitStack() as servers:

        def start(script):
            server = servers.enter_context(serving(script))
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            return server

        yield start
