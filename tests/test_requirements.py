import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
REQUIRED = {
    (requirement := Requirement(line)).name: requirement
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
}


def test_the_compromised_litellm_releases_cannot_be_installed():
    assert list(REQUIRED["litellm"].specifier.filter(["1.82.7", "1.82.8"])) == []


def test_the_lock_pins_every_dependency_with_hashes():
    pinned = re.findall(r"^([\w.-]+)==(\S+).*\n +--hash=", (ROOT / "requirements.lock").read_text(), re.M)
    assert [
        name
        for name, wanted in REQUIRED.items()
        if not any(n == name and v in wanted.specifier for n, v in pinned)
    ] == []
