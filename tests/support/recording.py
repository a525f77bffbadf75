"""A server that keeps each request's bytes, for APIs that the stand-in does not speak."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def wants_stream(self):
        return ":stream" in self.path or b'"stream":true' in self.body


def sse(events):
    return b"".join(b"data: %b\r\n\r\n" % json.dumps(event).encode() for event in events)


@contextmanager
def recording(answer):
    """Gives its address and the requests seen. `answer(seen)` returns JSON data or bytes, or a status and those."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            seen.append(Seen(self.path, headers, self.rfile.read(int(headers["content-length"]))))
            given = answer(seen[-1])
            status, body = given if isinstance(given, tuple) else (200, given)
            self.send_response(status)
            self.send_header("x-gemini-service-tier", "flex")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
