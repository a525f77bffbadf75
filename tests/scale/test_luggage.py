import io
import sys
import zipfile
from pathlib import Path

import pytest

from evalmill import UsageError
from evalmill._util import hooks, redaction
from evalmill.distributed import project_archive
from evalmill.distributed.project_archive import ProjectArchive


@pytest.fixture
def project(monkeypatch):
    def make(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        hooks.resolve("packed_agent:agent", "agent")

    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry.startswith(sys.base_prefix)])
    monkeypatch.setattr(hooks, "project_folders", {})
    monkeypatch.setattr(redaction, "_known", {})
    yield make
    sys.modules.pop("packed_agent", None)


def test_code_and_data_travel_and_keys_runs_and_cases_stay(project, capsys):
    redaction.register("sk-0123456789abcdef")
    travelling = ["helpers/secrets.py", "prompts/a.txt", "tokenizer.json", "site/manifest.json"]
    staying = [".env", "prod.env", "api_key.txt", "credentials.json", "tls.pem", ".git/config", "cases.jsonl"]
    staying += [
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "old/manifest.json",
        "old/checkpoint/x",
        "node_modules/x.js",
    ]
    project(
        dict.fromkeys(travelling + staying, "")
        | {"packed_agent.py": "agent = 1", "notes.txt": "Use sk-0123456789abcdef."}
    )
    names = zipfile.ZipFile(io.BytesIO(ProjectArchive(["cases.jsonl"]).archive)).namelist()
    assert sorted(names) == sorted(f"0/{name}" for name in ["packed_agent.py", *travelling])
    assert "notes.txt holds a secret" in capsys.readouterr().err


def test_only_the_providers_variables_and_those_named_travel(project, monkeypatch):
    project({"packed_agent.py": "agent = 'SHOP_TOKEN', 'HOME', 'PATH'"})
    sent = ["SHOP_TOKEN", "IN_CLOSURE", "GEMINI_API_KEY", "OPENAI_BASE_URL", "AWS_SECRET_ACCESS_KEY"]
    for name in [*sent, "GITHUB_TOKEN", "HOME"]:
        monkeypatch.setenv(name, "value")
    variables = ProjectArchive([]).variables(b"\x8cIN_CLOSURE\x94", ["bedrock/model"])
    assert variables.keys() >= set(sent)
    assert not variables.keys() & {"GITHUB_TOKEN", "HOME", "PATH"}


def test_too_much_is_refused(project):
    project({"packed_agent.py": "agent = 1"})
    with Path("weights.bin").open("wb") as file:
        file.truncate(project_archive.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="too much to send"):
        ProjectArchive([])
