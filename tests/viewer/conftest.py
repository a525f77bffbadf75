import http.client
import json
from contextlib import ExitStack
from urllib.parse import urlencode, urlsplit

import pytest

from evalmill.reports.viewer.server import serving


class Client:
    def __init__(self, url):
        self.url = url

    def request(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        try:
            connection.request(
                method, path, headers={key.replace("_", "-"): value for key, value in headers.items()}
            )
            reply = connection.getresponse()
            reply.body = reply.read()
            return reply
        finally:
            connection.close()

    def ask(self, route, expect=200, **parameters):
        reply = self.request(f"/api/{route}?{urlencode(parameters)}")
        assert reply.status == expect, reply.body
        return json.loads(reply.body)

    def ids(self, **parameters):
        return [row["task_id"] for row in self.ask("rows", run="run", **parameters)["rows"]]


@pytest.fixture
def view():
    """Serve run folders on a free port."""
    with ExitStack() as servers:
        yield lambda *folders: Client(servers.enter_context(serving(folders, 0)))
