"""Case files. Each is refused with its name, or gives tasks that a run can store, as a plain reader sees them."""

import csv
import io
import json
import re
import tomllib
import zipfile
from contextlib import redirect_stderr, suppress
from unittest.mock import patch

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from evalmill._util.yamlio import load_yaml
from evalmill.errors import UsageError
from evalmill.records import Task
from evalmill.setup.cases import json_files
from fuzz.targets import target
from support.cases import FORMATS, read, save, workbook, write

FIELDS = (
    "input expected id category tags metadata turns image output repeat role content type text cases name"
)
JSON_WORDS = (
    " ".join(f'"{name}":' for name in FIELDS.split()) + r" null NaN 1.10 1e999 \ud800 [] {} [{ }] true"
)
ROWS = [
    {"id": 1, "input": "Sum?", "expected": ["2", 2.5], "output": "2", "repeat": 1, "tags": "a, b"},
    {
        "question": [{"role": "user", "content": [{"type": "text", "text": "é"}]}],
        "metadata": {"category": "c"},
    },
    {"turns": ["a", {"input": "b", "context": {"n": 1}}], "answer": {"type": "behavior", "description": "d"}},
    {"query": "q", "environment_data": {"a": [1]}, "short_answer": True, "image": "data:image/png,x"},
]
OPTIONS = (
    {"checks": ("json",)},
    {"recorded": True, "split_expected": ";"},
    {"template": "{input} {metadata.category}"},
    {"fields": {"input": "1", "expected": "2"}},
    {"fields": {"rows": "cases"}, "sample": 2},
)


def tasks_in(source, **options):
    """None if it is refused."""
    try:
        with redirect_stderr(io.StringIO()):
            tasks = read(source, **options)
    except UsageError as error:
        assert re.search(r"cases|--field", str(error)), error
        return None
    assert len({(task.id, task.repeat) for task in tasks}) == len(tasks)
    for task in tasks:
        assert task.id and task.input
        stored = msgspec.json.encode(task)
        assert msgspec.json.encode(msgspec.json.decode(stored, type=Task)) == stored
    return tasks


def tasks_of(name, data):
    path = save(name, data)
    tasks_in(path, **OPTIONS[len(data) % len(OPTIONS)])
    return tasks_in(path)


def strictly(text):
    """As the standard library reads it, unless it holds a float, whose spelling that loses."""

    def refuse(spelt):
        raise ValueError(spelt)

    return json.loads(text, parse_float=refuse, parse_constant=refuse)


@target(["\n".join(map(json.dumps, ROWS)), *map(json.dumps, ROWS), '"a"\n# note\n["b", 1],\n'], JSON_WORDS)
def cases_jsonl(data):
    tasks = tasks_of("cases.jsonl", data)
    with suppress(ValueError, RecursionError):
        lines = re.split("\r\n?|\n", data.decode().strip("\n"))
        rows = list(map(strictly, lines))
        if all(isinstance(row, dict) for row in rows):
            assert tasks == tasks_in(rows) == tasks_in(save("cases.json", f"[{','.join(lines)}]"))


@target(
    [json.dumps(each) for each in (ROWS, ROWS[1:], {"v": 1, "cases": ROWS[1:]}, {"x": ROWS[1]})], JSON_WORDS
)
def cases_json(data):
    tasks = tasks_of("cases.json", data)
    try:
        document = json.loads(data.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError):
        return
    with patch.object(json_files, "CHUNK", 2 + len(data) % 23):
        streamed = tasks_in("cases.json")
    # Streaming must choose the list before it has seen the rest, and may then have to refuse.
    assert streamed == tasks or (streamed is None and isinstance(document, dict))
    with suppress(ValueError):
        if isinstance(rows := strictly(data.decode()), list):
            assert tasks == tasks_in(rows)


