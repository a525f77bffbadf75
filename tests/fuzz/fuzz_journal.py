"""The checkpoint's journal, after a crash or a bad disk has torn, flipped, spliced or repeated its bytes."""

import shutil
import tempfile
from pathlib import Path

from evalmill_pipeline.checkpoint.cache import Cache
from evalmill_pipeline.checkpoint.columns import integers
from evalmill_pipeline.checkpoint.journal import Journal
from fuzz.targets import target

ENTRIES = [
    (1, 2, b'{"reply":"a b"}'),
    (1, 3, b""),
    (2**63 - 1, 0, '{"step":"é\r"}'.encode()),
    (4, 5, b'{"answer":"%b"}' % (b"long " * 9)),
    (1, 2, b'{"reply":"again"}'),
]


def emptied():
    shutil.rmtree(folder := Path("journal"), ignore_errors=True)
    folder.mkdir()
    return folder


def line_of(entry):
    with tempfile.TemporaryDirectory() as folder:
        writer = Journal(Path(folder))
        writer.append(*entry)
        return writer.seal()[0].read_bytes().rstrip(b"\0")


LINES = {entry: line_of(entry) for entry in ENTRIES}


def recovered(folder):
    memory = Cache(folder)
    memory.recover()
    return [
        tuple(row.values()) for part in memory.scan(["owner", "key", "value"]) for row in part.to_pylist()
    ]


def damaged(content, steps):
    """Each four bytes are a kind of damage, two places and a byte."""
    content = bytearray(content)
    for kind, start, end, byte in zip(*[iter(steps)] * 4, strict=False):
        start, end = sorted(place % (len(content) + 1) for place in (start, end))
        match kind % 6:
            case 0:
                del content[start:end]
            case 1:
                content[start : start + 1] = [byte]
            case 2:
                content[start:end] = bytes(end - start)
            case 3:
                content[byte:byte] = content[start:end]
            case 4:
                content[start:start] = [byte]
            case 5:
                del content[end:]
    return bytes(content)


@target([b"", *(bytes([kind, 20, 60, 10]) for kind in range(6)), b"\1\x1d\x1dx"], longest=48)
def journal_damage(data):
    """No entry is read twice, or that was not written, and none is lost whose bytes are whole."""
    folder, content = emptied(), damaged(b"".join(LINES.values()), data)
    (folder / "journal-000000001.log").write_bytes(content + bytes(9))

    read = recovered(folder)

    assert {entry for entry, line in LINES.items() if line in content} <= {*read} <= {*ENTRIES}
    assert len(read) == len({*read})


@target(
    [b"".join(LINES.values()), b"a b|", b"ffffffff \xff\xff\xff\xff", b"\r|\xff"],
    "| 0 f",
)
def journal(data):
    """Any bytes beside sound entries cost none of them and break no resume."""
    folder = emptied()
    values = [value.replace(b"\n", b"").replace(b"\0", b"") for value in data.split(b"|")[:8]]
    (folder / "journal-000000001.log").write_bytes(data)
    writer = Journal(folder)
    for key, value in enumerate(values):
        writer.append(2**62, key, value)
    writer.seal()

    memory = Cache(folder)
    memory.recover()
    memory.load(integers([2**62]))

    assert [memory.get(2**62, key) for key in range(len(values))] == values
    memory.close()
