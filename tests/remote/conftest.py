from contextlib import ExitStack

import pytest

from support.agent_servers import Server


@pytest.fixture
def serve():
    """Start a server on a port of its own, with a script that answers each request."""
    with ExitStack() as servers:
        yield lambda script: servers.enter_context(Server(script))
