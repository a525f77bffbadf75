"""What the tables in tests/advice are written with."""

import json

import pytest
from click.testing import CliRunner

from evalmill import UsageError
from evalmill.cli import cli
from support.advised import CASES
from support.driving import rows
from support.hints import rewrite

A = "support.advised"
NUMBER = "run sums.jsonl --out run --check number"
MODEL = f"{NUMBER} --model openai/agent"
PYTHON = f"{NUMBER} --agent {A}:solve"
HTTP = f"{NUMBER} --agent $URL"
JUDGED = "--check judge --model openai/judge"
ROUTED = "run routed.yaml --out run"
PRICE = {"INPUT": "1", "OUTPUT": "2"}


def advice(says, command, *steps, tries=1, marks=()):
    """A table's entry. The command prints `says`, and the steps follow the message from that line on.

    A list for `command` has steps or other commands before it. A text among `steps` is a further command.
    """
    return pytest.param((says, command, steps, tries), id=says, marks=marks)


def routed(**route):
    """A step that writes the cases in EvalView's form, in which each can say where it goes."""
    cases = (
        {
            "name": case["id"],
            "input": {"query": case["input"]},
            "expected": {"output": {"contains": [case["expected"]]}},
        }
        for case in CASES
    )
    return rewrite("routed.yaml", "\n---\n".join(json.dumps(case | route) for case in cases))


def printed(args):
    """All that the command prints, run in this process."""
    try:
        return CliRunner().invoke(cli, args, standalone_mode=False, catch_exceptions=False).output
    except UsageError as error:
        return f"Error: {error}"


def verdicts(folder):
    return sorted((row["status"], row["output"] or "") for row in rows(folder))
