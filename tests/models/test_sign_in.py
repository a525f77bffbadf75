"""Providers that litellm signs in to: what is missing stops a run before it spends, and their replies stream."""

import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from evalmill import Eval
from evalmill.config.limits import LimitSettings
from evalmill.errors import Halted, UsageError
from evalmill.models import Models
from evalmill.models.litellm_library import load_litellm
from evalmill.standin import Response
from support.driving import sum_cases
from support.recording import recording

BEDROCK = "bedrock/converse/anthropic.claude-haiku-4-5-20251001-v1:0"
ASKED = {"messages": [{"role": "user", "content": "What is 1 + 2?"}]}
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    """No chain of credentials may find the developer's, or ask a cloud's metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "VERTEX", "CLOUDSDK_", "BOTO_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(sys.modules, "google.auth", None)
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    load_litellm()
    from litellm.llms.bedrock.base_aws_llm import BaseAWSLLM

    BaseAWSLLM().iam_cache.flush_cache()


def refusal(provider, judge):
    server = provider()
    with pytest.raises(UsageError) as caught:
        Eval(sum_cases(3), model="openai/agent", check="judge", judge_model=judge, quiet=True).run("run")
    assert not server.requests
    assert "Traceback" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("judge", ["vertex_ai/gemini-3.8-flash", "vertex_ai/claude-haiku-4-5"])
def test_a_missing_extra_is_named_before_any_call(provider, judge):
    [extra] = re.findall(r"pip install 'evalmill\[(\w+)\]'", refusal(provider, judge))
    assert PROJECT["optional-dependencies"][extra][0].startswith("google-auth")


@pytest.mark.parametrize(
    "judge", [BEDROCK, "sagemaker_chat/mine", "azure/mine", "azure_ai/mine", "gemini/mine"]
)
def test_missing_credentials_are_named_before_any_call_and_setting_them_suffices(
    provider, monkeypatch, judge
):
    advice = re.split(r"\b[Ss]et (?=[A-Z]+_)", refusal(provider, judge))[-1].replace(", or AWS_PROFILE", "")
    with recording(lambda _: (500, {})) as (url, seen):
        for name in re.findall(r"[A-Z]+_[A-Z_]+", advice):
            monkeypatch.setenv(
                name, url if "BASE" in name else "us-east-1" if "REGION" in name else "0123456789"
            )
        Models(LimitSettings()).get(judge).verify({})
    assert not seen


def test_a_profile_that_is_not_there_is_named(provider, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "absent" in refusal(provider, BEDROCK)


class RefreshError(Exception):
    """As google-auth raises for credentials that have expired."""


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("error", "kind", "fix"),
    [
        (
            ModuleNotFoundError("No module named 'oci.signer'", name="oci.signer"),
            "missing_package",
            "oci.signer.*Install",
        ),
        (ImportError("Run 'pip install boto3'."), "missing_package", "pip install boto3"),
        (RefreshError("invalid_grant"), "bad_key", "invalid_grant"),
    ],
)
@pytest.mark.parametrize("name", ["anthropic/agent", "deepseek/agent", "deepinfra/agent"])
async def test_what_goes_missing_in_a_call_halts_unretried_and_unbilled(
    provider, monkeypatch, name, error, kind, fix
):
    server, billed = provider(), []
    for prefix in ("DEEPSEEK", "DEEPINFRA"):
        monkeypatch.setenv(f"{prefix}_API_BASE", f"{server.url}/v1")
        monkeypatch.setenv(f"{prefix}_API_KEY", "sk-other-0123456789")

    def fail(*_, **__):
        raise error

    async with Models(LimitSettings()) as models:
        models.on_discard = lambda *call: billed.append(call)
        models.get(name).verify({})
        for module in (load_litellm().main, load_litellm().utils):
            monkeypatch.setattr(module, "get_optional_params", fail)
        with pytest.raises(Halted, match=fix) as caught:
            await models.get(name).call(ASKED, "agent")
    assert (caught.value.kind, caught.value.attempts, billed, len(server.requests)) == (kind, 1, [], 0)


@pytest.mark.anyio
async def test_a_signed_request_goes_as_it_is_and_a_wrong_signature_halts(monkeypatch):
    with recording(lambda _: (403, {"message": "The security token is invalid."})) as (url, seen):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "0123456789")
        monkeypatch.setenv("BEDROCK_API_BASE", url)
        async with Models(LimitSettings()) as models:
            with pytest.raises(Halted) as caught:
                await models.get(BEDROCK).call(ASKED, "agent")
    assert (caught.value.kind, [one.wants_stream for one in seen]) == ("bad_key", [False])


@pytest.mark.anyio
@pytest.mark.parametrize(
    "prefix", ["azure_ai", "deepseek", "fireworks_ai", "groq", "mistral", "together_ai", "xai"]
)
async def test_replies_in_openais_form_stream_and_a_broken_one_is_asked_again(provider, monkeypatch, prefix):
    faults = [Response(end_early=True), Response(error="Overloaded"), None]
    server = provider(script=lambda _: faults.pop(0))
    monkeypatch.setenv(f"{prefix.upper()}_API_BASE", f"{server.url}/v1")
    monkeypatch.setenv(f"{prefix.upper()}_API_KEY", "sk-other-0123456789")
    async with Models(LimitSettings()) as models:
        reply = await models.get(f"{prefix}/agent").call(ASKED, "agent")
    assert (reply.text, reply.usage.output_tokens, reply.attempts) == ("The answer is 3.", 5, 3)
    assert reply.first_token_s > 0


@pytest.mark.parametrize(
    "model", ["anthropic/claude-haiku-4-5", "gemini/gemini-3.8-flash", "openai/gpt-6-luna"]
)
def test_a_wrong_key_stops_the_run_unbilled_and_its_variable_is_named(provider, monkeypatch, model):
    prefix = model.partition("/")[0]
    server = provider(strict=prefix)
    monkeypatch.setenv(f"{prefix.upper()}_API_KEY", "wrong-0123456789")
    run = Eval(sum_cases(3), model=model, check="number", quiet=True)
    stopped = run.run("run").summary
    assert not stopped["spend"]["cost_usd"]
    [variable] = re.findall(r"key in (\w+)", stopped["stopped"]["message"])
    monkeypatch.setenv(variable, server.env[variable])
    assert not run.run("run").summary["stopped"]
