"""Each image is one file in the run folder, and the tables say which."""

import json
import random
import shutil
from base64 import b64encode
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from evalmill import Eval, UsageError, rejudge, resume
from evalmill.distributed.merge import merge
from evalmill.standin import StandIn
from evalmill.store.images import Images
from support.driving import rows, write_cases

MODEL = "openai/agent"
PICTURES = [b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(50_000) for seed in range(3)]


def data_url(picture):
    return f"data:image/png;base64,{b64encode(picture).decode()}"


@pytest.fixture
def cases():
    """Six cases, which share three images."""
    for number, picture in enumerate(PICTURES):
        Path(f"{number}.png").write_bytes(picture)
    made = [
        {"id": f"t{a}", "input": f"What is {a} + 7?", "expected": str(a + 7), "image": f"{a % 3}.png"}
        for a in range(6)
    ]
    return write_cases("cases.jsonl", made)


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def image_url(messages):
    return next(part["image_url"]["url"] for part in messages[-1]["content"] if part["type"] == "image_url")


def assert_rows_name_their_images(folder):
    found = rows(folder)
    assert found
    for row in found:
        assert (
            Path(folder, image_url(json.loads(row["input"]))).read_bytes()
            == PICTURES[int(row["task_id"][1]) % 3]
        )


def test_an_image_is_stored_once_across_cases_variants_and_repeats(provider, cases):
    server = provider(script=lambda request: None)
    Eval(cases, model=[MODEL, "openai/other"], repeats=2, checks=["number"]).run("run")
    assert {image_url(request["messages"]) for request in server.requests} == {*map(data_url, PICTURES)}
    assert sorted(path.read_bytes() for path in Path("run/images").iterdir()) == sorted(PICTURES)
    assert size("run") - size("run/images") < len(PICTURES[0])
    assert_rows_name_their_images("run")


def test_a_moved_run_is_resumed_and_rejudged_without_the_original_images(provider, cases, monkeypatch):
    with StandIn(credit=2) as first:
        monkeypatch.setenv("OPENAI_BASE_URL", first.env["OPENAI_BASE_URL"])
        monkeypatch.setenv("OPENAI_API_KEY", first.env["OPENAI_API_KEY"])
        Eval(cases, model=MODEL, checks=["number"], concurrency=1).run("first")
        port = urlsplit(first.url).port
    shutil.move("first", "run")
    for path in Path().glob("*.png"):
        path.unlink()
    server = provider(script=lambda request: None, port=port)
    assert resume("run").summary["complete"]
    assert [image_url(request["messages"])[:10] for request in server.requests] == ["data:image"] * 4

    def sees_it(task, trace):
        return (
            image_url(task.input) == image_url(trace.messages[:1]) == data_url(PICTURES[int(task.id[1]) % 3])
        )

    rejudge("run", checks=[sees_it])
    assert ([row["status"] for row in rows("run")], len(server.requests)) == (["passed"] * 6, 4)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_image_is_named_and_giving_the_cases_again_mends_it_for_free(provider, cases, harm):
    server = provider()
    Eval(cases, model=MODEL, checks=["number"]).run("run")
    harm(next(Path("run/images").iterdir()))
    with pytest.raises(
        UsageError, match=r"An image in .*images is missing or damaged.*Give the case files again"
    ):
        resume("run")
    assert Eval(cases, model=MODEL, checks=["contains"]).run("run").summary["complete"]
    assert server.stats()["ok"] == 6
    assert_rows_name_their_images("run")


def test_images_follow_their_rows_when_shards_are_merged_or_a_run_is_set_aside(provider, cases):
    provider()
    for number in (1, 2):
        Eval(cases, model=MODEL, checks=["number"], shard=f"{number}/2").run(f"shard{number}")
    merge(["shard1", "shard2"], "run")
    assert_rows_name_their_images("run")
    Eval(cases, model=MODEL, checks=["number"], fresh=True).run("run")
    for folder in ("run", *Path("run/set-aside").iterdir()):
        assert_rows_name_their_images(folder)


@pytest.mark.parametrize(
    "text",
    [
        data_url(PICTURES[0]),
        json.dumps([data_url(PICTURES[0])]),
        f'<img src="{data_url(PICTURES[0])}">',
        "data:image/png;base64,QR==",
        "data:image/png;base64,QQ",
        "data:image/png;base64,QUJD\nQUJD",
        "data:image/../;base64,QUJD",
        "images/0.png",
    ],
)
def test_stored_text_comes_back_exactly(text):
    stored = Images(Path()).to_references(data := json.dumps({"url": text}).encode())
    assert json.loads(stored)
    assert Images(Path()).restored(stored) == data


def test_a_run_that_holds_its_images_inline_is_paired_with_one_that_names_them(provider, cases, monkeypatch):
    provider()
    with monkeypatch.context() as patch:
        patch.setattr(Images, "_moved", lambda self, data, prefix: data)
        old = Eval(cases, model=MODEL, checks=["number"]).run("old")
    assert "base64" in rows("old")[0]["input"]
    Path("0.png").write_bytes(PICTURES[1])
    assert old.compare(Eval(cases, model=MODEL, checks=["number"]).run("new"))["input_differs"] == 2
