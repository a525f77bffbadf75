import random
import tracemalloc
from collections import deque
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalmill.config import Settings
from evalmill.errors import UsageError
from evalmill.setup.cases import read_tasks
from evalmill.setup.cases.identity import CompactIndex
from support.cases import read, save, write


def ids(tasks):
    return [task.id for task in tasks]


def test_ids_that_read_the_same_are_duplicates_and_both_places_are_named():
    first = write("a.jsonl", [{"id": "001", "input": "a"}, {"id": 1, "input": "b"}])
    assert ids(read(first)) == ["001", "1"]
    with pytest.raises(UsageError, match=r"b.csv, line 2: duplicate id '1', first used at a.jsonl, line 2"):
        read(first, write("b.csv", [{"id": "1", "input": "c"}]))


def test_an_id_comes_from_the_content_and_is_numbered_when_it_repeats():
    a, b, second, third = ids(read(["a", "b", "a", "a"]))
    assert (second, third) == (f"{a}-2", f"{a}-3")
    assert ids(read(write("other.csv", [{"question": text, "answer": "x"} for text in "ba"]))) == [b, a]
    assert ids(read([{"id": second, "input": "c"}, "a", "a"])) == [second, a, third]


def test_how_accents_and_spaces_are_stored_does_not_change_ids():
    assert ids(read(["a\xa0cafe\u0301"])) == ids(read(["a café"]))


def test_a_template_does_not_change_ids():
    assert ids(read(["a"], template="Say: {input}")) == ids(read(["a"]))


def test_recorded_tries_share_an_id():
    rows = [{"input": text, "output": "x", "repeat": repeat} for repeat in (1, 2) for text in "aab"]
    tasks = read(rows, recorded=True)
    assert ids(tasks[:3]) == ids(tasks[3:]) == ids(read(list("aab")))
    assert [task.repeat for task in tasks] == [1, 1, 1, 2, 2, 2]
    for chosen in (read(rows, recorded=True, limit=1), read(rows, recorded=True, sample=1)):
        assert (len(set(ids(chosen))), len(chosen)) == (1, 2)
    with pytest.raises(UsageError, match=r"duplicate id 'x'.*`repeat`"):
        read([{"id": "x", "input": "a", "output": "b"}] * 2, recorded=True)


def test_the_id_made_for_a_message_list_is_the_one_that_run_folders_hold():
    [task] = read([{"input": [{"role": "user", "content": "café", "name": "Zoë", "é": 1e-7}]}])
    assert task.id == "8b8f00e1382312fd"


@given(st.lists(st.tuples(st.text(max_size=2), st.integers(0, 2**31), st.booleans())))
def test_the_compact_index_agrees_with_a_dict(entries):
    index, model = CompactIndex(), {}
    for text, number, replace in entries:
        assert index.add(text, number, replace=replace) == model.get(text)
        if replace or text not in model:
            model[text] = number


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_follow_the_file(name):
    def peak(size):
        path = write(name, [{"id": str(n), "input": "x" * 300} for n in range(size)])
        tracemalloc.start()
        deque(read_tasks([path], Settings(), recorded=False), 0)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(20_000) - peak(10_000) < 10_000 * 50  # A bucket's first entry costs more than later ones.


ROWS = [{"id": f"t{n}", "input": "q", "category": f"C{n % 2}", "tags": [f"g{n % 3}"]} for n in range(12)]


def test_filters():
    assert ids(read(ROWS, ids=("t2", "t1*"))) == ["t1", "t2", "t10", "t11"]
    assert ids(read(ROWS, categories=("c1",), tags=("g0", "g1"))) == ["t1", "t3", "t7", "t9"]
    assert ids(read(ROWS, categories=("c1",), limit=2)) == ["t1", "t3"]
    with pytest.raises(UsageError, match=r"--tag gg0 matches no case. Did you mean 'g0'"):
        read(ROWS, tags=("g1", "gg0"))
    with pytest.raises(UsageError, match="No case matches all"):
        read(ROWS, ids=("t0",), categories=("c1",))


def test_a_limit_ends_an_endless_source():
    assert len(read(({"input": n, "output": n} for n in count()), limit=3, recorded=True)) == 3
    assert len(read(({"input": n} for n in count()), limit=3)) == 3


def test_a_sample_depends_on_the_seed_and_not_on_the_order():
    rows = [{"input": f"q{n}", "big": 2**70} for n in range(200)]
    sample = read(rows, sample=10)
    assert sample == [task for task in read(rows) if task.id in ids(sample)]
    assert len(sample) == 10
    assert set(ids(read(random.Random(0).sample(rows, 200), sample=10))) == set(ids(sample))
    assert set(ids(read(rows, sample=20))) > set(ids(sample))
    assert ids(read(rows, sample=10, seed=1)) != ids(sample)
    assert len(read(rows, sample=999)) == 200


@pytest.fixture
def folder():
    for name in ("set/b.jsonl", "set/a/c.yaml", "set/.hidden.json", "set/.git/d.json", "set/run/e.jsonl"):
        write(name, [{"input": Path(name).name}])
    write("set/run/manifest.json", {})
    save("set/run/results/part.parquet", "")
    save("set/eval.yaml", "cases: [b.jsonl]\nmodel: openai/x")
    write("set/servers.json", {"servers": [{"name": "s"}]})
    for name in ("LICENSE", "README.md", "system.txt", "~$open.xlsx"):
        save(f"set/{name}", "text")


def test_a_link_back_to_the_folder_is_not_followed(folder):
    Path("set/a/loop").symlink_to("..")
    assert len(read("set")) == 2


def test_a_run_folder_is_read_only_where_its_files_are_named(folder):
    assert len(read("set/run/*.jsonl")) == 1
    with pytest.raises(UsageError, match="is a run's folder"):
        read("set/run")


@pytest.mark.parametrize("source", ["set", "set/*", "set/**/*.*l"])
def test_folders_and_globs_pass_over_what_is_not_cases(folder, source, capsys):
    assert sorted(task.input for task in read(source)) == ["b.jsonl", "c.yaml"]
    assert "Skipped set/eval.yaml" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.jsonl", '{"text": "a"}'),
        ("x.json", '{"data": [{"text": "a"}]}'),
        ("x.yaml", "inptu: a\nexpected: b"),
        ("x.yaml", "input: [a"),
        ("x.csv", "a,b"),
        ("x.xls", ""),
        ("x.jsonl.zst", ""),
    ],
)
def test_what_looks_like_cases_is_never_passed_over(folder, name, text):
    save(f"set/{name}", text)
    with pytest.raises(UsageError, match=f"set/{name}"):
        read("set")


def test_paths_that_lead_nowhere():
    write("cases[1].jsonl", [{"input": "a"}])
    assert len(read("cases[1].jsonl")) == 1
    with pytest.raises(UsageError, match=r"No such file or folder: cases1.jsonl. Did you mean 'cases\[1\]"):
        read("cases1.jsonl")
    with pytest.raises(UsageError, match=r"no case files in \*.csv"):
        read("*.csv")


@pytest.mark.parametrize(
    ("written", "wanted"), [("ge\u0301o", "g\xe9o"), ("g\xe9o", "ge\u0301o"), ("g\xe9o", "ge\u0301*")]
)
@pytest.mark.parametrize(("field", "option"), [("category", "categories"), ("tags", "tags"), ("id", "ids")])
def test_an_accent_matches_however_it_is_stored(written, wanted, field, option):
    tasks = read([{"input": "a", field: written}, {"input": "b", field: "geo"}], **{option: (wanted,)})
    assert [task.input for task in tasks] == ["a"]
