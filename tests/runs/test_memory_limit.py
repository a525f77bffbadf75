"""The tasks under way are bounded in bytes."""

import gc
import tracemalloc

import anyio
import pytest

from evalmill import Eval
from evalmill.run import flow
from support.batching import sizes
from support.driving import rows, stable_rows

SIZE = 100_000


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(flow, "MAX_BYTES", 5 * SIZE)
    monkeypatch.setattr(flow, "MAX_BATCHED_BYTES", 5 * SIZE)


def under_way(cases, answer="ok", **options):
    """How many tasks the agent had at once, as each began."""
    working, counts = set(), []

    async def agent(task):
        working.add(task := object())
        counts.append(len(working))
        await anyio.sleep(0.01)
        working.remove(task)
        return answer

    run = Eval(cases, agent=agent, checks=["contains=ok"], **{"concurrency": 64, **options}).run("run")
    assert run.summary["variants"][0]["passed"] == len(counts)
    return counts


@pytest.mark.parametrize(
    "case",
    [
        {"input": "x" * SIZE},
        {"input": "x" * (SIZE // 5) + "😀"},
        {"input": "Go", "notes": "x" * SIZE},
        {"input": [{"role": "user", "content": "x" * SIZE}]},
    ],
)
def test_few_large_tasks_are_under_way_at_once(case):
    assert 3 <= max(under_way([{"id": str(n), **case} for n in range(10)], repeats=3)) <= 6


def test_small_tasks_are_not_held_back():
    assert max(under_way([{"input": f"Go {n}"} for n in range(100)])) == 64


def test_long_answers_count_once_some_have_been_seen():
    assert max(under_way([{"input": f"Go {n}"} for n in range(400)], "ok " * (SIZE // 3))[-50:]) <= 6


def test_a_task_larger_than_the_limit_runs_alone():
    assert under_way([{"input": f"{n}" * 10 * SIZE} for n in range(3)]) == [1, 1, 1]


def test_rows_of_several_megabytes_are_stored_whole_beside_small_ones():
    cases = [{"id": "a", "input": "é\u2028" * 10**6, "n": 1}, {"id": "b", "input": "Go", "n": 1}]
    for folder, some in (("run", cases), ("small", cases[1:])):
        Eval(some, agent=lambda task: task.input + "ok", checks=["contains=ok"]).run(folder)
    assert [(row["input"], row["output"]) for row in rows("run")] == [
        (it["input"], it["input"] + "ok") for it in cases
    ]
    assert stable_rows("run")[1] == stable_rows("small")[0]
    assert abs(rows("run")[0]["started_at"] - rows("small")[0]["started_at"]).days < 1


def test_the_summary_names_the_limit_when_it_held_the_run_back():
    async def agent(task):
        await anyio.sleep(0.6)
        return "ok"

    cases = [{"input": f"{n}" * 5 * SIZE} for n in range(3)]
    run = Eval(cases, agent=agent, checks=["contains=ok"]).run("run")
    assert run.summary["bottleneck"]["name"] == "memory"


def test_tasks_that_wait_for_a_batch_count(provider):
    server = provider()
    cases = [{"input": "x" * SIZE + f" What is {a} + 7?", "expected": str(a + 7)} for a in range(8)]
    assert Eval(cases, model="openai/agent", checks=["number"], batch=True).run("run").summary["complete"]
    assert sorted(sizes(server)) == [3, 5]


def test_finished_tasks_do_not_stay_with_idle_workers(monkeypatch):
    monkeypatch.setattr(flow, "MAX_BYTES", 10**9)
    held = []

    async def agent(task):
        await anyio.sleep(0.5 if task.id == "last" else 0.01)
        if task.id == "last":
            gc.collect()
            held.extend(it for it in tracemalloc.take_snapshot().traces if SIZE < it.size < SIZE + 100)
        return "ok"

    cases = [{"id": str(n), "input": "x" * SIZE} for n in range(60)] + [{"id": "last", "input": "Go"}]
    tracemalloc.start()
    try:
        Eval(cases, agent=agent, checks=["contains=ok"], concurrency=64).run("run")
    finally:
        tracemalloc.stop()
    assert len(held) < 20
