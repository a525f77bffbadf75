"""Names, keys, parameters, proxies and certificates."""

import asyncio
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, Rejected, UsageError
from evalmill.models import Models, qualify
from evalmill.models.headers import read_quotas, retry_after

ASKED = {"messages": [{"role": "user", "content": "What is 1 + 2?"}]}


def ask(name="openai/agent", request=ASKED, **settings):
    async def main():
        async with Models(LimitSettings(**settings)) as models:
            return await models.get(name).call(request, "agent")

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "provider", "full"),
    [
        ("claude-next", None, "anthropic/claude-next"),
        ("gpt-next", None, "openai/gpt-next"),
        ("o3", None, "openai/o3"),
        ("groq/llama", None, "groq/llama"),
        ("llama", "Ollama", "ollama/llama"),
        ("meta-llama/Llama", "hosted_vllm", "hosted_vllm/meta-llama/Llama"),
        ("openai/judge", "anthropic", "openai/judge"),
    ],
)
def test_names_are_qualified(name, provider, full):
    assert qualify(name, provider) == full


@pytest.mark.parametrize(
    ("name", "params", "hint"),
    [
        ("mystery", {}, "PROVIDER/NAME"),
        ("openai/", {}, "PROVIDER/NAME"),
        ("antropic/x", {}, "Did you mean 'anthropic'"),
        ("openai/x", {}, "set OPENAI_API_KEY"),
        ("anthropic/x", {}, "set ANTHROPIC_API_KEY"),
        ("groq/x", {}, "set GROQ_API_KEY"),
        ("hosted_vllm/x", {}, "HOSTED_VLLM_BASE_URL"),
        ("ollama/x", {"n": 3}, "--repeats"),
        ("ollama/x", {"stream": True}, "stream"),
        ("ollama/x", {"max_tokens": "many"}, "whole number"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(name, params, hint):
    with pytest.raises(UsageError, match=hint):
        Models(LimitSettings()).get(name).verify(params)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("openai/gpt-5", {"temperature": 0}),
        ("openai/gpt-6-luna", {"top_k": 5}),
        ("anthropic/claude-opus-5-5", {"temperature": 0}),
        ("anthropic/claude-haiku-4-5", {"seed": 1}),
        ("gemini/gemini-3-flash-preview", {"thinking": {"type": "enabled", "budget_tokens": 1234}}),
    ],
)
def test_a_parameter_that_would_be_refused_or_dropped_is_named(name, params, monkeypatch):
    monkeypatch.setenv(f"{name.partition('/')[0].upper()}_API_KEY", "sk-test-0123456789")
    model = Models(LimitSettings()).get(name)
    model.verify({"max_tokens": 5})
    with pytest.raises(UsageError, match=next(iter(params))):
        model.verify(params)


def test_an_agents_request_for_a_stream_is_rejected_unsent(provider):
    server = provider()
    with pytest.raises(Rejected, match="stream"):
        ask(request=ASKED | {"stream": True})
    assert not server.requests


def test_an_endpoint_holds_no_secret(monkeypatch):
    assert Models(LimitSettings()).get("openai/x").endpoint == "openai"
    monkeypatch.setenv("OPENAI_BASE_URL", "http://me:hunter2@127.0.0.1:9/v1?api-version=1&key=abc")
    assert Models(LimitSettings()).get("openai/x").endpoint == "http://127.0.0.1:9/v1?api-version=1"


def test_the_stand_in_needs_no_setup_and_costs_nothing():
    reply = ask("standin/any", max_cost=1)
    assert (reply.text, reply.usage.cost_usd) == ("The answer is 3.", 0)


def test_a_reasoning_model_is_sent_the_newer_name_of_its_cap(provider):
    server = provider()
    ask("openai/gpt-6-luna", ASKED | {"max_tokens": 9})
    assert (server.requests[0].get("max_tokens"), server.requests[0]["max_completion_tokens"]) == (None, 9)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_carries_all_but_calls_to_this_machine(provider, monkeypatch, variable):
    target, paths = provider(), []
    proxy = provider(script=lambda request: paths.append(request.path) or "By proxy.")
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, proxy.url)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://provider.invalid/v1")
    assert (ask().text, paths) == ("By proxy.", ["http://provider.invalid/v1/chat/completions"])
    assert ask("standin/any").text == "The answer is 3."
    for host in ("127.0.0.1", "localhost", "LOCALHOST", "[::ffff:127.0.0.1]"):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{target.url}/v1".replace("127.0.0.1", host))
        assert ask().text == "The answer is 3."


