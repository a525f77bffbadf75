import json
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_its_url_first_serves_and_ends_with_its_count(stop):
    command = ["evalmill", "standin", "--pad", "2", "--no-headers"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            body = {"model": "m", "messages": [{"role": "user", "content": "What is 1 + 2?"}]}
            with urllib.request.urlopen(f"{url}/v1/messages", json.dumps(body).encode()) as reply:
                assert json.load(reply)["content"][0]["text"] == "step step The answer is 3."
        finally:
            server.send_signal(stop)
        log = server.communicate()[1]
    assert server.returncode == 0
    assert "stand-in, not a model" in log
    assert json.loads(log.splitlines()[-1])["ok"] == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--faults", "20"], "from 0 to 1"),
        (["--replay", "missing.jsonl"], "missing.jsonl"),
        (["--replay", "bad.jsonl"], "bad.jsonl, line 2"),
    ],
)
def test_bad_options_are_named(evalmill, flags, named):
    Path("bad.jsonl").write_text('{"input": "a", "output": "b"}\n{"input": "c"}\n')
    done = evalmill("standin", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr


def test_a_port_in_use_is_named(evalmill, provider):
    port = provider().url.rsplit(":", 1)[1]
    done = evalmill("standin", "--port", port)
    assert done.returncode == 2
    assert port in done.stderr