def _unique(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A key appears twice.")
    return dict(pairs)


@target(
    [
        yaml.safe_dump(ROWS),
        "cases:\n- &a {input: 007, expected: 1.10, on: True}\n- <<: *a\n  id: !!str 2\n---\ninput: |\n  a\n",
        "input: >-\n  a\n  b\nexpected: [no, '1', ~, -0, .5]\n",
    ],
    FIELDS.replace(" ", ": ") + r": &a *a <<: --- !!int !!str ? - | > null \ud800 1.0e+999",
)
def cases_yaml(data):
    tasks_of("cases.yaml", data)
    with suppress(UsageError, yaml.composer.ComposerError):  # YAML allows an anchor to be set again.
        ours = load_yaml(save("cases.yaml", data))
        if not re.search(rb"<<|\*|---|\xef\xbb\xbf", data):
            assert _spelt_alike(ours, yaml.load(data, yaml.CBaseLoader))


def _spelt_alike(ours, text):
    if isinstance(text, dict):
        return list(ours) == list(text) and all(_spelt_alike(ours[key], text[key]) for key in text)
    if isinstance(text, list):
        return len(ours) == len(text) and all(map(_spelt_alike, ours, text))
    if ours is None:
        return text is None or text.lower() in ("", "~", "null", ".nan")
    return (json.dumps(ours) if isinstance(ours, bool) else str(ours)) == text


@target(
    [
        '[[cases]]\ninput = "a"\nexpected = 1.10\n[cases.metadata]\ncategory = 2024-01-02\n[[cases]]\nturns = ["b"]',
        "input = [{role = 'user', content = 1e3}]\ntags = [true, 07:32:00]\na.b.c = inf",
    ],
    f"{FIELDS} [[cases]] = nan 0xff 1979-05-27T07:32:00Z \"\"\" '''",
)
def cases_toml(data):
    if tasks := tasks_of("cases.toml", data):
        document = tomllib.loads(re.sub("\r\n?", "\n", data.decode("utf-8-sig")))
        with suppress(TypeError, ValueError):  # Dates and floats are spelt otherwise in JSON.
            assert tasks == tasks_in(save("cases.json", json.dumps(strictly(json.dumps(document)))))


@target(
    [
        'id,input,expected\n1,"a, ""b""\nc",[\'x\']\n2,d,\n',
        "sep=;\nTitle\n\nQuestion;Answer;tags\na;1,5;x\nTotal;3;\n",
        'input\ttarget\tmetadata\n"Hi" she said\t5"\t{"category": 1}\n',
        '1,a,b\n2,"c",d\r\n',
    ],
    f'{FIELDS} Total "" ", sep= \ufeff ["a"]',
)
def cases_csv(data):
    tasks_of("cases.csv", data)
    tasks_of("cases.tsv", data)
    # Below a plain header, no row is lost, added or changed without a word.
    text = "note,input,other\nfirst,row,here\n" + data.decode(errors="ignore")
    with suppress(UsageError), redirect_stderr(io.StringIO()) as notes:
        found = [task.input for task in read(save("cases.csv", text))]
        header, *rows = csv.reader(io.StringIO(text, newline=None))
        rows = [row for row in rows if "".join(row).strip() and [row[0].strip("\ufeff"), *row[1:]] != header]
        assert (
            found == [row[1] for row in rows]
            or notes.getvalue()
            or not all(type(one) is str for one in found)
        )


def _parts():
    book = workbook({"a": [["input", "expected", "category"], ["a", 1.5, "x"], [7, True], ["c", 45000]]})
    book["a"].merge_cells("C2:C3")
    book["a"]["B2"].number_format, book["a"]["B4"].number_format = "0.00%", "yyyy-mm-dd"
    book.save(packed := io.BytesIO())
    with zipfile.ZipFile(packed) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "theme" not in name}


PARTS, SHEET = _parts(), "xl/worksheets/sheet1.xml"


@target([PARTS[SHEET]], 't="s" t="e" t="d" t="str" s="1" s="2" <f>1</f> <v/> 1e308 nan 1048576 XFD _xD800_')
def cases_xlsx(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, part in (PARTS | {SHEET: data}).items():
            archive.writestr(name, part)
    tasks_in(save("cases.xlsx", packed.getvalue()))


def _parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), compression="none", **options)
    return sink.getvalue()


@target(
    [
        _parquet(
            [{"input": "a", "expected": ["x"], "id": 1.5}, {"input": "b", "id": 2.0}], store_schema=False
        ),
        _parquet([ROWS[1]], store_schema=False, use_dictionary=False),
        _parquet([{"input": b"a", "on": True}]),
    ]
)
def cases_parquet(data):
    tasks_in(save("cases.parquet", data))


@target(
    ['007|NA|1.10|a, "b"|no|=1+1', "a\nb| c |é;\t|sep=;|#|null", "input|answer|x|Total|3|4"],
    "| ; , ' \"",
    120,
)
def formats_agree(data):
    """One table, written by each format's own library, gives the same tasks."""
    text = "".join(filter(lambda mark: mark.isprintable() or mark in "\n\t", data.decode(errors="ignore")))
    # A cell that spells JSON stands for data, and Excel spells other characters as _x0041_.
    cells = [
        cell for cell in text.split("|") if cell.strip() and cell.strip()[0] not in "[{" and "_x" not in cell
    ]
    names = ("question", "answer", "note")
    rows = [dict(zip(names, row, strict=True)) for row in zip(*[iter(cells)] * 3, strict=False)]
    rows = [row for row in rows if "total" not in row["question"].lower() and tuple(row.values()) != names]
    for suffix in FORMATS if rows else ():
        assert read(write(f"cases.{suffix}", rows)) == read(rows), suffix