def test_other_clients_in_the_run_reach_this_machine_without_the_proxy(provider, monkeypatch):
    proxy, target = provider(script=lambda _: "By proxy."), provider()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "intranet")
    Models(LimitSettings())
    reply = httpx.post(f"{target.url}/v1/chat/completions", json=ASKED | {"model": "agent"}).json()
    assert reply["choices"][0]["message"]["content"] == "The answer is 3."
    assert os.environ["no_proxy"].startswith("intranet,")


class Secure(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        body = b'{"choices": [{"message": {"content": "Secure."}, "finish_reason": "stop"}]}'
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_custom_authority_is_trusted_only_when_named(monkeypatch, tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        f"-subj /CN=leaf -keyout leaf.key -out leaf.pem {leaf}",
    ):
        subprocess.run(f"{make} {rest}".split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("leaf.pem", "leaf.key")
    with HTTPServer(("127.0.0.1", 0), Secure) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("OPENAI_BASE_URL", f"https://127.0.0.1:{server.server_port}/v1")
        try:
            with pytest.raises(Halted, match="certificate"):
                ask(max_outage=0.1)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
            assert ask().text == "Secure."
        finally:
            server.shutdown()


TWO_RUNS = """
import asyncio, sys
from evalmill.models import Models
from evalmill.config.limits import LimitSettings

async def call(name):
    async with Models(LimitSettings()) as models:
        print((await models.get(name).call({"messages": [{"role": "user", "content": "Hi"}]}, "agent")).attempts)

def no_connection(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments, file=sys.stderr)
        raise OSError("Only the provider may be reached, and that is not done from Python.")

sys.addaudithook(no_connection)
Models(LimitSettings()).get("anthropic/claude-haiku-4-5").estimate({"messages": []})
asyncio.run(call("openai/gpt-6-luna"))
print("litellm" in sys.modules)
asyncio.run(call("anthropic/agent"))
asyncio.run(call("anthropic/agent"))
"""


def test_litellm_is_loaded_late_connects_nowhere_and_leaves_stderr_clean(provider):
    provider()
    done = subprocess.run([sys.executable, "-c", TWO_RUNS], capture_output=True, text=True, check=False)
    assert (done.stdout.split(), done.stderr) == (["1", "False", "1", "1"], "")


MANY_CALLS = """
import asyncio, resource
from evalmill.models import Models
from evalmill.config.limits import LimitSettings

async def main():
    async with Models(LimitSettings(concurrency=20)) as models:
        model = models.get("anthropic/agent")
        for _ in range(4):
            for _ in range(250):
                request = {"messages": [{"role": "user", "content": "Hi"}]}
                await asyncio.gather(*(model.call(request, "agent") for _ in range(20)))
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

asyncio.run(main())
"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_memory_levels_off_over_20_000_calls_through_litellm(provider):
    provider()
    peaks = [int(peak) for peak in subprocess.check_output([sys.executable, "-c", MANY_CALLS]).split()]
    assert peaks[3] < 1.05 * peaks[1]


@given(st.text(max_size=40) | st.floats().map(str) | st.from_regex(r"(\d{1,30}(ms|s|m|h))+", fullmatch=True))
def test_no_header_value_breaks_the_parsers(value):
    wait = retry_after({"retry-after": value, "date": value})
    assert wait is None or 0 <= wait < float("inf")
    readings = read_quotas(
        {f"x-ratelimit-{field}-tokens": value for field in ("limit", "remaining", "reset")}
    )
    assert all(reading.per_minute > 0 and reading.remaining >= 0 for reading in readings)
