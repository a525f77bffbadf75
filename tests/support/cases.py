"""Writing the same rows in every format, and reading them back."""

import csv
import gzip
import json
from pathlib import Path

from msgspec.structs import replace

from evalmill.config import Settings
from evalmill.setup.cases import read_tasks

FORMATS = ("jsonl", "json", "yaml", "toml", "csv", "tsv", "xlsx", "parquet")


def read(*sources, recorded=False, **options):
    """The tasks, less the name of the file that they came from."""
    return [
        replace(task, dataset=None) for task in read_tasks(sources, Settings(**options), recorded=recorded)
    ]


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write(name, rows):
    path = Path(name)
    if path.suffix == ".gz":
        unpacked = write(path.with_suffix(""), rows)
        path.write_bytes(gzip.compress(unpacked.read_bytes()))
        unpacked.unlink()
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".xlsx":
        workbook({"Cases": [list(rows[0]), *(list(row.values()) for row in rows)]}, as_text=True).save(path)
    elif path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        save(path, _text(path.suffix, rows))
    return path


def _text(suffix, rows):
    if suffix == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if suffix == ".json":
        return json.dumps(rows, indent=1)
    if suffix == ".yaml":
        import yaml

        return yaml.safe_dump(rows, sort_keys=False)
    pairs = ([f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in r.items()] for r in rows)
    return "".join("[[cases]]\n" + "\n".join(lines) + "\n" for lines in pairs)


def workbook(sheets, as_text=False):
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if as_text and cell.data_type == "f"):
            cell.data_type = "s"
    return book
