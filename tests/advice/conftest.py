import shlex
from pathlib import Path

import pytest

from support import advised
from support.advice import printed, verdicts
from support.agent_servers import Server
from support.driving import write_cases


@pytest.fixture
def places(provider, monkeypatch):
    """Starts the models and the HTTP agent, and gives what puts their addresses into a text."""
    monkeypatch.setenv("AGENT_TOKEN", "opens")
    write_cases("sums.jsonl", (case | {"metadata": {"level": 1}} for case in advised.CASES))
    write_cases("recorded.jsonl", (case | {"output": advised.solve(case["input"])} for case in advised.CASES))
    openai = provider(script=advised.models).env["OPENAI_BASE_URL"]
    with Server(advised.Service()) as server:
        host = server.url.removeprefix("http://")
        yield lambda text: text.replace("$URL", server.url).replace("$HOST", host).replace("$OPENAI", openai)


@pytest.fixture
def follow(places):
    """Provokes an entry's message, follows it, and checks the rows that come of that."""

    def run(args):
        for file in Path().glob("*.yaml"):
            file.write_text(places(file.read_text()))
        return printed([places(arg) for arg in args])

    def check(says, command, steps, tries):
        for each in [command] if isinstance(command, str) else command:
            shown = run(args := shlex.split(each)) if isinstance(each, str) else each([], "")
        assert says in shown
        # The last mention is whole, where a table above it may have cut it short.
        message = shown[shown.rfind("\n", 0, shown.rindex(says)) + 1 :]

        for step in steps:
            if isinstance(step, str):
                run(args)
            args = shlex.split(step) if isinstance(step, str) else step(args, message)
        shown = run(args)

        assert "Error:" not in shown and says not in shown, shown
        folder = args[args.index("--out") + 1] if "--out" in args else args[1]
        assert verdicts(folder) == sorted(advised.RIGHT * tries), shown

    return check
