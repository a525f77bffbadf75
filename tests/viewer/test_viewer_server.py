import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import pytest

from evalmill.reports import viewer
from support.runs import rows, write_run

STATIC = Path(viewer.__file__).parent / "static"


@pytest.fixture
def client(view):
    return view(write_run("run", rows("PPF")))


@pytest.mark.parametrize("path", ["/", "/static/main.js", "/api/runs"])
def test_only_loopback_names_are_answered(client, path):
    for host in ("localhost:9", "127.0.0.1", "[::1]:80", "LOCALHOST"):
        assert client.request(path, Host=host).status == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80", "a@localhost", ""):
        reply = client.request(path, Host=host)
        assert (reply.status, b"127.0.0.1 or localhost" in reply.body) == (403, True)


def test_another_page_gets_no_data(client):
    assert client.request("/api/runs", Sec_Fetch_Site="same-origin").status == 200
    for site in ("cross-site", "same-site"):
        assert client.request("/api/runs", Sec_Fetch_Site=site).status == 403
    assert client.request("/", Sec_Fetch_Site="cross-site").status == 200  # A shared link still opens.


@pytest.mark.parametrize(
    ("path", "method"), [("/", "GET"), ("/api/runs", "HEAD"), ("/x", "GET"), ("/", "POST")]
)
def test_every_reply_has_a_strict_policy(client, path, method):
    headers = client.request(path, method).headers
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "script-src 'self';" in policy and "unsafe" not in policy
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "Access-Control-Allow-Origin" not in headers


def test_nothing_but_its_runs_and_its_page_is_served(client):
    other = write_run("other", rows("P"))
    for path in (
        "/static/../server.py",
        "/static/%2e%2e/server.py",
        "/run/manifest.json",
        "/static/",
        "/api/",
    ):
        assert client.request(path).status == 404
    for name in ("other", "../other", "run/../other", other.absolute(), ""):
        client.ask("rows", expect=404, run=name)
        client.ask("comparison", expect=404, a="run", a_variant="m", b=name, b_variant="m")
    assert client.request("/api/runs", "DELETE").status == 501


def test_the_page_names_no_other_site():
    found = {url for file in STATIC.iterdir() for url in re.findall(r"https?://[^\"' ]+", file.read_text())}
    assert found == {"http://www.w3.org/2000/svg"}


def test_runs_get_short_distinct_names(view):
    folders = [write_run(name, rows("P")) for name in ("x/run", "y/run", "all/old", "all/new [1]")]
    os.utime("all/old/manifest.json", (0, 0))
    listed = view(*folders[:2], "x/../x/run", "all").ask("runs")
    assert [run["name"] for run in listed] == ["x/run", "y/run", "new [1]", "old"]


def test_a_run_that_is_removed_leaves_the_others(view):
    client = view(write_run("run", rows("P")), write_run("gone", rows("P")))
    shutil.rmtree("gone")
    assert [run["variants"] for run in client.ask("runs")] == [["m"], []]
    assert "not a run folder" in client.ask("overview", expect=400, run="gone")["error"]
    assert client.ids() == ["t0"]


def start(*args, **options):
    return subprocess.Popen(["evalmill", "view", *args], text=True, **options)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_prints_its_url_and_stops_cleanly(stop, tmp_path):
    write_run("run", rows("PF"))
    before = sorted(Path("run").rglob("*"))
    (tmp_path / "temp").mkdir()
    env = os.environ | {"BROWSER": "touch opened %s", "TMPDIR": str(tmp_path / "temp")}
    with start("run", stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as server:
        try:
            url = server.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", url)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                assert b"<title>evalmill" in reply.read()
        finally:
            server.send_signal(stop)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 0
    assert not Path("opened").exists()
    assert sorted(Path("run").rglob("*")) == before
    assert not list((tmp_path / "temp").iterdir())


def test_a_browser_is_opened_on_a_terminal():
    pty = pytest.importorskip("pty")
    write_run("run", rows("PF"))
    screen, terminal = pty.openpty()
    env = os.environ | {"BROWSER": "sh -c 'echo $0 > draft; mv draft opened' %s"}
    with start("run", "--port", "0", stdout=terminal, env=env) as server:
        try:
            url = os.read(screen, 100).decode().strip()
            while not Path("opened").exists() and server.poll() is None:
                time.sleep(0.05)
        finally:
            server.terminate()
            os.close(screen)
            os.close(terminal)
    assert Path("opened").read_text().strip() == url


def test_bad_usage_is_named(evalmill):
    write_run("run", rows("PF"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = evalmill("view", "run", "--port", taken.getsockname()[1])
    missing = evalmill("view", "run", "nowhere")
    Path("run/results/part-000000.parquet").write_text("torn")
    damaged = evalmill("view", "run", "--port", 0)
    for done, words in (
        (busy, "another --port"),
        (missing, "nowhere is not a run"),
        (damaged, "part-000000"),
    ):
        assert (done.returncode, done.stdout) == (2, "")
        assert words in done.stderr


def test_the_page_ships_in_the_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    assert {f"evalmill/reports/viewer/static/{file.name}" for file in STATIC.iterdir()} <= names
    assert "evalmill/reports/assets/style.css" in names


ASK_AS_NOBODY = """
import http.client, encodings.idna, os, sys
os.setuid(65534)
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", "/api/runs")
print(connection.getresponse().status)
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can be another user")
def test_another_user_of_the_machine_is_refused(client):
    address = client.url.split("/")[2]
    assert subprocess.check_output([sys.executable, "-c", ASK_AS_NOBODY, address], text=True) == "403\n"
    assert client.request("/api/runs").status == 200
