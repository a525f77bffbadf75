"""What a bad disk, or a tool that copies files, does to a journal."""

import shutil

from evalmill_pipeline.checkpoint.cache import Cache
from evalmill_pipeline.checkpoint.columns import integers
from evalmill_pipeline.checkpoint.journal import Journal

ENTRIES = [(1, 2, b"old"), (3, 4, b"other"), (1, 2, b"new")]


def written(folder, entries=ENTRIES):
    journal = Journal(folder)
    for entry in entries:
        journal.append(*entry)
    return journal.seal()[-1]


def test_one_damaged_byte_costs_one_entry(tmp_path):
    segment = written(tmp_path)
    content = segment.read_bytes().rstrip(b"\0")
    for place in range(len(content)):
        segment.write_bytes(content[:place] + b"?" + content[place + 1 :])

        read = [*Journal(tmp_path).read()]

        assert len(read) == 2 and {*read} < {*ENTRIES}


def test_a_repeated_entry_neither_counts_twice_nor_replaces_a_newer_one(tmp_path):
    segment = written(tmp_path)
    shutil.copy(segment, segment.with_stem(f"{segment.stem} (1)"))
    written(tmp_path, ENTRIES[:1])

    memory = Cache(tmp_path)
    memory.recover()
    memory.load(integers([1]))

    assert (sum(map(len, memory.scan(["key"]))), memory.get(1, 2)) == (3, b"new")
    memory.close()
