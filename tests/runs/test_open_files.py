"""Windows refuses to rename over a file, or delete it, while another program has it open."""

import os
from pathlib import Path
from time import monotonic

import pytest

from evalmill import Eval, resume
from evalmill.store import writer
from evalmill_pipeline.checkpoint import files
from support.driving import rows, sum_cases


def run_while_refusing(monkeypatch, is_refused):
    """Renames are refused as `is_refused(target)` says, from the first task on."""
    replace, refused, answered = os.replace, [], []

    def refusing(source, target):
        if answered and is_refused(Path(target)):
            refused.append(target)
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    def agent(task):
        answered.append(task.id)
        return task.expected

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(writer, "_FLUSH_AT_BYTES", 20_000)
    run = Eval(sum_cases(200), agent=agent, checks=["number"], concurrency=4).run("run")
    monkeypatch.setattr(os, "replace", replace)
    assert refused
    return run, agent, answered


def assert_whole(run):
    assert (run.exit_code, [row["status"] for row in rows("run")]) == (0, ["passed"] * 200)
    assert len({row["task_id"] for row in rows("run", "traces")}) == 200


def test_a_spell_in_which_nothing_can_be_renamed_loses_nothing(monkeypatch):
    began = []

    def is_refused(_):
        began.append(monotonic())
        return began[-1] < began[0] + 0.5

    assert_whole(run_while_refusing(monkeypatch, is_refused)[0])


def test_a_reader_may_keep_every_part_open_for_the_whole_run(monkeypatch):
    run, *_ = run_while_refusing(monkeypatch, lambda path: path.parent.name == "results" and path.exists())
    assert_whole(run)


def test_a_journal_that_cannot_be_deleted_is_not_counted_twice(monkeypatch, provider):
    server, unlink = provider(), Path.unlink

    def refusing(path, **options):
        if path.name.startswith("journal-"):
            raise PermissionError(13, "In use")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refusing)
        first = Eval(sum_cases(5), model="openai/agent", checks=["number"]).run("run")
    assert first.summary["complete"]
    assert (resume("run").summary["spend"], server.stats()["ok"]) == (first.summary["spend"], 5)


@pytest.mark.parametrize("table", ["results", "memory"])
def test_a_refusal_that_never_ends_stops_the_run_resumably(monkeypatch, table):
    monkeypatch.setattr(files, "PATIENCE_S", 0.05)
    run, agent, _ = run_while_refusing(monkeypatch, lambda path: path.parent.name == table)
    assert run.exit_code == 3
    assert_whole(Eval(sum_cases(200), agent=agent, checks=["number"], reuse=True).run("run"))
