"""The plainest competent program for each job, on the libraries that evalmill uses.

A floor validates nothing, retries nothing and keeps no checkpoint. One that runs tasks leaves a row for each in
run/results/, with its verdict, time and tokens, and for a conversation its transcript.
"""

import re
import sys
from itertools import count
from pathlib import Path

WIDTH = 64
_BATCH = 4096
_NUMBER = re.compile(r"\d+")


class _WithoutPandas:
    """pyarrow imports pandas where it is installed, which would slow the floors."""

    def find_spec(self, name, *where):
        if name == "pandas":
            raise ModuleNotFoundError(name)


def status(passed):
    return "passed" if passed else "failed"


def scored(case, output, **more):
    """The verdict is on the last number of the output."""
    passed = _NUMBER.findall(output[-40:])[-1:] == [case["answer"]]
    return case | {"output": output, "status": status(passed)} | more


class Results:
    def __init__(self, folder="run/results"):
        self._folder, self._rows, self._writer = Path(folder), [], None

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        return self

    def add(self, row):
        self._rows.append(row)
        if len(self._rows) == _BATCH:
            self._flush()

    def __exit__(self, *_):
        if self._rows:
            self._flush()
        self._writer.close()

    def _flush(self):
        pa, pq = arrow()
        table = pa.Table.from_pylist(self._rows)
        if not self._writer:
            path = next(path for n in count() if not (path := self._folder / f"{n}.parquet").exists())
            self._writer = pq.ParquetWriter(path, table.schema, compression="zstd")
        self._writer.write_table(table)
        self._rows.clear()


def arrow():
    if "pyarrow" not in sys.modules:
        sys.meta_path.insert(0, _WithoutPandas())
    import pyarrow.parquet

    return pyarrow, pyarrow.parquet


def read(path):
    """The cases of a file, by each format's usual reader."""
    import orjson

    match Path(path).name.partition(".")[2]:
        case "jsonl":
            with Path(path).open("rb") as lines:
                yield from map(orjson.loads, lines)
        case "jsonl.gz":
            import gzip

            with gzip.open(path) as lines:
                yield from map(orjson.loads, lines)
        case "json":
            yield from orjson.loads(Path(path).read_bytes())
        case "toml":
            import tomllib

            yield from tomllib.loads(Path(path).read_text())["cases"]
        case "csv":
            import csv

            with Path(path).open(newline="") as text:
                yield from csv.DictReader(text)
        case "yaml":
            import yaml

            yield from yaml.load(Path(path).read_bytes(), yaml.CSafeLoader)
        case "parquet":
            for batch in arrow()[1].ParquetFile(path).iter_batches(_BATCH):
                yield from batch.to_pylist()
        case "xlsx":
            import openpyxl

            rows = openpyxl.load_workbook(path, read_only=True).active.values
            names = next(rows)
            yield from (dict(zip(names, row, strict=True)) for row in rows)
