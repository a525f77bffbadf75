import errno
import mmap
import tempfile
import threading
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalmill_pipeline.checkpoint import parts as parts_module
from evalmill_pipeline.checkpoint.cache import Cache
from evalmill_pipeline.checkpoint.columns import integers
from evalmill_pipeline.checkpoint.journal import Journal
from evalmill_pipeline.checkpoint.parts import Parts

SCHEMA = pa.schema([("n", pa.int64()), ("text", pa.string())])

keys = st.integers(0, 2**63 - 1)
entries = st.lists(
    st.tuples(
        keys, keys, st.binary(max_size=40).filter(lambda value: b"\n" not in value and b"\0" not in value)
    ),
    max_size=8,
)


def numbered(numbers):
    return pa.table({"n": list(numbers), "text": [f"row {n} " * 20 for n in numbers]}, SCHEMA)


def opened(folder):
    parts = Parts(Path(folder), SCHEMA)
    parts.verify()
    parts.salvage(Path(folder).parent / "damaged")
    parts.open_for_append()
    return parts


def numbers_in(folder):
    return pd.read_parquet(folder)["n"].tolist()


def journal_of(folder, written):
    journal = Journal(Path(folder))
    for entry in written:
        journal.append(*entry)
    return journal.seal()


@given(entries.filter(bool), st.data())
def test_a_journal_cut_anywhere_gives_a_prefix(written, data):
    with tempfile.TemporaryDirectory() as folder:
        [segment] = journal_of(folder, written)
        whole = segment.read_bytes().rstrip(b"\0")
        segment.write_bytes(whole[: data.draw(st.integers(0, len(whole)))])
        found = list(Journal(Path(folder)).read())
        assert found == written[: len(found)]
        assert len(found) >= segment.read_bytes().count(b"\n") // 2


@given(entries.filter(bool), st.data())
def test_a_damaged_byte_costs_at_most_one_entry_and_invents_none(written, data):
    with tempfile.TemporaryDirectory() as folder:
        [segment] = journal_of(folder, written)
        content = bytearray(segment.read_bytes())
        content[data.draw(st.integers(0, len(content.rstrip(b"\0")) - 1))] ^= data.draw(st.integers(1, 255))
        segment.write_bytes(content)
        found = list(Journal(Path(folder)).read())
        assert set(found) <= set(written)
        assert len(written) - 1 <= len(found) <= len(written)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["put", "put", "put", "save", "crash", "crash after saving"]), max_size=14))
def test_memory_holds_each_value_once_whatever_the_crashes(steps):
    def reopened(folder):
        memory = Cache(folder)
        memory.recover()
        memory.parts.open_for_append()
        return memory

    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), 0
        memory = reopened(folder)
        for step in [*steps, "crash"]:
            if step == "put":
                memory.put(count % 2, count, b"value %d" % count)
                count += 1
                continue
            segments = {path: path.read_bytes() for path in memory.journal.segments()}
            if step != "crash":
                memory.take_batch()()
            if step != "save":
                memory.close()
                for path, content in segments.items():
                    path.write_bytes(content)
                memory = reopened(folder)
        assert sorted(key for part in memory.scan(["key"]) for key in part["key"].to_pylist()) == list(
            range(count)
        )
        memory.load(integers([1]))
        assert [memory.get(n % 2, n) for n in range(count)] == [
            b"value %d" % n if n % 2 else None for n in range(count)
        ]
        memory.close()


def test_an_empty_table_is_readable():
    opened("table")
    assert numbers_in("table") == []
    assert duckdb.sql("select count(*) from 'table/*.parquet'").fetchall() == [(0,)]


def test_many_flushes_and_restarts_leave_few_small_files():
    for start in range(0, 200, 50):
        parts = opened("table")
        for n in range(start, start + 50):
            parts.append(numbered([n]))
    assert numbers_in("table") == list(range(200))
    assert [path.name for path in Path("table").iterdir()] == ["part-000000.parquet"]


def test_a_flush_rewrites_only_the_last_part(monkeypatch):
    monkeypatch.setattr(parts_module, "FULL_PART_BYTES", 20_000)
    parts = opened("table")
    for start in range(0, 1000, 100):
        parts.append(numbered(range(start, start + 100)))
    full = {path: path.stat().st_ino for path in parts.paths()[:-1]}
    parts.append(numbered([1000]))
    assert len(full) > 2
    assert {path: path.stat().st_ino for path in full} == full
    assert numbers_in("table") == list(range(1001))


@pytest.mark.parametrize(
    "read",
    [
        numbers_in,
        lambda folder: [n for n, _ in duckdb.connect().sql(f"from '{folder}/*.parquet'").fetchall()],
    ],
)
def test_readers_see_each_row_once_while_it_grows(read, monkeypatch, tmp_path):
    monkeypatch.setattr(parts_module, "FULL_PART_BYTES", 400_000)
    parts = opened(tmp_path / "table")
    writer = threading.Thread(
        target=lambda: [parts.append(numbered(range(n, n + 100))) for n in range(0, 10_000, 100)]
    )
    writer.start()
    while writer.is_alive():
        found = sorted(read(tmp_path / "table"))
        assert len(found) == len(set(found))
    assert sorted(read(tmp_path / "table")) == list(range(10_000))


def test_dropped_rows_are_handed_over():
    parts, dropped = opened("table"), []
    parts.append(numbered(range(10)))
    parts.retain(["n"], lambda table: pc.less(table["n"].combine_chunks(), 4), dropped.append)
    parts.append(numbered([20]))
    assert numbers_in("table") == [0, 1, 2, 3, 20]
    assert dropped[0]["n"].to_pylist() == [4, 5, 6, 7, 8, 9]


def test_a_damaged_part_keeps_its_sound_row_groups():
    parts = opened("table")
    parts.append(numbered(range(100)))
    parts.append(numbered(range(100, 200)))
    [path] = parts.paths()
    content = bytearray(path.read_bytes())
    content[60] ^= 0xFF
    path.write_bytes(content)
    opened("table")
    assert numbers_in("table") == list(range(100, 200))
    assert [file.read_bytes() for file in Path("damaged").iterdir()] == [content]


@pytest.mark.parametrize("can_map", [True, False])
def test_a_journal_grows_by_segments_and_takes_an_entry_of_any_size(tmp_path, monkeypatch, can_map):
    def refuse(*_):
        raise OSError(errno.ENODEV, "No such device")

    if not can_map:
        monkeypatch.setattr(mmap, "mmap", refuse)
    written = [(n, n, b"x" * size) for n, size in enumerate([300_000, 300_000, 1, 3_000_000, 1])]
    journal = Journal(tmp_path)
    for entry in written:
        journal.append(*entry)
    reader = Journal(tmp_path)
    assert (list(reader.read()), reader.torn) == (written, 0)
    assert len(journal.seal()) == 4
