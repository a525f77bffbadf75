"""Each stated limit, just under and just over, through the installed command."""

import gzip
import json

import pytest

from evalmill.config.file import read_config
from evalmill.errors import UsageError
from support.cases import read, save, workbook, write

MB = 2**20


def nested(suffix, depth):
    rows = [{"input": "a", "x": json.loads("[" * depth + "]" * depth)}]
    return rows if suffix == "list" else write(f"a.{suffix}", rows)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "yaml", "toml", "list"])
def test_a_field_may_nest_a_hundred_levels_in_every_format(suffix):
    assert len(read(nested(suffix, 100))) == 1
    with pytest.raises(UsageError, match="more than 100 levels"):
        read(nested(suffix, 101))


def padded(name, start, end, size):
    return save(name, start + "a" * (size - len(start) - len(end)) + end)


def aliased(count):
    return save("a.yaml", f"input: a\nnote: &x {'a' * 10_000}\nnotes: [{', '.join(['*x'] * count)}]")


def unpacking(size):
    lines = (b" " * (MB - 1) + b"\n") * 66
    return save("a.jsonl.gz", gzip.compress(b'{"input": "a"}\n' + lines[:size]))


def wide(columns):
    workbook({"a": [["input"], ["a", *[None] * (columns - 2), "x"]]}).save("a.xlsx")
    return "a.xlsx"


def pictured(size):
    save("a.png", b"\x89PNG".ljust(size))
    return write("a.jsonl", [{"input": "a", "image": "a.png"}])


LIMITS = {
    "jsonl": (lambda n: padded("a.jsonl", '{"input": "a", "x": "', '"}\n', n), 64 * MB - 1, 64 * MB + 1),
    "json": (lambda n: padded("a.json", '[{"input": "a", "x": "', '"}]', n), 64 * MB - 1, 64 * MB + 3),
    "csv": (lambda n: padded("a.csv", "input,x\na,", "\n", n), 64 * MB - 1, 64 * MB + 9),
    "yaml": (lambda n: padded("a.yaml", "input: a\nx: ", "\n", n), 64 * MB - 1, 64 * MB + 2),
    "toml": (lambda n: padded("a.toml", "input = 'a'\nx = '", "'\n", n), 64 * MB - 1, 64 * MB + 1),
    "nesting": (lambda n: nested("jsonl", n), 100, 101),
    "aliases": (aliased, 1240, 1260),
    "gzip": (unpacking, 63 * MB, 66 * MB),
    "columns": (wide, 1024, 1025),
    "left out": (lambda n: save("a.csv", "input,b" + "," * n + "\na,b\n"), 1024, 1025),
    "digits": (lambda n: save("a.jsonl", f'{{"input": "a", "n": {"9" * n}}}'), 4300, 4301),
    "image": (pictured, 20 * MB, 20 * MB + 1),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_lies_where_the_manual_says(evalmill, name):
    make, under, over = LIMITS[name]
    for size, code in ((under, 0), (over, 2)):
        done = evalmill("plan", make(size), "--model", "standin/demo", "--check", "no_pii")
        assert done.returncode == code, done.stderr[-500:]
    assert "Error: a." in done.stderr


CHECK_LIMITS = {
    "nesting": ("json", lambda n: "[" * n + "]" * n, 100),
    "digits": ("json", lambda n: "9" * n, 4300),
    "broken objects": ("json:embedded=true", lambda n: '{"a" x ' * n + '{"a": 1}', 99),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", CHECK_LIMITS)
def test_a_limit_on_answers_lies_where_the_manual_says(evalmill, name):
    check, answer, most = CHECK_LIMITS[name]
    for size, code in ((most, 0), (most + 1, 1)):
        path = write("a.jsonl", [{"input": "a", "output": answer(size)}])
        assert evalmill("run", path, "--agent", "recorded", "--check", check).returncode == code


@pytest.mark.heavy
@pytest.mark.parametrize(("pattern", "code"), [("a{100000}", 0), ("a{100001}", 2), ("(a|aa)+$", 3)])
def test_a_pattern_is_limited_in_size_and_time(evalmill, pattern, code):
    path = write("a.jsonl", [{"input": "a", "output": "a" * 100_000 + "b"}])
    assert evalmill("run", path, "--agent", "recorded", "--check", f"regex={pattern}").returncode == code


def test_a_config_is_bounded_as_cases_are_and_leaves_their_files_alone():
    levels = [f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(UsageError, match="aliases expand the file"):
        read_config(save("eval.yaml", "\n".join(["model: m", "params:", "  l0: &l0 x", *levels])))
    with pytest.raises(UsageError, match=r"eval\.yaml: month"):
        read_config(save("eval.yaml", "model: m\nversion: 2024-13-45"))
    with pytest.raises(UsageError, match="home directory"):
        read_config(save("eval.yaml", "model: m\ncases: ~no-such-user/a"))
    assert read_config(save("a.yaml", "input: a\nexpected: 2024-13-45")) is None
