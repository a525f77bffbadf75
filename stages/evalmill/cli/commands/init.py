import shlex
from pathlib import Path

import click

from evalmill._util.terminal import say
from evalmill.errors import UsageError

_FILES = {
    "eval.yaml": """\
# Each option of `evalmill run` can be set here.
cases: cases.jsonl
check: contains

# What to test. `evalmill connect URL` points this at an agent behind HTTP.
# For a model, put `model: PROVIDER/NAME` in its place.
agent: my_agent:answer
""",
    "cases.jsonl": """\
{"id": "france", "input": "What is the capital of France?", "expected": "Paris"}
{"id": "japan", "input": "What is the capital of Japan?", "expected": "Tokyo"}
{"id": "kenya", "input": "What is the capital of Kenya?", "expected": "Nairobi"}
""",
    "my_agent.py": '''\
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi"}


async def answer(input: str) -> str:
    """Call your own agent here."""
    for country, capital in CAPITALS.items():
        if country in input:
            return f"The capital of {country} is {capital}."
    return "I do not know."
''',
}


@click.command("init")
@click.argument("folder", default=".", type=Path)
def command(folder: Path) -> None:
    """Write a starter that runs as it is: a config, cases and an agent."""
    files = {folder / name: text for name, text in _FILES.items()}
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise UsageError(
            f"This would overwrite {', '.join(taken)}. Name another folder: evalmill init FOLDER"
        )
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    config = "" if folder == Path() else f" {shlex.quote(str(folder / 'eval.yaml'))}"
    say(f"Wrote {', '.join(map(str, files))}.\nNext: evalmill run{config}")
