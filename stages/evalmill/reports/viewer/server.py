"""The viewer's HTTP server: read-only, on loopback, and deaf to other users and to other sites' pages."""

import os
import re
import socketserver
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import duckdb

from evalmill._util.jsonio import encode
from evalmill._util.terminal import say
from evalmill.aggregate.sql import connect
from evalmill.errors import UsageError
from evalmill.reports.viewer.api import ViewerApi
from evalmill.reports.viewer.peer_uid import is_another_users
from evalmill.reports.viewer.runs import ServedRuns, UnknownResource

USUAL_PORT = 7357

_HERE = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/": _HERE / "static" / "index.html",
    "/static/report.css": _HERE.parent / "assets" / "style.css",
    **{f"/static/{file.name}": file for file in (_HERE / "static").iterdir() if file.suffix in _TYPES},
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# A site whose name is made to resolve to loopback still sends that name. Any port will do, as for `ssh -L`.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_QUESTIONS_AT_ONCE = 6


@contextmanager
def serving(paths: Sequence[str | os.PathLike[str]], port: int | None = None) -> Iterator[str]:
    """Serve these runs from a thread, and give the page's URL."""
    runs = ServedRuns(paths)
    with connect() as db, _listen(port) as server:
        server.api = ViewerApi(runs, db)
        server.api.prepare()
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/"
        finally:
            server.is_stopping = True
            server.shutdown()
            for _ in range(_QUESTIONS_AT_ONCE):  # DuckDB must not be closed under a query.
                server.turns.acquire()


def _listen(port: int | None) -> "_ViewerServer":
    if port is None:
        with suppress(OSError):
            return _ViewerServer(USUAL_PORT)
    try:
        return _ViewerServer(port or 0)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


class _ViewerServer(socketserver.ThreadingTCPServer):
    """Not http.server's own, which looks the machine's name up as it starts."""

    api: ViewerApi
    is_stopping = False
    daemon_threads = True
    allow_reuse_address = os.name != "nt"  # There it would let two servers share a port.
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _ViewerHandler)
        self.turns = threading.Semaphore(_QUESTIONS_AT_ONCE)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            say(traceback.format_exc())


class _ViewerHandler(BaseHTTPRequestHandler):
    server: _ViewerServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def setup(self) -> None:
        super().setup()
        self._is_stranger = is_another_users(self.client_address[1], self.server.server_address[1])

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if self.server.is_stopping:  # A browser keeps its connections open.
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "The viewer has stopped.")
        elif self._is_stranger:
            self._refuse(HTTPStatus.FORBIDDEN, "The viewer answers only the user who started it.")
        elif not _OWN_HOST.fullmatch(",".join(self.headers.get_all("Host", ()))):
            self._refuse(HTTPStatus.FORBIDDEN, "The viewer answers only as 127.0.0.1 or localhost.")
        elif file := _FILES.get(path):
            self._send(HTTPStatus.OK, _TYPES[file.suffix], file.read_bytes())
        elif not path.startswith("/api/"):
            self._refuse(HTTPStatus.NOT_FOUND, "There is nothing at this address.")
        elif self.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            self._refuse(HTTPStatus.FORBIDDEN, "The viewer answers only its own page.")
        else:
            self._answer(path.removeprefix("/api/"), dict(parse_qsl(query, keep_blank_values=True)))

    do_HEAD = do_GET

    def _answer(self, route: str, parameters: dict[str, str]) -> None:
        try:
            with self.server.turns:
                body = encode(self.server.api.answer(route, parameters))
        except UsageError as error:
            self._refuse(
                HTTPStatus.NOT_FOUND if isinstance(error, UnknownResource) else HTTPStatus.BAD_REQUEST,
                str(error),
            )
        except (duckdb.Error, OSError) as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"The run cannot be read: {error}")
        except Exception:
            say(traceback.format_exc())
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "The viewer failed. Its terminal says why.")
        else:
            self._send(HTTPStatus.OK, "application/json", body)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self.close_connection = True
        self._send(status, "application/json", encode({"error": message}))

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """The page polls, so a line for each request would flood the terminal."""
